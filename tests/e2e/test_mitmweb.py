"""The addon in a real mitmweb, driven through the HTTP API that its page uses."""

import json
from pathlib import Path

import httpx
import pytest
from mitmproxy.contentviews import Metadata
from mitmproxy.test import tflow

from mcp_audit.app.addon.events_view import EventsView
from mcp_audit.app.addon.flow_annotations import FlowMarker
from mcp_audit.app.worker.flow_annotator import FlowAnnotator
from support.conversation import Conversation, call, event, notification, prime, result
from support.http_client import HttpClient
from support.processes import ADDON, MITMDUMP, Process, find_free_port, wait_until


class Mitmweb(Process):
    def __init__(self, directory, origin):
        port, web_port = find_free_port(), find_free_port()
        settings = (
            f"confdir={directory}",
            f"web_port={web_port}",
            "web_open_browser=false",
            "http3=false",
            "mcp_ui=true",
        )
        mode = f"--mode=reverse:{origin.origin}@127.0.0.1:{port}"
        program = Path(MITMDUMP[0]).with_name("mitmweb")
        super().__init__(program, "-s", ADDON, mode, *(f"--set={setting}" for setting in settings), cwd=directory)
        self.url = f"http://127.0.0.1:{port}/mcp"
        self.api = httpx.Client(base_url=f"http://127.0.0.1:{web_port}", trust_env=False, timeout=60)

    def log_in(self):
        self.api.get(self.expect(r"Web server listening at (\S+)")[1]).raise_for_status()
        self.api.get("/updates")  # which is where the page gets its cookie
        self.api.headers["x-xsrftoken"] = next(value for name, value in self.api.cookies.items() if "xsrf" in name)
        self.expect("mcp-audit: auditing")

    def get_latest_flow(self):
        return self.api.get("/flows").json()[-1]

    def run_command(self, name, *arguments):
        return self.api.post(f"/commands/{name}", json={"arguments": arguments}).json()

    def get_content_view(self, flow):
        return self.api.get(f"/flows/{flow['id']}/response/content/auto").json()


@pytest.fixture(scope="module")
def web(tmp_path_factory, origin):
    with Mitmweb(tmp_path_factory.mktemp("mitmweb"), origin) as web:
        web.log_in()
        yield web
        web.stop()
        assert "Traceback" not in web.output and "rules passed" in web.output, web.output


@pytest.fixture
def client(web, origin):
    origin.release.clear()
    with HttpClient(web.url) as client:
        yield client
    origin.release.set()


def test_only_flows_with_findings_are_annotated(web, client):
    client.call()
    assert (web.get_latest_flow()["marked"], web.get_latest_flow()["comment"]) == ("", "")
    client.send("POST", {"id": "a", "method": "ping"}, accept="application/json")
    flow = web.get_latest_flow()
    assert flow["marked"] == "🔴" and flow["comment"].startswith("error[post-accept-incomplete] the client: The Accept")


def test_open_stream_is_shown_as_events_and_can_be_cut(web, client, origin):
    with client.open_call(steps=1, hold=True) as response:
        first = response.read(2).events[0].id
        flow = web.get_latest_flow()
        wait_until(lambda: "# 2: notifications/progress" in web.get_content_view(flow)["text"])
        assert web.get_content_view(flow)["view_name"] == "MCP events"
        assert web.get_content_view(flow)["text"].startswith(f"# 1: priming event\nid: {first}\n")
        assert web.run_command("mcp.cut", "@all") == {"value": None}
        assert response.read().error is not None
    assert web.run_command("mcp.cut", f"@{flow['id']}") == {"error": "none of these flows is an open MCP stream"}
    origin.release.set()
    assert client.resume(response).received_events == ["result"]
    wait_until(lambda: "# 1: result (id 1)" in web.get_content_view(web.get_latest_flow())["text"])


def test_commands_arm_and_clear_faults(web, client):
    assert "cut" in web.run_command("mcp.fault", "cuut")["error"]
    web.run_command("mcp.fault", "status:code=503,times=all")
    assert client.call().status == 503
    web.run_command("mcp.clear")
    assert client.call().status == 200


def test_replayed_flow_shows_new_response(web, client, origin):
    client.call(steps=1)
    flow, calls = web.get_latest_flow(), origin.call_count
    before = wait_until(
        lambda: "# 3: result" in web.get_content_view(flow)["text"] and web.get_content_view(flow)["text"]
    )
    web.api.post(f"/flows/{flow['id']}/replay").raise_for_status()
    wait_until(lambda: origin.call_count > calls and "# 3: result" in web.get_content_view(flow).get("text", ""))
    assert web.get_content_view(flow)["text"] != before


def test_printed_url_opens_dashboard(web):
    assert httpx.get(web.expect(r"dashboard: (\S+)")[1], trust_env=False).status_code == 200


def test_annotation_keeps_user_mark_and_is_removed_on_withdrawal():
    conversation, flows = Conversation().handshake(), [tflow.tflow() for _ in range(3)]
    marker = FlowMarker(lambda changed: None)
    FlowAnnotator(conversation.audit, marker.apply_annotation)
    responses = [conversation.get(), conversation.post(call(1)), conversation.post(call(2))]
    for response, flow in zip(responses, flows, strict=True):
        marker.track_flow(response.exchange, flow)
    flows[2].marked, flows[2].comment = ":bug:", "mine"
    for response in responses[:2]:
        response.stream(
            prime(f"p{response.exchange}", 1), event(notification("message", level="info", data=""), id="x")
        )
    assert flows[1].marked == ":red_circle:" and flows[1].comment.startswith("error[message-broadcast]")
    responses[2].stream(prime("q", 1), event(result(2), id="x"))
    assert [flow.marked for flow in flows] == ["", "", ":bug:"]
    assert flows[1].comment == "" and flows[2].comment.startswith("mine\nerror[event-id-reused]")


def test_events_view_shows_all_fields_unchanged():
    duplicate_key_json = '{"jsonrpc":"2.0","id":1,"id":2,"result":{"n":1.10}}'
    body = f": hi\n\nid: a\nretry: 500\ndata:\n\nevent: message\ndata: {json.dumps({'id': 7, 'method': 'ping'})}\n\n"
    body += f"data: {duplicate_key_json}\n\ndata: \x1b[2J\ndata: # 9: forged\n\nid: b\ndata: {{"
    assert EventsView().prettify(body.encode(), Metadata()).split("\n\n") == [
        "# 1: no data\ncomment: hi",
        "# 2: priming event\nid: a\nretry: 500",
        '# 3: ping (id 7)\nevent: message\ndata: {\n    "id": 7,\n    "method": "ping"\n  }',
        f"# 4: result (id 2)\ndata: {duplicate_key_json}",
        "# 5: data\ndata: \\x1b[2J\n  # 9: forged",
        "# 6: data (unfinished, so a client drops it)\nid: b\ndata: {",
    ]
