import gzip

import pytest

from support.conversation import (
    SESSION,
    Conversation,
    call,
    encode,
    event,
    initialize,
    initialized,
    notification,
    prime,
    result,
)

NO_SESSION_HEADERS = {"mcp-session-id": None, "mcp-protocol-version": None}
APP_ORIGIN = "https://app.test"
LOG = notification("message", level="info", data="hello")


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.mark.parametrize(
    ("origin", "allowed", "exposed", "is_blocked"),
    [
        (APP_ORIGIN, APP_ORIGIN, None, True),
        (APP_ORIGIN, "*", "ETag", True),
        (APP_ORIGIN, APP_ORIGIN, "ETag, Mcp-Session-Id", False),
        (APP_ORIGIN, "*", "*", False),
        (APP_ORIGIN, None, None, False),
        (None, "*", None, False),
        ("http://mcp.test", "*", None, False),
    ],
)
def test_unexposed_session_id_is_reported_for_allowed_origin(origin, allowed, exposed, is_blocked):
    conversation = Conversation()
    cors_headers = {"access-control-allow-origin": allowed, "access-control-expose-headers": exposed}
    conversation.post(initialize(), NO_SESSION_HEADERS | {"origin": origin}).json(
        initialized(), headers=cors_headers | {"mcp-session-id": SESSION}
    )
    assert ("cors-blocks-client" in conversation.get_findings()) == is_blocked


@pytest.mark.parametrize(
    ("allowed", "is_blocked"), [("content-type", True), ("MCP-Protocol-Version", False), ("*", False)]
)
def test_preflight_without_mcp_headers_is_reported(allowed, is_blocked):
    conversation = Conversation()
    preflight_headers = NO_SESSION_HEADERS | {
        "origin": APP_ORIGIN,
        "access-control-request-headers": "content-type,mcp-protocol-version",
    }
    conversation.http("OPTIONS", headers=preflight_headers).status(
        204, {"access-control-allow-origin": APP_ORIGIN, "access-control-allow-headers": allowed}
    )
    assert conversation.get_findings() == ({"cors-blocks-client": "server"} if is_blocked else {})


@pytest.mark.parametrize(
    ("location", "expected"), [("/mcp/", {"endpoint-redirected": "server"}), ("https://id.test/login", {})]
)
def test_redirect_is_reported_unless_to_login(conversation, location, expected):
    conversation.post(call(1)).status(307, {"location": location})
    conversation.post(call(1), url="http://mcp.test/mcp/").json(result(1))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("intent", "expected"), [(None, {"host-rejected": "server"}), ("odd", {})])
def test_421_is_reported_unless_probe_caused_it(intent, expected):
    conversation = Conversation()
    conversation.post(initialize(), NO_SESSION_HEADERS, intent=intent).status(421)
    assert conversation.get_findings() == expected


def test_renamed_challenge_header_is_named_in_finding(conversation):
    conversation.post(call(1)).status(401, {"x-amzn-remapped-www-authenticate": "Bearer"})
    [finding] = conversation.stop()
    assert finding.rule.id == "challenge-header-missing"
    assert "x-amzn-remapped-www-authenticate" in finding.message


def test_injected_401_needs_no_challenge(conversation):
    conversation.post(call(1)).injected(401)
    assert conversation.get_findings() == {}


def test_compressed_stream_is_reported(conversation):
    conversation.get().stream(gzip.compress(event(LOG)), headers={"content-encoding": "gzip"})
    assert conversation.get_findings() == {"sse-compressed": "server"}


@pytest.mark.parametrize(
    ("accept_encoding", "is_violation"),
    [("br", True), ("", True), ("br, GZIP;q=0.5", False), ("*", False), (None, False)],
)
def test_content_encoding_is_reported_unless_accepted(conversation, accept_encoding, is_violation):
    conversation.get().stream(headers={"content-encoding": "identity"})
    response = conversation.post(call(1), {"accept-encoding": accept_encoding})
    response.json(gzip.compress(encode(result(1))), headers={"content-encoding": "gzip"})
    assert conversation.get_findings() == ({"encoding-not-accepted": "server"} if is_violation else {})


