import json
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from mcp_audit.cli.main import main
from support.bugs.server import Server
from support.bugs.web import create_asgi_app, serve_app
from support.capturing import invoke_cli


@dataclass
class ProbeResult:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        assert self.stdout, self.stderr
        report = json.loads(self.stdout)
        assert report["internal_errors"] == []
        return report

    @property
    def rules(self):
        return {finding["rule"] for finding in self.report["findings"]}

    @property
    def skipped(self):
        return {skip["check"]: skip["reason"] for skip in self.report["skipped"]}

    @property
    def error_line(self):
        """The single stderr line of a probe that could not start."""
        assert (self.status, self.stdout, self.stderr.count("\n")) == (2, "", 1)
        return self.stderr


class SwitchableServer:
    """One listening port, for which each test sets its own handler."""

    handler = origin = None

    async def handle_request(self, request):
        return await self.handler(request)


@pytest.fixture(scope="session")
def http_server():
    http_server = SwitchableServer()
    with serve_app(create_asgi_app(http_server.handle_request)) as http_server.origin:
        http_server.handler = (
            Server()
        )  # the first probe loads the schemas, which would use up a test's short time limit
        invoke_cli("probe", f"{http_server.origin}/mcp", "--scenario", "lists")
        yield http_server


@pytest.fixture
def run_probe(http_server, tmp_path, monkeypatch):
    """Return a function that runs `mcp-audit probe` against a request handler, a URL or a command."""
    monkeypatch.chdir(tmp_path)

    def invoke_probe(server, *arguments, token="", url="{}/mcp", env=None):
        if isinstance(server, str):
            target = [server]
        elif isinstance(server, list):
            target = ["--", *server]
        else:
            http_server.handler, target = server, [url.format(http_server.origin)]
        arguments = ["probe", "--format", "json", *map(str, arguments), *target]
        environment = {"MCP_AUDIT_TOKEN": token} | (env or {})
        result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
        return ProbeResult(result.exit_code, result.stdout, result.stderr)

    return invoke_probe
