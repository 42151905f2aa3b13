"""Starting and measuring the servers and proxies under test."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil
import trustme
from load import Load, Tunnel
from process_metrics import get_cpu_seconds

BENCHMARK_DIRECTORY = Path(__file__).parent
MCP_AUDIT = str(Path(sys.executable).with_name("mcp-audit"))
MITMDUMP = str(Path(sys.executable).with_name("mitmdump"))
_CLEAN_VERDICT = re.compile(r"PASSED: (no findings|1 piece of advice)")  # large results get tool-result-oversized
_IDLE_POLL_SECONDS = 0.2
_MAX_IDLE_CPU_SECONDS = 0.015  # per poll interval; the kernel reports CPU time in ticks of 10 ms
_IDLE_TIMEOUT_SECONDS = 120
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@dataclass
class Service:
    url: str
    process: psutil.Process
    output: Path
    tunnel: Tunnel | None = None  # of a forward proxy, whose `url` is that of its server
    ca_file: Path | None = None  # of a TLS origin

    def wait_until_idle(self) -> float:
        """Wait for the audit process, which lags behind the traffic. Return the CPU seconds of the process tree."""
        deadline, cpu_seconds = time.monotonic() + _IDLE_TIMEOUT_SECONDS, get_cpu_seconds(self.process)
        while time.monotonic() < deadline:
            time.sleep(_IDLE_POLL_SECONDS)
            previous, cpu_seconds = cpu_seconds, get_cpu_seconds(self.process)
            if cpu_seconds - previous <= _MAX_IDLE_CPU_SECONDS:
                return cpu_seconds
        raise TimeoutError(f"process {self.process.pid} is still busy after {_IDLE_TIMEOUT_SECONDS} s")

    def measure_load(self, load: Load, query: str = "") -> float:
        """Return the CPU seconds that the process and its children use for `load`."""
        before = self.wait_until_idle()
        load.run(self.url + query, self.tunnel)
        return self.wait_until_idle() - before


@contextmanager
def _start_service(
    command: list[str],
    port: int,
    is_mcp_audit: bool = False,
    must_audit_all: bool = True,
    tls_url: str | None = None,
    warm_up_sessions: int = 16,
) -> Iterator[Service]:
    """With `tls_url`, the command is a forward proxy that writes its CA to the working directory."""
    with TemporaryDirectory() as directory, Path(directory, "output").open("w+") as output:
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output)
        try:
            while not _is_listening(port):
                assert process.poll() is None, f"{command} did not start:\n{Path(output.name).read_text()}"
                time.sleep(0.1)
            service = Service(f"http://127.0.0.1:{port}/mcp", psutil.Process(process.pid), Path(output.name))
            if tls_url is not None:
                service.url, service.tunnel = tls_url, Tunnel(port, Path(directory, "mitmproxy-ca-cert.pem"))
            Load(session_count=warm_up_sessions, calls_per_session=10).run(service.url, service.tunnel)
            service.wait_until_idle()
            yield service
            if is_mcp_audit:
                process.send_signal(signal.SIGINT)
                process.wait()
                output_text = Path(output.name).read_text()
                assert _CLEAN_VERDICT.search(output_text) and "internal" not in output_text, output_text
                assert not (must_audit_all and "not audited" in output_text), output_text
        finally:
            process.kill()
            process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_origin():
    return _start_service(
        [sys.executable, str(BENCHMARK_DIRECTORY / "origin.py"), str(port := _find_free_port())], port
    )


@contextmanager
def start_tls_origin() -> Iterator[Service]:
    """Start an HTTPS origin. For such a server, `start_bare_mitmdump` and `start_addon` start a forward proxy."""
    with TemporaryDirectory() as directory:
        authority, ca_file, pem_file = trustme.CA(), Path(directory, "ca.pem"), Path(directory, "origin.pem")
        authority.cert_pem.write_to_path(ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_file)
        command = [sys.executable, BENCHMARK_DIRECTORY / "origin.py", "0", pem_file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().strip()
                yield Service(url, psutil.Process(process.pid), Path(os.devnull), ca_file=ca_file)
            finally:
                process.kill()


def start_proxy(server: Service, *options: str, must_audit_all: bool = True):
    command = [MCP_AUDIT, "proxy", server.url, "--port", str(port := _find_free_port()), *options]
    return _start_service(command, port, is_mcp_audit=True, must_audit_all=must_audit_all)


def start_mock(capture: Path):
    return _start_service(
        [MCP_AUDIT, "mock", str(capture), "--port", str(port := _find_free_port())], port, warm_up_sessions=0
    )


@contextmanager
def start_nginx(server: Service) -> Iterator[Service]:
    """Start the nginx on PATH as one process that streams, with connections to the server kept alive."""
    port = _find_free_port()
    with TemporaryDirectory() as directory:
        Path(directory, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; client_body_temp_path .; proxy_temp_path .;
                fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
                upstream origin {{ server {urlsplit(server.url).netloc}; keepalive 32; }}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{
                        proxy_pass http://origin; proxy_http_version 1.1; proxy_buffering off;
                        proxy_set_header Connection "";
                    }}
                }}
            }}""")
        with _start_service(["nginx", "-p", directory, "-c", "nginx.conf"], port) as service:
            yield service


def _start_mitmdump(server: Service, script: Path, *options: str, is_mcp_audit: bool):
    port, mode, tls_url = _find_free_port(), f"reverse:http://{urlsplit(server.url).netloc}", None
    if server.ca_file is not None:
        mode, tls_url = "regular", server.url
        options = (*options, f"--set=ssl_verify_upstream_trusted_ca={server.ca_file}")
    command = [MITMDUMP, "-q", "-s", str(script), f"--mode={mode}@127.0.0.1:{port}", "--set=confdir=.", *options]
    return _start_service(command, port, is_mcp_audit, tls_url=tls_url)


def start_bare_mitmdump(server: Service):
    return _start_mitmdump(server, BENCHMARK_DIRECTORY.resolve() / "bare.py", is_mcp_audit=False)


def start_addon(server: Service, *options: str):
    return _start_mitmdump(
        server, BENCHMARK_DIRECTORY.resolve().parent / "addons" / "mcp_audit.py", *options, is_mcp_audit=True
    )


def measure_command(*arguments: object, stdin: bytes = b"") -> tuple[float, float]:
    """Run a command. Return its CPU seconds, including those of its children, and its wall-clock seconds."""
    before, started_at = os.times(), time.perf_counter()
    result = subprocess.run(list(map(str, arguments)), input=stdin, capture_output=True)
    wall_seconds, after = time.perf_counter() - started_at, os.times()
    assert result.returncode == 0, (result.stdout[-2000:], result.stderr[-2000:])
    return sum(after[2:4]) - sum(before[2:4]), wall_seconds
