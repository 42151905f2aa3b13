"""The stdio wrapper is transparent to the client and the server."""

import json
import os
import random
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from support.processes import MCP_AUDIT, run_cli, wait_until
from support.stdio_process import QUICK_SERVER, StdioClient, check_recordings

SIGNAL_IGNORING_SERVER = [*QUICK_SERVER, "stubborn"]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def block_audit_startup(directory):
    """Return options that block the audit process at startup until the file `go` exists."""
    (directory / "slow.py").write_text(
        "import os, time\n"
        "from mcp_audit.rules import ADVICE, on, rule\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "@rule('noisy', ADVICE, None, on.message())\n"
        "def noisy(message):\n"
        "    'Prints.'\n"
        "    print('from a rule', flush=True)\n"
    )
    return "--rules", "slow.py"


def test_bytes_stderr_and_exit_status_are_forwarded(tmp_path):
    data = random.Random(1).randbytes(300_000) + b"\r\nno newline"
    command = [*MCP_AUDIT, "stdio", "--format", "json", "--", "sh", "-c", "cat; echo from the server >&2; exit 7"]
    completed = subprocess.run(command, input=data, capture_output=True, cwd=tmp_path)
    assert (completed.returncode, completed.stdout) == (7, data)
    assert b"from the server\n" in completed.stderr
    assert b'"rule": "stdout-not-mcp"' in completed.stderr.replace(b'":"', b'": "')


def test_slow_audit_startup_keeps_traffic_and_timestamps(tmp_path):
    with StdioClient(tmp_path, *block_audit_startup(tmp_path)) as client:
        client.initialize().call(print="a banner")
        assert client.read_line() == b"a banner\n"
        assert client.read()["id"] == 2
        client.process.stdin.close()
        assert client.read_line() == b""
        (tmp_path / "go").touch()
        assert client.wait() == 0
        (finding,) = client.read_final_report()["findings"]
        assert finding["rule"] == "stdout-not-mcp"
        assert finding["first_at"] < (tmp_path / "go").stat().st_mtime + 0.02  # a file's clock is coarse
        assert "from a rule" in client.stderr


def test_kill_before_audit_startup_kills_server_and_reports(tmp_path):
    with StdioClient(tmp_path, *block_audit_startup(tmp_path), server=SIGNAL_IGNORING_SERVER) as client:
        server = client.initialize().get_server_pid()
        assert [child.pid for child in psutil.Process(client.process.pid).children(recursive=True)] == [server]
        client.process.stdin.close()
        os.killpg(client.process.pid, signal.SIGKILL)
        wait_until(lambda: has_exited(server))
        (tmp_path / "go").touch()
        report = client.read_final_report()
        assert (report["findings"], report["totals"]["calls"]) == ([], 2)


def test_signals_are_forwarded_once_and_exit_signal_is_propagated(tmp_path):
    with StdioClient(tmp_path, server=SIGNAL_IGNORING_SERVER) as client:
        client.initialize()
        for signal_number in (signal.SIGINT, signal.SIGUSR1):
            os.killpg(client.process.pid, signal_number)
            client.expect(f"got {signal_number.name}")
        client.process.terminate()
        assert client.wait() == -signal.SIGTERM
        assert client.stderr.count("got SIG") == 2
        assert client.get_finding_rule_ids() == ["stdio-signalled-before-eof"]


def test_eof_after_unread_bytes_is_recorded_before_signal(tmp_path):
    parent_socket, child_socket = socket.socketpair()  # as Node gives its children
    with (
        parent_socket,
        child_socket,
        StdioClient(tmp_path, server=["sh", "-c", "echo up >&2; exec sleep 100"], stdin=child_socket) as client,
    ):
        client.expect("up")
        parent_socket.sendall(b'{"jsonrpc":"2.0","id":1,"method":"ping"' + b" " * 150_000 + b"}\n")
        parent_socket.shutdown(socket.SHUT_WR)
        client.process.terminate()
        assert client.wait() == -signal.SIGTERM
        assert client.get_finding_rule_ids() == []
        event_kinds = [json.loads(line).get("what") for line in (tmp_path / "traffic.jsonl").read_text().splitlines()]
        assert list(filter(None, event_kinds)) == ["started", "stdin-closed", "signalled", "exited"]