@pytest.mark.parametrize(
    ("last_chunk", "ended_by", "is_violation"),
    [(b"", "server", True), (b": alive\n\n", "server", False), (b"", "client", False)],
)
def test_idle_stream_cut_by_server_is_reported(last_chunk, ended_by, is_violation):
    conversation = Conversation("2025-06-18").handshake()
    response = conversation.post(call(1)).stream()
    conversation.wait(60)
    response.send(*[last_chunk] * bool(last_chunk)).end(ended_by, clean=False)
    assert conversation.get_findings() == ({"idle-stream-cut": "server"} if is_violation else {})


@pytest.mark.parametrize(
    ("delays", "body", "is_storm"),
    [
        ([1] * 10, b"", True),
        ([1] * 9, b"", False),
        ([3] * 12, b"", False),
        ([0.02 * 1.5**n for n in range(12)], b"", False),
        ([1] * 12, b"retry: 1000\n\n", False),
        ([1] * 12, event(LOG), False),
    ],
)
def test_rapid_empty_gets_without_backoff_are_reconnect_storm(conversation, delays, body, is_storm):
    for delay in delays:
        conversation.wait(delay).get().stream(body).end()
    assert conversation.get_findings() == ({"reconnect-storm": "client"} if is_storm else {})


def test_polling_at_retry_interval_is_not_reconnect_storm(conversation):
    conversation.post(call(1)).stream(prime("a", retry=100)).end()
    for _ in range(12):
        conversation.wait(0.1).get("a").stream().end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("server", "is_clean", "is_violation"), [("nginx", False, True), ("nginx", True, False), ("uvicorn", False, False)]
)
def test_idle_cut_after_retry_is_reported_only_through_intermediary(conversation, server, is_clean, is_violation):
    response = conversation.post(call(1)).stream(prime("a0", retry=100), headers={"server": server})
    conversation.wait(60)
    response.end(clean=is_clean)
    assert conversation.get_findings() == ({"idle-stream-cut": "server"} if is_violation else {})


def test_cut_just_under_30_seconds_is_idle_timeout(conversation):
    response = conversation.post(call(1)).stream(prime("a0"))
    conversation.wait(29.9)
    response.end(clean=False)
    assert conversation.get_findings() == {"idle-stream-cut": "server"}


@pytest.mark.parametrize(("idle_seconds", "is_violation"), [(5, True), (3, False)])
def test_short_idle_timeout_is_reported_only_if_repeated(conversation, idle_seconds, is_violation):
    response = conversation.post(call(1)).stream(prime("a0"))
    conversation.wait(5)
    response.end(clean=False)
    response = conversation.wait(1).get("a0").stream()
    conversation.wait(idle_seconds)
    response.end(clean=False)
    assert conversation.get_findings() == ({"idle-stream-cut": "server"} if is_violation else {})


def test_equal_idle_times_are_not_timeout_if_other_stream_idles_longer(conversation):
    standalone = conversation.get().stream(prime("g0"))
    response = conversation.post(call(1)).stream(prime("a0"))
    for _ in range(2):
        conversation.wait(5)
        response.end(clean=False)
        response = conversation.wait(1).get("a0").stream()
    standalone.send(b": keep-alive\n\n")
    assert "idle-stream-cut" not in conversation.get_findings()


def test_crash_or_tool_timeout_is_not_idle_timeout(conversation):
    streams = [conversation.get().stream(prime("g0")), conversation.post(call(1)).stream(prime("a0"))]
    conversation.wait(2)
    for stream in streams:
        stream.end(clean=False)
    for id in (2, 3):
        response = conversation.post(call(id)).stream(prime(f"b{id}"))
        conversation.wait(1)
        response.end(clean=False)
    assert "idle-stream-cut" not in conversation.get_findings()


def test_504_is_reported_with_elapsed_time(conversation):
    response = conversation.post(call(1))
    conversation.wait(15)
    response.status(504)
    [finding] = conversation.stop()
    assert finding.rule.id == "gateway-timeout" and "after 15.0 s" in finding.message


def test_injected_504_is_not_gateway_timeout(conversation):
    conversation.post(call(1)).injected(504)
    assert conversation.get_findings() == {}
