"""The probe is safe to run against a production server."""

import asyncio
import base64
import itertools
import json
import signal
import socket
import ssl
import subprocess
import sys
import threading
from email.utils import formatdate
from functools import partial
from pathlib import Path
from time import time

import pytest
import trustme

from mcp_audit.exercise.probe import budget, runner
from support.bugs.server import HANDSHAKE_REVISIONS, SESSION_ID_HEADER, Server, build_rejection, override_requests
from support.bugs.web import SSE, Response, create_asgi_app, serve_app

TOKEN = "tok-4f9c2d7be1a05836"
LATEST_REVISIONS = HANDSHAKE_REVISIONS[:1]


def is_prompts_list(request):
    return request.method == "prompts/list"


def test_default_probe_calls_no_tool_and_deletes_only_own_sessions(run_probe):
    server = Server()
    server.sessions["other-client-session"] = object()
    outcome = run_probe(server)
    assert not [request for request in server.requests if b"tools/call" in request.body]
    assert list(server.sessions) == ["other-client-session"]
    assert {
        request.headers.get(SESSION_ID_HEADER) for request in server.requests if request.http_method == "DELETE"
    } == set(server.deleted_sessions)
    assert all(request.headers["user-agent"].startswith("mcp-audit") for request in server.requests)
    assert "--call TOOL" in outcome.skipped["resume-after-message"]
    assert "--call test_reconnection" in outcome.skipped["server-close"]


def test_destructive_tool_is_called_only_with_given_arguments(run_probe):
    server = Server()
    outcome = run_probe(server, "--call", "wipe", "--args", '{"steps": 8}', "--scenario", "*,missing-argument")
    assert {(call["name"], call["arguments"]["steps"]) for call in server.features.calls} == {("wipe", 8)}
    assert len(server.features.calls) <= 30
    assert "destructive" in outcome.skipped["missing-argument"]
    assert any(server.cancelled_streams), "no call was cancelled while it ran"
    assert outcome.rules == set()


def test_server_requests_get_empty_or_declining_responses(run_probe):
    server = Server(revisions=LATEST_REVISIONS)
    assert run_probe(server, "--call", "ask", "--scenario", "call").status == 0
    client_responses = dict(server.features.client_responses)
    assert client_responses.pop("sampling/createMessage")["model"] == "none"
    assert client_responses == {"ping": {}, "roots/list": {"roots": []}, "elicitation/create": {"action": "decline"}}


def test_undeletable_sessions_are_bounded_and_reported(run_probe):
    server = Server(supports_delete=False)
    outcome = run_probe(server)
    assert len(server.sessions) <= 25
    assert "405" in outcome.skipped["session-end"]
    assert any(note.startswith(f"{len(server.sessions)} of the probe's sessions") for note in outcome.report["notes"])
    assert outcome.status == 0


def test_stateless_server_skips_session_scenarios_with_reason(run_probe):
    outcome = run_probe(Server(is_stateless=True), "--scenario", "lists,*session*")
    assert "stateless" in outcome.skipped["session-end"]
    assert outcome.status == 0


def test_request_limit_stops_probe_as_inconclusive(run_probe, monkeypatch):
    monkeypatch.setattr(runner, "Budget", partial(budget.Budget, max_requests=30))
    server = Server()
    outcome = run_probe(server, "--report", "r.xml", "--report", "r.sarif", "--fail-on", "never")
    assert outcome.report["verdict"]["status"] == "inconclusive"
    assert "<error " in Path("r.xml").read_text()
    assert not json.loads(Path("r.sarif").read_text())["runs"][0]["invocations"][0]["executionSuccessful"]
    assert len([request for request in server.requests if request.http_method != "DELETE"]) <= 30
    assert (outcome.status, server.sessions) == (2, {})
    assert "limit of 30 requests" in outcome.stderr
    assert outcome.skipped["accept"] == "the probe stopped early"


def test_max_time_stops_probe_and_deletes_sessions(run_probe):
    server = Server(revisions=LATEST_REVISIONS)
    outcome = run_probe(
        override_requests(server, is_prompts_list, lambda _: asyncio.Future()), "--max-time", "1.5", "--timeout", "60"
    )
    assert (outcome.status, server.sessions, outcome.rules) == (2, {}, set())
    assert "limit of 1.5 s" in outcome.stderr


