import pytest

from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    initialize,
    initialized,
    notification,
    prime,
    request,
    result,
    to_stateless,
)

NO_SESSION_HEADERS = {"mcp-session-id": None, "mcp-protocol-version": None}
PING, PONG = request(1, "ping"), result(1, {})
SSE_HEADERS, JSON_HEADERS = {"content-type": "text/event-stream"}, {"content-type": "application/json"}


@pytest.fixture
def conversation():
    return Conversation().handshake()


def get_severities(conversation):
    return {finding.rule.id: finding.severity for finding in conversation.stop()}


@pytest.mark.parametrize(
    ("accept", "severity"),
    [
        ("application/json", "error"),
        (None, "error"),
        ("text/*", "error"),
        ("*/*", "advice"),
        ("application/json, text/*", "advice"),
    ],
)
def test_incomplete_accept_on_post_is_reported(conversation, accept, severity):
    conversation.post(PING, {"accept": accept}).status(406 if severity == "error" else 429)
    assert get_severities(conversation) == {"post-accept-incomplete": severity}


def test_incomplete_accept_on_first_post_is_reported():
    conversation = Conversation()
    conversation.post(initialize(), NO_SESSION_HEADERS | {"accept": "application/json"}).status(406)
    assert conversation.get_findings() == {"post-accept-incomplete": "client"}


def test_accept_with_any_order_case_and_parameters_is_legal(conversation):
    conversation.post(PING, {"accept": "Text/Event-Stream;q=0.5 ,APPLICATION/json; charset=utf-8"}).json(PONG)
    assert conversation.get_findings() == {}


def test_legacy_sse_without_observed_get_is_not_checked_as_streamable_http():
    conversation = Conversation(session=None, url="http://mcp.test/messages/7")
    for message in (call(1), notification("cancelled", requestId=1)):
        conversation.post(message, {"accept": "*/*"}).head(202).send(b"Accepted").end()
    assert conversation.wait(200).get_findings() == {}


def test_incomplete_accept_on_get_is_reported(conversation):
    conversation.get(headers={"accept": "application/json"}).status(406)
    assert conversation.get_findings() == {"get-accept-incomplete": "client"}


def test_health_check_has_no_findings():
    conversation = Conversation(session=None).handshake()
    conversation.get(headers={"accept": "text/html", "mcp-protocol-version": None}).status(406)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("body", "expected"), [(PING, {"message-not-posted": "client"}), ({}, {})])
def test_put_is_reported_only_with_jsonrpc_body(conversation, body, expected):
    conversation.http("PUT", body).status(405)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize("http_method", ["post", "get", "delete"])
def test_missing_version_header_is_reported(conversation, http_method):
    getattr(conversation, http_method)(
        *([PING] if http_method == "post" else []), headers={"mcp-protocol-version": None}
    )
    assert conversation.get_findings() == {"version-header-missing": "client"}


def test_missing_version_header_in_stateless_call_is_reported():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1)), {"mcp-protocol-version": None}).json(error(1, -32020), 400)
    assert conversation.get_findings() == {"version-header-missing": "client"}


def test_version_header_is_optional_during_handshake_and_in_2025_03():
    conversation = Conversation()
    conversation.post(initialize(), NO_SESSION_HEADERS).json(initialized(), headers={"mcp-session-id": SESSION})
    conversation.get(headers={"mcp-protocol-version": None}).status(405)
    conversation.add_client(revision="2025-03-26").handshake().post(PING).json(PONG)
    assert conversation.get_findings() == {}


def test_version_header_differing_from_negotiated_is_warning(conversation):
    conversation.post(PING, {"mcp-protocol-version": "2025-06-18"}).json(PONG)
    assert get_severities(conversation) == {"version-header-mismatch": "warning"}


def test_version_header_differing_from_meta_is_error():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1)), {"mcp-protocol-version": "2025-11-25"}).json(error(1, -32020), 400)
    assert get_severities(conversation) == {"version-header-mismatch": "error"}


def test_different_version_without_session_id_is_legal():
    conversation = Conversation(session=None).handshake()
    conversation.post(PING, {"mcp-protocol-version": "2025-06-18"}, connection="other").json(PONG)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("status", "body"), [(200, b""), (204, b""), (202, b"Accepted")])
def test_notification_without_empty_202_is_reported(conversation, status, body):
    conversation.post(notification("initialized")).head(status).send(body).end()
    assert conversation.get_findings() == {"notification-status-not-202": "server"}


