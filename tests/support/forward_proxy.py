"""A forward proxy on loopback with Basic authentication. It forwards only to REMOTE_HOST, which is 127.0.0.1."""

import base64
import re
import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress

from support.origin import REMOTE_HOST

PASSWORD = "s3cret/Pr0xy@pass"
CREDENTIALS = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
_TARGET = re.compile(rf"(\w+) (?:http://)?{re.escape(REMOTE_HOST)}:(\d+)(\S*) ".encode())


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            tls = self.server.tls_context
            with tls.wrap_socket(self.request, server_side=True) if tls else self.request.dup() as client:
                self._serve_request(client)

    def _serve_request(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return
            head += byte
        self.server.request_lines.append(head.partition(b" HTTP/")[0].decode())
        authorization = f"Proxy-Authorization: Basic {CREDENTIALS}\r\n".encode()
        if authorization not in head or not (target := _TARGET.match(head)):
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            while client.recv(65536):
                pass
            return
        with socket.create_connection(("127.0.0.1", int(target[2]))) as server:
            if target[1] == b"CONNECT":
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:  # one request for each connection, so that each is checked
                fields = head[target.end() :].replace(authorization, b"Connection: close\r\n")
                server.sendall(b"%b %b %b" % (target[1], target[3], fields))
            _copy_until_eof(client, server)


def _copy_until_eof(client, server):
    while True:
        has_decrypted_bytes = isinstance(client, ssl.SSLSocket) and client.pending()
        for source in [client] if has_decrypted_bytes else select.select([client, server], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            (server if source is client else client).sendall(data)


class ForwardProxyServer(socketserver.ThreadingTCPServer):
    """With `certificate_file`, clients connect to it over TLS."""

    daemon_threads = True

    def __init__(self, certificate_file=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.request_lines, self.tls_context = [], None
        if certificate_file:
            self.tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            self.tls_context.load_cert_chain(certificate_file)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