@pytest.mark.parametrize("options", [(), ("--fault", "drop")], ids=["direct", "diverted"])
def test_unread_stdout_applies_backpressure(tmp_path, options):
    with StdioClient(tmp_path, *options, server=["cat"]) as client:
        client.expect("auditing")
        stdin, line, sent = client.process.stdin.fileno(), b"x" * 4095 + b"\n", 0
        os.set_blocking(stdin, False)
        while sent < 20_000_000 and select.select([], [stdin], [], 0.3)[1]:
            sent += os.write(stdin, line)
        assert sent < 3_000_000
        client.process.stdin.close()
        assert client.process.stdout.read() == line * (sent // len(line))
        assert client.wait() == 0


def test_wrapper_exits_with_server_while_child_holds_stdout(tmp_path):
    with StdioClient(tmp_path, server=["sh", "-c", "exec 3<&0; cat <&3 & echo last; kill -SEGV $$"]) as client:
        assert client.process.stdout.read() == b"last\n"
        assert client.wait() == -signal.SIGSEGV


def test_traffic_continues_after_audit_process_exit(tmp_path):
    (tmp_path / "fatal.py").write_text("import os; os._exit(1)")
    with StdioClient(tmp_path, "--rules", "fatal.py", "--fault", "drop") as client:
        client.initialize().call()
        assert client.read()["id"] == 2
        assert client.close() == 0
        assert client.stderr.count("passes unaudited") == 1


def test_hung_audit_process_is_reported_and_traffic_continues(tmp_path):
    (tmp_path / "small.toml").write_text("[limits]\nqueue_bytes = 100_000\n")
    setup = "from mcp_audit.app import audit_process; audit_process.HANG_TIMEOUT_SECONDS = 2"
    program = [sys.executable, "-c", f"{setup}; import mcp_audit.__main__"]
    data = (b'{"jsonrpc":"2.0","method":"a"' + b" " * 50_000 + b"}\n") * 100
    with StdioClient(tmp_path, "--config", "small.toml", server=["cat"], program=program) as client:
        client.expect("auditing this server")
        [audit_process] = [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if "mcp_audit.app.worker" in (process.info["cmdline"] or ()) and process.info["cwd"] == str(tmp_path)
        ]
        audit_process.suspend()
        assert client.process.communicate(data)[0] == data
        assert "passes unaudited" in client.stderr
        report = json.loads((tmp_path / "report.json").read_text())
        assert (report["verdict"]["status"], list(report["unaudited"])) == ("inconclusive", ["audit-process-down"])


def test_each_start_gets_new_recording_and_ignores_cwd_settings(tmp_path):
    (tmp_path / "traffic.jsonl").write_text("earlier")
    (tmp_path / "mcp-audit.toml").write_text('fault = "cut"\nrules = "not-ours.py"')
    command = [*MCP_AUDIT, "stdio", "--record", "~/traffic.jsonl", "--", *QUICK_SERVER]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"HOME": str(tmp_path)}}
    for process in [subprocess.Popen(command, cwd=tmp_path, **options) for _ in range(2)]:
        assert b'"result"' in process.communicate(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')[0]
        assert process.returncode == 0
    assert (tmp_path / "traffic.jsonl").read_text() == "earlier"
    report = check_recordings(tmp_path / "traffic-2.jsonl", tmp_path / "traffic-3.jsonl")
    assert (report["totals"]["sessions"], report["totals"]["calls"], report["findings"]) == (2, 2, [])


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--reprot", "a.json", "--", "cat"], "No such option"),
        ([], "Missing argument"),
        (["--", "./no-such-server"], "cannot start './no-such-server': No such file"),
        (["--", "server --api-key=hunter2"], "cannot start 'server --api-key=masked-"),
        (["--report", "nowhere/a.json", "--", "sleep", "100"], "there is no directory"),
        (["--fault", "status", "--record", "a.jsonl", "--", "sleep", "100"], "status cannot apply on stdio"),
    ],
)
def test_invalid_option_prints_one_line_and_creates_no_files(tmp_path, arguments, expected_error):
    completed = run_cli("stdio", *arguments, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert (completed.returncode, completed.stdout, list(tmp_path.iterdir())) == (2, "", [])
    (line,) = completed.stderr.splitlines()
    assert line.startswith("mcp-audit: ")
    assert expected_error in line


def test_wrapper_imports_no_heavy_modules():
    code = (
        "import sys, mcp_audit.cli.main, mcp_audit.cli.commands.stdio, mcp_audit.app.stdio_runner; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "pydantic", "rich", "mcp_audit.rules"} & set(modules)