def test_unbounded_pages_and_streams_stop_at_limits(run_probe, monkeypatch):
    monkeypatch.setattr("mcp_audit.exercise.probe.response_reader.MAX_RESPONSE_BYTES", 1 << 20)
    server, pages = Server(revisions=LATEST_REVISIONS), itertools.count()

    async def generate_comments():
        while True:
            yield f": {'x' * 50_000}\n\n"

    def respond_endlessly(request):
        if request.method == "resources/list":
            return Response(200, generate_comments())
        result = {"prompts": [], "nextCursor": str(next(pages))}
        return Response(200, {"jsonrpc": "2.0", "id": request.json["id"], "result": result})

    outcome = run_probe(
        override_requests(
            server, lambda request: is_prompts_list(request) or request.method == "resources/list", respond_endlessly
        ),
        "--scenario",
        "lists",
    )
    assert next(pages) == 50
    assert (outcome.status, server.sessions, outcome.rules) == (2, {}, set())
    assert "larger than the probe reads" in outcome.stderr


def test_tool_timeout_cancels_call_and_exits_2(run_probe):
    server = Server(revisions=LATEST_REVISIONS)

    async def generate_priming_event():
        yield "id: 1\ndata:\n\n"
        await asyncio.Future()

    handler = override_requests(
        server, lambda request: request.method == "tools/call", lambda _: Response(200, generate_priming_event())
    )
    outcome = run_probe(handler, "--call", "ask", "--scenario", "lists,call,resume-*", "--timeout", "1")
    assert [request.method for request in server.requests].count("tools/call") == len(server.cancelled_streams) == 1
    assert (outcome.status, outcome.rules) == (2, set())
    assert "the tool did not finish" in outcome.stderr


def test_sigint_deletes_sessions_and_prints_report(http_server, tmp_path):
    server, request_received = Server(revisions=LATEST_REVISIONS), threading.Event()
    http_server.handler = override_requests(
        server, is_prompts_list, lambda _: request_received.set() or asyncio.Future()
    )
    command = [sys.executable, "-m", "mcp_audit", "probe", f"{http_server.origin}/mcp"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert request_received.wait(60)
        assert server.sessions
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, server.sessions) == (2, {})
    assert stderr == "mcp-audit: the probe is incomplete: it was interrupted\n"
    assert "INCONCLUSIVE" in stdout


def test_429_pauses_requests_for_retry_after(run_probe):
    server, throttle_flags = Server(revisions=LATEST_REVISIONS), iter([True])
    handler = override_requests(
        server,
        lambda request: is_prompts_list(request) and next(throttle_flags, False),
        lambda _: Response(429, None, {"retry-after": "1"}),
    )
    outcome = run_probe(handler, "--scenario", "lists")
    throttled, retried = list(itertools.dropwhile(lambda request: not is_prompts_list(request), server.requests))[:2]
    assert retried.body == throttled.body
    assert retried.received_at >= throttled.received_at + 1
    assert (outcome.status, outcome.rules) == (0, set())


@pytest.mark.parametrize(
    ("retry_after", "request_count"),
    [("3600", 1), (formatdate(time() + 86400), 1), ("0", 6)],
    ids=["long", "date", "again"],
)
def test_persistent_429_stops_probe(run_probe, retry_after, request_count):
    server = Server()
    outcome = run_probe(override_requests(server, bool, lambda _: Response(429, None, {"retry-after": retry_after})))
    assert "429" in outcome.error_line
    assert len(server.requests) == request_count