def test_rejected_or_batched_notification_needs_no_202():
    conversation = Conversation("2025-03-26").handshake()
    conversation.post(notification("custom")).json(error(None, -32600), 400)
    conversation.post([notification("custom"), PING]).json([PONG])
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("status", "headers", "body"),
    [
        (202, {}, b""),
        (200, {"content-type": "text/plain"}, encode(PONG)),
        (200, JSON_HEADERS, b""),
        (200, JSON_HEADERS, encode(notification("x"))),
    ],
)
def test_request_without_usable_response_is_reported(conversation, status, headers, body):
    conversation.post(PING).head(status, headers).send(body).end()
    assert conversation.wait(200).get_findings() == {"request-reply-wrong-type": "server"}


def test_type_parameters_cancellation_and_incomplete_body_are_legal(conversation):
    conversation.post(PING).json(PONG, headers={"content-type": "Application/JSON; charset=utf-8"})
    cancelled = conversation.post(call(2))
    conversation.post(notification("cancelled", requestId=2)).status(202)
    cancelled.status(202)
    conversation.post(call(3)).head(200, JSON_HEADERS).send(b'{"json').cut()
    conversation.post(call(4)).head(200, JSON_HEADERS).end("unknown")
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("status", "headers"), [(200, JSON_HEADERS), (204, {}), (500, {}), (409, {})])
def test_get_without_stream_or_405_is_reported(conversation, status, headers):
    conversation.get().status(status, headers)
    assert conversation.get_findings() == {"get-reply-invalid": "server"}


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("session", [SESSION, None])
def test_rejected_get_in_live_session_is_reported(status, session):
    conversation = Conversation(session=session).handshake()
    conversation.get().status(status)
    conversation.wait(1).post(PING).json(PONG)
    assert conversation.get_findings() == {"get-reply-invalid": "server"}


@pytest.mark.parametrize("status", [405, 403, 429, 503, 404])
def test_get_rejected_with_permitted_status_is_legal(conversation, status):
    conversation.get().status(status)
    assert conversation.get_findings() == {}


def test_409_for_second_get_is_legal(conversation):
    conversation.get().stream()
    conversation.get().status(409)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("status", [400, 500, 503])
def test_rejection_of_valid_request_is_reported(conversation, status):
    conversation.post(call(1)).status(status)
    assert conversation.get_findings() == {"valid-request-rejected": "server"}


def test_stateless_server_requiring_client_info_is_reported():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).json(to_stateless(result(1)))
    call_without_client_info = to_stateless(call(2))
    del call_without_client_info["params"]["_meta"]["io.modelcontextprotocol/clientInfo"]
    conversation.post(call_without_client_info).json(error(2, -32602, "clientInfo is required"), 400)
    assert [rule_id for rule_id, party in conversation.get_findings().items() if party == "server"] == [
        "valid-request-rejected"
    ]


def test_justified_rejections_have_no_findings(conversation):
    for index, status in enumerate((403, 413, 429), 1):
        conversation.post(call(index)).status(status)
    conversation.post(call(4)).injected(503)
    conversation.post(request(5, "vendor/thing")).status(400)
    conversation.post(call(6), {"content-type": "text/plain"}).status(415)
    conversation.add_client().post(call(1)).status(400)
    conversation.post(call(7)).status(404)
    assert conversation.get_findings() == {}


def send_reframed_response(response, response_message, headers=None):
    """Send `response_message` from the server as JSON, and deliver it to the client as an event stream."""
    response.fault("reframe", "reframes")
    response.head(200, JSON_HEADERS | (headers or {}), "sent").send(encode(response_message), view="sent").end(
        view="sent"
    )
    response.head(200, SSE_HEADERS | (headers or {}), "handed").send(event(response_message), view="handed").end(
        view="handed"
    )


@pytest.mark.parametrize(
    ("response_message", "should_continue", "expected"),
    [
        (initialized(), False, {"reply-mode-unsupported": "client"}),
        (initialized(), True, {}),
        (initialized("2025-03-26"), False, {}),
    ],
)
def test_client_stopping_after_reframed_handshake_is_reported(response_message, should_continue, expected):
    conversation = Conversation()
    send_reframed_response(
        conversation.post(initialize(), NO_SESSION_HEADERS), response_message, {"mcp-session-id": SESSION}
    )
    if should_continue:
        conversation.post(notification("initialized")).status(202)
    assert conversation.wait(5).get_findings() == expected


