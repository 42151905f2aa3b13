"""An OTLP/HTTP collector on loopback that keeps what it receives."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.processes import wait_until


class Collector(ThreadingHTTPServer):
    """With `accepted_path`, it responds to any other path with 404."""

    def __init__(self, accepted_path=None):
        self.spans, self.bodies, self.paths, self.accepted_path = [], [], set(), accepted_path
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.server.paths.add(self.path)
            self.server.bodies.append(body)
            if is_accepted := self.server.accepted_path in (None, self.path):
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200 if is_accepted else 404)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *line):
            pass

    def wait_for_span(self, name):
        return wait_until(lambda: [span for span in self.spans if span.name == name])[0]


def get_attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}