@pytest.fixture
def other_origin():
    """Yield another loopback origin, and assert afterwards that it received no connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_cross_origin_redirect_is_not_followed(run_probe, other_origin):
    def build_redirect(_):
        return Response(307, None, {"location": f"{other_origin}/mcp"})

    assert "another origin" in run_probe(override_requests(Server(), bool, build_redirect), token=TOKEN).error_line
    assert run_probe(
        override_requests(Server(), is_prompts_list, build_redirect), "--scenario", "lists", token=TOKEN
    ).report


def test_same_origin_redirect_is_followed(run_probe):
    server = Server(token=TOKEN)
    handler = override_requests(
        server, lambda request: request.path == "/old", lambda _: Response(308, None, {"location": "/mcp"})
    )
    assert run_probe(handler, "--scenario", "lists", url="{}/old", token=TOKEN).status == 0


def test_cross_origin_endpoint_is_not_used(run_probe, other_origin):
    async def generate_endpoint_event():
        yield f"event: endpoint\ndata: {other_origin}/messages\n\n"

    handler = override_requests(
        Server(),
        bool,
        lambda request: Response(200, generate_endpoint_event()) if request.http_method == "GET" else Response(405),
    )
    assert "another origin" in run_probe(handler, token=TOKEN).error_line


def test_cross_origin_metadata_is_not_fetched(run_probe, other_origin):
    challenge = {"www-authenticate": f'Bearer resource_metadata="{other_origin}/.well-known/oauth-protected-resource"'}
    server = Server(token=TOKEN)
    handler = override_requests(
        server, lambda request: "authorization" not in request.headers, lambda _: Response(401, None, challenge)
    )
    rules = run_probe(handler, "--scenario", "bad-token", token=TOKEN).report["rules"]
    assert next(rule["status"] for rule in rules if rule["rule"] == "invalid-token-not-401") == "passed"


def test_401_exits_with_status_2_and_names_the_cause(run_probe):
    basic_only = override_requests(Server(), bool, lambda _: Response(401, None, {"www-authenticate": "Basic"}))
    assert "needs authorization (HTTP 401): set MCP_AUDIT_TOKEN" in run_probe(basic_only).error_line
    assert "rejected the credentials" in run_probe(Server(token=TOKEN), token="expired-1234567890").error_line
    public_handshake = override_requests(
        Server(), lambda request: request.method == "tools/list", lambda _: Response(401)
    )
    for server in (Server(token=TOKEN), public_handshake):
        result = run_probe(server, "--fail-on", "never")
        assert result.status == 2
        assert "needs authorization (HTTP 401)" in result.report["incomplete"]


@pytest.mark.parametrize(
    "response",
    [
        Response(200, b"<html>Welcome</html>", {"content-type": "text/html"}),
        Response(200, {"status": "ok"}),
        Response(200, b"data: 21.5\n\n", {"content-type": SSE}),
        Response(404, b"Not found", {"content-type": "text/plain"}),
        Response(502),
    ],
    ids=["page", "api", "events", "404", "502"],
)
def test_non_mcp_url_prints_single_line_error_within_four_requests(run_probe, response):
    server = Server()
    assert "is not an MCP endpoint" in run_probe(override_requests(server, bool, lambda _: response)).error_line
    assert len(server.requests) <= 4
    assert {request.http_method for request in server.requests} <= {"POST", "GET"}


def test_closed_port_prints_single_line_error(run_probe):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "connection was refused" in run_probe(f"http://127.0.0.1:{unused.getsockname()[1]}/mcp").error_line


def test_untrusted_certificate_is_rejected_without_ca_option(run_probe, tmp_path):
    authority, server = trustme.CA(), Server()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    with serve_app(
        create_asgi_app(server), ssl_certfile=tmp_path / "server.pem", ssl_version=ssl.PROTOCOL_TLS_SERVER
    ) as origin:
        assert "certificate was not accepted" in run_probe(f"{origin}/mcp").error_line
        assert server.requests == []
        assert run_probe(f"{origin}/mcp", "--ca", "ca.pem", "--scenario", "lists").status == 0


@pytest.mark.parametrize("method", ["prompts/list", "initialize"])
@pytest.mark.parametrize("token", [TOKEN, ""], ids=["bearer", "basic"])
def test_echoed_credentials_are_masked_in_every_output(run_probe, http_server, tmp_path, method, token):
    server, key, password, query = (
        Server(revisions=LATEST_REVISIONS),
        "k-93be07c1d5f24a68",
        "pw-5d1c8e3f7a92",
        "q-81f6a4c09d3e7b52",
    )

    def echo_credentials(request):
        return build_rejection(
            400, f"No: {request.headers} {request.headers['x-tenant']} {query} {password * (not token)}"
        )

    files = ["r.json", "r.html", "r.md", "r.xml", "r.sarif"]
    outcome = run_probe(
        override_requests(server, lambda request: request.method == method, echo_credentials),
        *("--scenario", "lists,unknown-session", "-H", f"X-Tenant: {key}", "--record", "traffic.jsonl"),
        *(part for name in files for part in ("--report", name)),
        url=http_server.origin.replace("//", f"//me:{password}@") + f"/mcp?k={query}",
        token=token,
    )
    basic = base64.b64encode(f"me:{password}".encode()).decode()
    assert server.requests[0].headers["authorization"] == (f"Bearer {token}" if token else f"Basic {basic}")
    assert server.requests[0].headers["x-tenant"] == key
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert method == "initialize" or set(written) == {*files, "traffic.jsonl"}
    assert "No: " in outcome.stdout + outcome.stderr
    for name, text in {"stdout": outcome.stdout, "stderr": outcome.stderr, **written}.items():
        assert not [
            secret for secret in (TOKEN, key, password, basic, query, *server.deleted_sessions) if secret in text
        ], name
