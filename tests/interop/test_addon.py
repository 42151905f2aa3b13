"""mitmdump with the addon, between a real client and the reference server, finds that server's two known bugs."""

from support.peers import get_node_command
from support.processes import Mitmdump, Process, wait_until


def test_reference_server_rejecting_resume_is_reported(get_server_url, tmp_path):
    origin = get_server_url("everything.mjs").removesuffix("/mcp")
    with Mitmdump(tmp_path, "--set=mcp_fault=cut:after=2", modes=[f"reverse:{origin}"]) as proxy:
        with Process(*get_node_command("client.mjs", "1.32", "--one-call"), f"http://127.0.0.1:{proxy.port}/mcp"):
            wait_until(proxy.get_findings)
        report = proxy.finish()
    assert [(finding["rule"], finding["party"]) for finding in report["findings"]] == [("resume-refused", "server")]
    [fault] = report["faults"]
    assert (fault["outcome"], fault["party"], fault["failed"]) == ("gave-up", "server", True)
    assert report["verdict"]["status"] == "failed"


def test_reference_server_400_for_deleted_session_is_reported(get_server_url, tmp_path):
    origin = get_server_url("everything.mjs").removesuffix("/mcp")
    with Mitmdump(tmp_path, modes=[f"reverse:{origin}"]) as proxy:
        url = f"http://127.0.0.1:{proxy.port}/mcp"
        with Process(*get_node_command("client.mjs", "1.32", "--one-call", "--after-delete"), url) as client:
            assert client.wait() == 0, client.output
        report = proxy.finish()
    [finding] = report["findings"]
    assert (finding["rule"], finding["party"], finding["severity"]) == (
        "terminated-session-wrong-status",
        "server",
        "error",
    )
    assert "HTTP 400" in finding["message"]