@pytest.mark.parametrize(("should_cancel", "expected"), [(True, {"reply-mode-unsupported": "client"}), (False, {})])
def test_cancellation_after_reframed_response_is_reported(conversation, should_cancel, expected):
    send_reframed_response(conversation.post(call(1)), result(1))
    conversation.wait(60)
    if should_cancel:
        conversation.post(notification("cancelled", requestId=1)).status(202)
    assert conversation.get_findings() == expected


def start_cookie_session(set_cookie="lb=a; Path=/; Max-Age=600"):
    conversation = Conversation()
    conversation.post(initialize(), NO_SESSION_HEADERS).json(
        initialized(), headers={"mcp-session-id": SESSION, "set-cookie": set_cookie}
    )
    conversation.post(notification("initialized"), {"cookie": "lb=a"}).status(202)
    return conversation


@pytest.mark.parametrize("set_cookie", ["lb=a", "lb=a; Expires=Fri, 01 Jan 2100 00:00:00 GMT", None])
def test_get_without_cookie_is_reported(set_cookie):
    conversation = start_cookie_session(set_cookie)
    conversation.get().stream()
    assert conversation.get_findings() == {"cookie-dropped": "client"}


def test_expired_cookie_or_other_client_is_legal():
    conversation = start_cookie_session()
    conversation.add_client().handshake().get().stream()
    conversation.post(PING, {"cookie": "lb=b"}).json(PONG)
    conversation.wait(601).get().stream()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("removal_cookie", ["lb=; Max-Age=0", "lb=; Expires=Thu, 01 Jan 1970 00:00:00 GMT"])
def test_omitting_removed_cookie_is_legal(removal_cookie):
    conversation = start_cookie_session()
    conversation.post(call(1), {"cookie": "lb=a"}).stream(
        prime("a"), event(result(1)), headers={"set-cookie": removal_cookie}
    ).end()
    conversation.get().stream()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [(200, JSON_HEADERS, "server"), (204, {}, "server"), (200, SSE_HEADERS, None), (405, {}, None), (400, {}, None)],
)
def test_successful_resume_must_be_event_stream(conversation, status, headers, expected):
    conversation.post(call(1)).stream(prime("a", retry=10)).end()
    conversation.wait(0.1).get("a").status(status, headers)
    conversation.post(request(2, "ping")).json(result(2, {}))
    assert conversation.get_findings().get("get-reply-invalid") == expected


@pytest.mark.parametrize(("content_type", "expected"), [("text/plain", "server"), ("application/json", None)])
def test_wrong_response_type_is_reported_when_client_disconnects_first(conversation, content_type, expected):
    conversation.post(call(1)).head(200, {"content-type": content_type}).send(b"{").end("client", clean=False)
    assert conversation.get_findings().get("request-reply-wrong-type") == expected


@pytest.mark.parametrize(("should_continue", "expected"), [(False, "client"), (True, None)])
def test_slow_client_after_reframed_handshake_withdraws_finding(should_continue, expected):
    conversation = Conversation()
    session_header = {"mcp-session-id": SESSION}
    response = conversation.post(initialize(), NO_SESSION_HEADERS).fault("reframe", "reframes")
    response.head(200, JSON_HEADERS | session_header, "sent").send(encode(initialized()), view="sent").end(view="sent")
    response.head(200, SSE_HEADERS | session_header, "handed").send(event(initialized()), view="handed").end(
        view="handed"
    )
    conversation.wait(10)
    if should_continue:
        conversation.post(notification("initialized")).status(202)
    assert conversation.get_findings().get("reply-mode-unsupported") == expected


@pytest.mark.parametrize(("delete_status", "expected"), [(405, "server"), (200, None)])
def test_get_response_is_checked_after_rejected_delete(conversation, delete_status, expected):
    conversation.delete().status(delete_status)
    conversation.get().json({"status": "ok"})
    assert conversation.get_findings().get("get-reply-invalid") == expected


@pytest.mark.parametrize(("delete_status", "expected"), [(405, "server"), (200, None)])
def test_response_type_of_open_call_is_checked_after_rejected_delete(conversation, delete_status, expected):
    response = conversation.post(call(1))
    conversation.delete().status(delete_status)
    response.status(202)
    assert conversation.get_findings().get("request-reply-wrong-type") == expected
