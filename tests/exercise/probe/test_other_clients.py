"""By default the probe affects no other client, even on a server that has one transport for all of them."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mcp_audit.exercise.probe.scenarios import SCENARIOS
from support.bugs.server import HANDSHAKE_REVISIONS, SESSION_ID_HEADER, Server
from support.bugs.web import Response
from support.capturing import invoke_cli

SHARED_SESSION_ID = "7d1f3a52-9c64-4b08-a3e7-52c8f0b6d914"
RISKY_NAMES = [scenario.name for scenario in SCENARIOS if scenario.risk]


class SharedTransportServer:
    """All clients share one transport. `disruptions` lists the requests that changed it for every client."""

    def __init__(self, session_id=None):
        self.server = Server(is_stateless=True, revisions=HANDSHAKE_REVISIONS)
        self.session_id = session_id
        self.disruptions = []
        self.call_started, self.call_released = threading.Event(), threading.Event()

    async def __call__(self, request):
        if request.headers["user-agent"] == "other-client":
            self.call_started.set()
            while not (self.call_released.is_set() or self.disruptions):
                await asyncio.sleep(0.01)
            return Response(500) if self.disruptions else Response(200, {"jsonrpc": "2.0", "id": 1, "result": {}})
        if request.http_method in ("DELETE", "GET"):  # closes the transport, or replaces its only standalone stream
            self.disruptions.append(request.http_method)
        elif request.json is None:
            self.disruptions.append("invalid JSON")
        elif request.method in ("notifications/cancelled", "logging/setLevel", "resources/unsubscribe"):
            self.disruptions.append(request.method)
        response = await self.server(request)
        if self.session_id:
            response.headers[SESSION_ID_HEADER] = self.session_id
        return response


@pytest.fixture
def probe_during_call(run_probe, http_server):
    """Run the probe while another client's call is pending. Return the probe's outcome and that call's HTTP status."""

    def run_during_call(server, *arguments):
        http_server.handler = server
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "work"}}
        options = {"json": message, "headers": {"user-agent": "other-client"}, "timeout": 100, "trust_env": False}
        with ThreadPoolExecutor() as executor:
            response = executor.submit(httpx.post, f"{http_server.origin}/mcp", **options)
            try:
                assert server.call_started.wait(30)
                outcome = run_probe(server, *arguments)
            finally:
                server.call_released.set()
            return outcome, response.result().status_code

    return run_during_call


@pytest.mark.parametrize("session_id", [None, SHARED_SESSION_ID], ids=["sessionless", "one-session-id"])
@pytest.mark.parametrize(
    "arguments", [(), ("--scenario", "*", "--call", "work", "--args", '{"steps": 12}')], ids=["default", "wildcard"]
)
def test_probe_of_shared_transport_does_not_break_pending_call(probe_during_call, session_id, arguments):
    server = SharedTransportServer(session_id)
    outcome, call_status = probe_during_call(server, *arguments)
    assert (server.disruptions, call_status) == ([], 200)
    assert outcome.report["incomplete"] == ""
    for name in ("http-methods", "late-cancel", "standalone-get", "resume-twice"):
        assert outcome.skipped[name].endswith(f"run it with --scenario {name}")


@pytest.mark.parametrize(
    ("name", "disruption"),
    [
        ("http-methods", "DELETE"),
        ("standalone-get", "GET"),
        ("late-cancel", "notifications/cancelled"),
        ("invalid-log-level", "logging/setLevel"),
        ("malformed-input", "invalid JSON"),
    ],
)
def test_named_risky_scenario_runs_with_warning(probe_during_call, name, disruption):
    server = SharedTransportServer()
    outcome, call_status = probe_during_call(server, "--scenario", f"lists,{name}")
    assert (server.disruptions, call_status) == ([disruption], 500)
    warning = f"{name} was named with --scenario, and can affect other clients"
    assert warning in outcome.stderr
    assert any(note.startswith(warning) for note in outcome.report["notes"])


def test_default_probe_reports_each_risky_scenario_as_skipped_and_passes(run_probe):
    outcome = run_probe(Server(), "--call", "work", "--args", '{"steps": 0}')
    assert [name for name, reason in outcome.skipped.items() if f"--scenario {name}" in reason] == RISKY_NAMES
    assert outcome.status == 0


def test_session_id_in_response_to_sessionless_request_is_not_deleted(run_probe):
    server = Server("uninitialized-request-served", revisions=HANDSHAKE_REVISIONS)

    async def handle_request(request):
        response = await server(request)
        if request.method == "tools/list" and SESSION_ID_HEADER not in request.headers:
            response.headers[SESSION_ID_HEADER] = SHARED_SESSION_ID
        return response

    assert "uninitialized-request-served" in run_probe(handle_request, "--scenario", "missing-session").rules
    assert SHARED_SESSION_ID not in {request.headers.get(SESSION_ID_HEADER) for request in server.requests}


def test_list_and_help_mark_risky_scenarios():
    rows = json.loads(invoke_cli("probe", "--list", "--format", "json").stdout)
    marked = [
        line.split()[0] for line in invoke_cli("probe", "--list").stdout.splitlines() if "only when named" in line
    ]
    assert marked == [row["scenario"] for row in rows if row["risk"] or row["risk_without_session"]]
    assert "http-methods" in marked
    assert "can affect other clients" in invoke_cli("probe", "--help").stdout
