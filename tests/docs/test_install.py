"""The package installed from a wheel, outside the checkout."""

import json
import re
import site
import subprocess
import sys

import httpx
import pytest

from support.http_client import HttpClient
from support.origin import Origin
from support.processes import ROOT, Process, find_free_port


def run_command(*arguments, cwd):
    completed = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout.strip()


@pytest.fixture(scope="module")
def tool_directory(tmp_path_factory):
    """Install the wheel with the README's command. Its executables are in bin/."""
    directory, uv = tmp_path_factory.mktemp("tool"), ROOT / "scripts" / "uv"
    run_command(uv, "build", "--wheel", "--out-dir", directory, cwd=ROOT)
    variables = f"UV_TOOL_DIR={directory / 'tools'}", f"UV_TOOL_BIN_DIR={directory / 'bin'}"
    options = "--python", sys.executable, "--with-executables-from", "mitmproxy"
    run_command("env", *variables, uv, "tool", "install", *options, *directory.glob("*.whl"), cwd=ROOT)
    return directory


@pytest.mark.timeout(300)
def test_installed_wheel_audits_call_and_serves_dashboard(tool_directory, tmp_path):
    port = find_free_port()
    script = run_command(tool_directory / "bin" / "mcp-audit", "addon-path", cwd=tmp_path)
    assert script.startswith(str(tool_directory.resolve()))
    options = "--listen-host=127.0.0.1", "-p", port, "--set=confdir=.", "--set=mcp_ui=true", "--set=mcp_report=a.json"
    with Process(
        tool_directory / "bin" / "mitmdump", "-s", script, *options, "--set=mcp_report=a.html", cwd=tmp_path
    ) as proxy:
        page = httpx.get(proxy.expect(r"dashboard: (\S+)")[1], follow_redirects=True, trust_env=False)
        assert page.status_code == 200 and re.search("<title>.*mcp-audit", page.text)
        with Origin(tmp_path) as origin, HttpClient(origin.url, proxy=f"http://127.0.0.1:{port}") as client:
            assert client.call(steps=1).received_events == ["priming", 1, "result"]
        assert proxy.stop() == 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["totals"]["calls"], report["verdict"]["status"]) == (2, "passed")
    assert "<title>" in (tmp_path / "a.html").read_text()

    demo = subprocess.run([tool_directory / "bin" / "mcp-audit", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert (demo.returncode, demo.stderr.count("\n")) == (2, 1) and ".[demo]" in demo.stderr


@pytest.mark.timeout(300)
def test_mitmproxy_without_package_prints_working_command(tool_directory, tmp_path):
    script = run_command(tool_directory / "bin" / "mcp-audit", "addon-path", cwd=tmp_path)
    # -S skips the .pth file of the editable installation, so only mitmproxy can be imported.
    code = f"import sys; sys.path += {site.getsitepackages()}; from mitmproxy.tools.main import mitmdump; mitmdump()"
    with Process(sys.executable, "-IS", "-c", code, "-n", "--set=confdir=.", "-s", script, cwd=tmp_path) as mitmdump:
        assert mitmdump.wait() == 1
    expected = f"run: {tool_directory.resolve()}/tools/mcp-audit/bin/mitmdump -s {script}\n"
    assert expected in mitmdump.output and "Traceback" not in mitmdump.output
