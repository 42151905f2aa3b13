"""Command-line help, completion and error handling."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from click.testing import CliRunner

from mcp_audit.cli.main import main
from mcp_audit.reports.model import Report
from support.processes import run_cli


class NotFoundHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_error(404)

    do_GET = do_POST


def invoke_main(*arguments, env=None):
    return CliRunner().invoke(main, arguments, env=env, prog_name="mcp-audit")


def test_mistyped_command_gets_suggestion():
    completed = invoke_main("prxy")
    assert completed.exit_code == 2 and "Did you mean 'proxy'?" in completed.stderr


def test_command_summaries_are_not_truncated():
    assert "..." not in invoke_main("--help").stdout.partition("Audit live traffic:")[2]


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("prox", "proxy"),
        ("rules idle-", "idle-stream-cut"),
        ("check --ignore idle-", "idle-stream-cut"),
        ("proxy --fault cu", "cut"),
    ],
)
def test_shell_completion_returns_matching_name(command_line, expected):
    completion_environment = {"COMP_WORDS": f"mcp-audit {command_line}", "COMP_CWORD": str(len(command_line.split()))}
    assert (
        invoke_main(env={"_MCP_AUDIT_COMPLETE": "bash_complete", **completion_environment}).stdout
        == f"plain,{expected}\n"
    )


def test_keyboard_interrupt_exits_with_status_2(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("mcp_audit.rules.registry.load_built_in_rules", raise_interrupt)
    assert invoke_main("rules").exit_code == 2


def test_interrupted_demo_does_not_report_seeded_bug(monkeypatch):
    async def return_empty_report(settings):
        return Report()

    monkeypatch.setattr("mcp_audit.exercise.demo.runner.run_demo", return_empty_report)
    completed = invoke_main("demo")
    assert completed.exit_code == 2 and "That failure" not in completed.stdout


def test_probe_of_url_without_path_suggests_mcp_path():
    with ThreadingHTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        completed = run_cli("probe", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert completed.returncode == 2 and "the path is often /mcp" in completed.stderr
