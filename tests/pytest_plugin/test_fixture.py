"""The `mcp_audit` fixture, loaded through its pytest entry point."""

import subprocess
import sys

import pytest
from mcp import Client

from support.http_client import HttpClient
from support.origin import Origin
from support.processes import DEMO_SERVER, Process, find_free_port

Failed = pytest.fail.Exception


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as origin:
        yield origin


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_async_sdk_client_recovers_from_cut(mcp_audit):
    with Process(*DEMO_SERVER) as server:
        proxy = mcp_audit(server.expect(r"http://\S+")[0], faults="cut:after=1")
        async with Client(proxy.url, mode="legacy") as client:
            result = await client.call_tool("build_report", {"pages": 2, "seconds_each": 0.2})
        assert result.content[0].text == "a report of 2 pages ✓"
        proxy.assert_recovered()
        proxy.assert_clean()


def test_failed_assertions_report_cause(mcp_audit, origin):
    proxy = mcp_audit(origin.url)
    with pytest.raises(Failed, match="did you mean 'cut'"):
        proxy.arm("cutt")
    proxy.arm("status:tool=other")
    with HttpClient(proxy.url) as client:
        for _ in range(2):
            client.post({"id": 7, "method": "ping"})
    assert proxy.report().totals.calls == 3
    assert proxy.assert_finding("request-id-reused", party="client").count == 1
    proxy.assert_clean(party="server")
    with pytest.raises(Failed, match=r"(?s)not clean: request-id-reused\n.*the client.*Fix: .*Spec: https://"):
        proxy.assert_clean()
    with pytest.raises(Failed, match="only the other party"):
        proxy.assert_finding("request-id-reused", party="server")
    with pytest.raises(Failed, match="no such rule"):
        proxy.assert_finding("request-id-resued")
    with pytest.raises(Failed, match=r"not recovered: status:tool=other \(not-triggered\)"):
        proxy.assert_recovered()
    with pytest.raises(Failed, match="the audit ended"):
        proxy.clear()
    with pytest.raises(ValueError, match="party is client or server"):
        proxy.assert_clean(party="Server")


def test_assert_clean_fails_when_server_is_down(mcp_audit):
    proxy = mcp_audit(f"http://127.0.0.1:{find_free_port()}/mcp")
    with HttpClient(proxy.url, is_stateless=True) as client:
        client.call()
    with pytest.raises(Failed, match="inconclusive: the server never answered"):
        proxy.assert_clean()


def test_assert_clean_fails_when_no_call_succeeded(mcp_audit, origin):
    proxy = mcp_audit(origin.url, faults="status:code=503,times=all")
    with HttpClient(proxy.url, is_stateless=True) as client:
        assert client.call().status == 503
    with pytest.raises(Failed, match="inconclusive"):
        proxy.assert_clean(party="server")


def test_assert_clean_fails_when_fault_never_fired(mcp_audit, origin):
    proxy = mcp_audit(origin.url, faults="status:tool=other")
    with HttpClient(proxy.url) as client:
        client.call()
    with pytest.raises(Failed, match="inconclusive: a fault never fired"):
        proxy.assert_clean()


def test_crashed_client_failure_has_no_conflicting_verdict(mcp_audit, origin):
    proxy = mcp_audit(origin.url, faults="cut:after=1")
    with HttpClient(proxy.url) as client:
        client.call(steps=2)
    with pytest.raises(Failed, match="not recovered: cut:after=1") as failure:
        proxy.assert_recovered()
    assert "PASSED" not in str(failure.value)
    assert "undecided" not in str(failure.value)


def test_assert_recovered_fails_when_tool_ran_twice(mcp_audit, origin):
    proxy, initial_call_count = mcp_audit(origin.url, faults="lose-response"), origin.call_count
    for _ in range(2):
        with HttpClient(proxy.url) as client:
            client.call()
    assert origin.call_count - initial_call_count == 2
    with pytest.raises(Failed, match=r"not recovered: lose-response \(executed-twice\)"):
        proxy.assert_recovered()


def test_plugin_in_user_project_imports_lazily_and_reports_usage_errors(tmp_path, origin):
    (tmp_path / "test_user_project.py").write_text(f"""
import sys

def test_unused_fixture_imports_no_other_module():
    assert {{name for name in sys.modules if "mcp_audit." in name}} == {{"mcp_audit.pytest_plugin"}}

def test_no_traffic_fails(mcp_audit):
    mcp_audit({origin.url!r}, "--report", "audit.md").assert_clean()

def test_unknown_option_fails(mcp_audit):
    mcp_audit({origin.url!r}, "--no-such-option")
""")
    completed = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 failed, 1 passed" in completed.stdout
    assert "E       Failed: no MCP traffic was seen" in completed.stdout
    assert "No such option" in completed.stdout
    assert "proxy.py" not in completed.stdout  # a failure points at the user's line
    assert (tmp_path / "audit.md").exists()
