"""mitmdump's -w and hardump files contain complete streams, and `check` and -r reproduce the live results."""

import json
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from mitmproxy.io import FlowReader, FlowWriter

from support.http_client import HttpClient
from support.processes import ADDON, MITMDUMP, Mitmdump, find_free_port, get_comparable_results, run_cli, wait_until

FAULTS = {
    "cut": "cut:tool=cut,after=2",
    "kept": "cut:tool=kept,after=1,upstream=keep,withhold=1",
    "early": "cut:tool=early,at=before-headers",
    "late": "delay:tool=late,after=1,for=200ms",
    "twice": "duplicate:tool=twice",
    "refused": "status:tool=refused,code=503",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, origin):
    """`responses` maps each tool name to the response that the client received."""
    directory, responses = tmp_path_factory.mktemp("saved"), {}
    flows, har = directory / "traffic.mitm", directory / "traffic.har"
    arguments = "-w", flows, f"--set=hardump={har}", *(f"--set=mcp_fault={spec}" for spec in FAULTS.values())
    origin.release.clear()
    with Mitmdump(directory, *arguments, modes=[f"reverse:{origin.origin}"]) as proxy, ExitStack() as open_streams:
        url = f"http://127.0.0.1:{proxy.port}"
        for http_method in ("GET", "POST"):
            httpx.request(http_method, f"{url}/news", trust_env=False)
        with HttpClient(f"{url}/mcp") as client:
            responses["plain"] = client.call("plain", steps=2)
            responses["packed"] = client.call("packed", steps=1, form="gzip")
            client.send("POST", client.build_message("careless"), accept="application/json")
            for tool in ("cut", "kept"):
                responses[tool] = client.call(tool, steps=3, gap=0.01)
                assert client.resume(responses[tool]).received_events[-1] == "result"
            responses |= {tool: client.call(tool, steps=1) for tool in ("early", "late", "refused")}
            with client.open_call("by-hand", steps=1, hold=True) as response:
                response.read(2)
                proxy.send_command("cut")
                responses["by-hand"] = response.read()
            responses["open"] = open_streams.enter_context(client.open_call("open", steps=1, hold=True)).read(2)
            with HttpClient(f"{url}/mcp") as other:
                responses["twice"] = other.call("twice", steps=1)
            wait_until(lambda: len(proxy.send_command("streams")) == 1)
            live = proxy.finish()
    origin.release.set()
    return SimpleNamespace(flows=flows, har=har, responses=responses, live=live, directory=directory)


def read_flows_by_tool(path):
    with path.open("rb") as file:
        flows = list(FlowReader(file).stream())
    assert len({flow.id for flow in flows}) == len(flows)
    return {flow.request.json()["params"]["name"]: flow for flow in flows if b"tools/call" in flow.request.content}


def get_findings(report):
    return get_comparable_results(report)[0]


def read_with_addon(path, directory, *arguments):
    settings = f"--set=confdir={directory}", f"--set=mcp_report={directory / 'read.json'}"
    command = [
        *MITMDUMP,
        f"--mode=regular@127.0.0.1:{find_free_port()}",
        "-s",
        ADDON,
        "-r",
        path,
        *settings,
        *arguments,
    ]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=directory)
    assert (completed.returncode, completed.stderr) == (0, "")
    return json.loads((directory / "read.json").read_text()), completed.stdout


def test_saved_flow_contains_delivered_response(saved):
    flows = read_flows_by_tool(saved.flows)
    for tool, response in saved.responses.items():
        if response.status:
            assert (flows[tool].response.status_code, flows[tool].response.content) == (
                response.status,
                response.body,
            ), tool
    assert {tool for tool, flow in flows.items() if flow.error} == {"cut", "kept", "early", "by-hand", "open"}


def test_saved_flow_is_marked_with_findings(saved):
    flows = read_flows_by_tool(saved.flows)
    assert flows["careless"].marked == ":red_circle:" and flows["careless"].comment.startswith("error[post-accept-")
    assert "[sse-compressed] the server" in flows["packed"].comment
    assert (flows["cut"].marked, flows["cut"].comment) == ("", "")


def test_har_contains_delivered_bodies_and_non_mcp_streams(saved):
    entries = json.loads(saved.har.read_text())["log"]["entries"]
    others = [entry["response"]["content"]["text"] for entry in entries if "_mcpAudit" not in entry]
    assert others == ["data: not MCP\n\n"] * 2
    for tool, response in saved.responses.items():
        [entry] = [entry for entry in entries if f'"{tool}"' in entry["request"].get("postData", {}).get("text", "")]
        assert entry["response"]["content"]["text"] == response.body.decode(), tool


@pytest.mark.parametrize("file", ["flows", "har"])
def test_check_matches_live_findings_and_outcomes(saved, file):
    report = json.loads(run_cli("check", getattr(saved, file), "--format", "json").stdout)
    assert get_findings(report) == get_findings(saved.live) != []
    assert sorted(get_comparable_results(report)[1]) == sorted(get_comparable_results(saved.live)[1])
    assert (report["totals"]["exchanges"], report["notes"]) == (saved.live["totals"]["exchanges"], [])


def test_reversed_flow_file_is_audited_in_time_order(saved, tmp_path):
    with saved.flows.open("rb") as file, (tmp_path / "backwards.mitm").open("wb") as backwards:
        for flow in reversed(list(FlowReader(file).stream())):
            FlowWriter(backwards).add(flow)
    report, output = read_with_addon(tmp_path / "backwards.mitm", tmp_path)
    assert (get_findings(report), report["totals"]) == (get_findings(saved.live), saved.live["totals"])
    assert sorted(get_comparable_results(report)[1]) == sorted(get_comparable_results(saved.live)[1])
    assert "FAILED: " in output


def test_flows_without_metadata_or_bodies_add_no_findings(saved, tmp_path):
    with saved.flows.open("rb") as file, (tmp_path / "bare.mitm").open("wb") as bare:
        for index, flow in enumerate(FlowReader(file).stream()):
            if index < 6:  # up to the first fault
                flow.metadata.clear()
            elif flow.response:
                flow.response.raw_content = None
            FlowWriter(bare).add(flow)
    report, _ = read_with_addon(tmp_path / "bare.mitm", tmp_path)
    assert set(get_findings(report)) <= set(get_findings(saved.live))
    assert "does not say when each event" in report["notes"][0] and report["unaudited"]
