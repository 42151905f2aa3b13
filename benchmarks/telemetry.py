"""The CPU time that --metrics, --log-calls and --otlp add to a call, in both processes of the proxy."""

import argparse
import os
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from unittest.mock import patch

from load import Load
from process_metrics import get_cpu_seconds
from services import start_origin, start_proxy

_SPAN_DELAY_SECONDS = 5  # a span waits for late findings before it is exported
_SAMPLER = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}


class _DiscardingCollector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *line: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=100, help="of 100 calls each, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    load = Load(arguments.sessions)
    with ThreadingHTTPServer(("127.0.0.1", 0), _DiscardingCollector) as collector, ExitStack() as stack:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        origin, otlp = stack.enter_context(start_origin()), ("--otlp", f"http://127.0.0.1:{collector.server_port}")
        options = {"none": (), "--metrics": ("--metrics", "0"), "--log-calls": ("--log-calls",), "--otlp": otlp}
        proxies = {name: stack.enter_context(start_proxy(origin, *values)) for name, values in options.items()}
        with patch.dict(os.environ, _SAMPLER):
            proxies["--otlp, 1% sampled"] = stack.enter_context(start_proxy(origin, *otlp))
        samples = {name: [] for name in proxies}
        for _ in range(arguments.rounds):
            before = {name: get_cpu_seconds(proxy.process) for name, proxy in proxies.items()}
            for proxy in proxies.values():
                proxy.measure_load(load)
            time.sleep(_SPAN_DELAY_SECONDS)
            for name, proxy in proxies.items():
                samples[name].append((proxy.wait_until_idle() - before[name]) * 1e6 / (arguments.sessions * 100))
        for name, values in samples.items():
            added = median(values) - median(samples["none"])
            print(f"{name:20} {median(values):4.0f} us a call, {added:+4.0f} ({min(values):.0f} to {max(values):.0f})")
        collector.shutdown()


if __name__ == "__main__":
    main()
