"""The commands in the manual's `sh` blocks run, in order, against the demo's pair."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.http_client import HttpClient
from support.processes import DEMO_CLIENT, DEMO_SERVER, ROOT, Process, find_free_port, run_cli

PAGES = {
    page.name: lines
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for blocks in [re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]
    if (lines := [line for block in blocks for line in map(str.strip, block.splitlines()) if line])
}
LONG_RUNNING_COMMAND = re.compile(r"mcp-audit (proxy|.* --ui\b)|mitm(dump|web) (?!-n)")
READY_PATTERN = r"this URL|Your turn|\(Ctrl-C ends it\)|mcp-audit: auditing"


@pytest.fixture(scope="module")
def server():
    with Process(*DEMO_SERVER) as running:
        yield running.expect(r"(http\S+)/mcp")[1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Create the files that the manual assumes a user has."""
    directory = tmp_path_factory.mktemp("files")
    for name in "addons", "recordings":
        shutil.copytree(ROOT / name, directory / name)
    (directory / "my_client.py").write_text(f"from {DEMO_CLIENT[-1]} import main\nmain()")
    (directory / "my_server.py").write_text(f"from {DEMO_SERVER[-1]} import make_server\nmake_server().run()")
    assert run_cli("export", "recordings/http-clean.jsonl", "-o", "session.har", cwd=directory).returncode == 0
    return directory


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", PAGES)
def test_documented_commands_run(page, server, files, tmp_path):
    directory = shutil.copytree(files, tmp_path / "home")
    if "--record traffic.jsonl" not in " ".join(PAGES[page]):
        shutil.copy(directory / "recordings" / "http-clean.jsonl", directory / "traffic.jsonl")
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HOME": str(directory)}
    with ExitStack() as stack:
        for documented_line in PAGES[page]:
            line, port = documented_line.partition("  #")[0].replace("http://127.0.0.1:3001", server), find_free_port()
            if line.startswith("mcp-audit sweep") and "--scenario" not in line:  # a full sweep takes a minute
                line = line.replace(" -- ", " --scenario cut-reset -- ")
            if line.startswith("mcp-audit fault"):
                line += f" --port {stack.port}"
            else:
                stack.close()
            if not LONG_RUNNING_COMMAND.match(line):
                completed = subprocess.run(
                    line, shell=True, cwd=directory, env=os.environ | env, input="", capture_output=True, text=True
                )
                assert completed.returncode == ("FAILED" in completed.stdout and "never" not in line), (
                    line,
                    completed.stderr,
                )
                assert "Traceback" not in completed.stderr
                continue
            is_proxy = line.startswith(("mcp-audit proxy", "mitm"))
            if is_proxy and "--port" not in line:
                line += f" --port {port}" if line.startswith("mcp-audit") else f" --listen-host 127.0.0.1 -p {port}"
            line += f" --no-web-open-browser --web-port {find_free_port()}" * line.startswith("mitmweb")
            running = stack.enter_context(Process("sh", "-c", f"exec {line}", env=env, cwd=directory))
            stack.callback(assert_clean_exit, running)
            running.expect(READY_PATTERN)
            if is_proxy:
                stack.port = port
                is_forward = line.startswith("mitm") and "reverse:" not in line
                url = f"{server if is_forward else f'http://127.0.0.1:{port}'}/mcp"
                client = stack.enter_context(HttpClient(url, proxy=f"http://127.0.0.1:{port}" if is_forward else None))
                stack.enter_context(client.open("GET"))


def assert_clean_exit(running):
    status = running.stop()
    assert status == 0 or "never fired" in running.output, (shlex.join(running.process.args), running.output)
    assert "Traceback" not in running.output
