import pytest

from mcp_audit.observations.types import DELIVERED, ResponseHead
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    initialize,
    initialized,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

PING, PING_RESULT = request(1, "ping"), result(1, {})
ROOTS_REQUEST, EMPTY_ROOTS_RESULT = request(1, "roots/list"), result(1, {"roots": []})
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture
def conversation():
    return Conversation().handshake()


@pytest.fixture
def stdio_conversation():
    conversation = Conversation().process("started", "server")
    return conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized")).wait(5)


@pytest.fixture
def stateless_conversation():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(0))).json(to_stateless(result(0)))
    return conversation


@pytest.mark.parametrize("body", [b"{", b'{"a": NaN}', b"{}{}", b'"\xff"'])
def test_non_json_body_is_reported_for_each_sender(conversation, body):
    conversation.post(body).json(error(None, -32700), 400)
    conversation.add_client().handshake().post(call(1)).json(body)
    assert sorted((finding.rule.id, finding.party) for finding in conversation.stop()) == [
        ("message-not-json", "client"),
        ("message-not-json", "server"),
    ]


def test_error_pages_and_named_events_need_not_be_json(conversation):
    conversation.post(call(1)).head(429, {"content-type": "application/json"}).send(b"<html>").end()
    conversation.post(call(2)).json({"detail": "slow down"}, 429)
    conversation.get().stream(event(b"tick", type="ping"))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    "response",
    [
        {"id": 1, "result": {"content": []}},
        result(1) | {"jsonrpc": 2.0},
        result(1) | {"error": None},
        result(1, []),
        {"jsonrpc": "2.0", "id": 1},
        {"jsonrpc": "2.0", "id": 1, "error": "no"},
        error(1, "E1"),
        error(1, True),
        error(1, -1, None),
        7,
    ],
)
def test_malformed_response_is_envelope_invalid(conversation, response):
    conversation.post(call(1)).json(response)
    assert conversation.get_findings() == {"envelope-invalid": "server"}


@pytest.mark.parametrize("overrides", [{"params": None}, {"params": []}, {"method": 7}, {"jsonrpc": "1.0"}])
def test_malformed_request_is_envelope_invalid(conversation, overrides):
    conversation.post(PING | overrides).json(error(1, -32600), 400)
    assert conversation.get_findings() == {"envelope-invalid": "client"}


@pytest.mark.parametrize("id", [0, -1, "", 2.0])
def test_unusual_ids_and_extra_members_are_legal(id):
    conversation = Conversation()
    conversation.post({"jsonrpc": "2.0", "id": id, "method": "ping", "extra": 1}).json(result(id, {}))
    conversation.post({"jsonrpc": "2.0", "method": "vendor/thing"}).status(202)
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("id", [None, 1.5, True, [], {}])
def test_request_id_of_wrong_type_is_reported(stdio_conversation, id):
    stdio_conversation.stdin(call(id)).stdout(error(None, -32600))
    assert stdio_conversation.wait(200).get_findings() == {"request-id-invalid": "client"}


def test_request_without_id_is_reported(conversation):
    conversation.post({"jsonrpc": "2.0", "method": "tools/list"}).status(400)
    assert conversation.get_findings() == {"request-id-invalid": "client"}


@pytest.mark.parametrize("id", [5, None])
def test_notification_with_id_is_reported(conversation, id):
    conversation.post(notification("initialized") | {"id": id}).status(202)
    assert conversation.wait(200).get_findings() == {"notification-has-id": "client"}


def test_reused_request_id_is_reported(conversation):
    conversation.post(PING).json(PING_RESULT)
    conversation.post(PING).json(PING_RESULT)
    assert conversation.get_findings() == {"request-id-reused": "client"}


def test_two_open_calls_with_same_id_give_one_finding(stdio_conversation):
    stdio_conversation.stdin(PING, PING).stdout(PING_RESULT, PING_RESULT)
    assert stdio_conversation.wait(200).get_findings() == {"request-id-reused": "client"}


@pytest.mark.parametrize(("has_response", "expected"), [(True, {}), (False, {"request-id-reused": "client"})])
def test_stateless_id_is_reusable_only_after_response(has_response, expected):
    conversation = Conversation(STATELESS_REVISION).process("started", "server").stdin(to_stateless(call(1)))
    if has_response:
        conversation.stdout(to_stateless(result(1)))
    assert conversation.stdin(to_stateless(call(1))).get_findings() == expected


def test_resent_retyped_and_peer_ids_are_not_reuse(conversation):
    conversation.post(PING).status(429)
    conversation.post(PING).end(clean=False)
    conversation.post(PING).json(PING_RESULT)
    conversation.post(request("1", "ping")).json(result("1", {}))
    conversation.get().stream(event(PING))
    conversation.post(PING_RESULT).status(429)
    conversation.post(PING_RESULT).status(202)
    conversation.add_client().handshake().post(PING).json(PING_RESULT)
    assert conversation.get_findings() == {}


def test_sessionless_server_may_reuse_request_ids():
    conversation = Conversation(session=None).handshake()
    for request_id in (1, 2):
        http_response = conversation.post(call(request_id)).stream(prime(f"p{request_id}"), event(ROOTS_REQUEST))
        conversation.wait(1).post(EMPTY_ROOTS_RESULT).status(202)
        http_response.send(event(result(request_id))).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("rejection", [error(0, -32601), error(None, -32600)])
def test_stdio_fallback_to_initialize_may_reuse_ids(rejection):
    conversation = (
        Conversation().process("started", "server").stdin(to_stateless(request(0, "server/discover"))).stdout(rejection)
    )
    conversation.stdin(initialize()).stdout(initialized()).stdin(notification("initialized"))
    assert conversation.wait(200).get_findings() == {}


@pytest.mark.parametrize("response", [result("1"), result(2), result(None)])
def test_response_with_unmatched_id_is_reported(conversation, stdio_conversation, response):
    conversation.post(call(1)).json(response)
    stdio_conversation.stdin(call(1)).stdout(response)
    assert (
        conversation.get_findings() == stdio_conversation.wait(200).get_findings() == {"response-id-unknown": "server"}
    )


def test_retyped_id_in_stateless_response_is_reported(stateless_conversation):
    stateless_conversation.post(to_stateless(call("1"))).json(to_stateless(result(1)))
    assert stateless_conversation.get_findings() == {"response-id-unknown": "server"}


def test_client_response_without_request_is_reported(conversation):
    conversation.post(EMPTY_ROOTS_RESULT).status(202)
    assert conversation.get_findings() == {"response-id-unknown": "client"}


def test_unmatched_id_in_unobserved_session_or_http_error_is_legal(conversation):
    conversation.add_client().post(EMPTY_ROOTS_RESULT).status(202)
    conversation.post(call(1)).json(error("server-error", -32600), 429)
    assert conversation.get_findings() == {}


def test_response_before_request_in_untimed_capture_is_legal(conversation):
    stream = conversation.get()
    conversation.feed(ResponseHead, stream.exchange, 200, {"content-type": "text/event-stream"}, "both", True, False)
    conversation.post(EMPTY_ROOTS_RESULT).status(202)
    conversation.wait(10)
    stream.send(event(ROOTS_REQUEST))
    assert conversation.wait(200).get_findings() == {}


def test_error_without_id_is_reported(conversation, stdio_conversation, stateless_conversation):
    conversation.post(call(1)).json(error(None, -32603))
    stdio_conversation.stdin(call(1)).stdout(error(None, -32603))
    stateless_conversation.post(to_stateless(call(1))).json(error(None, -32602), 400)
    assert (
        conversation.get_findings()
        == stdio_conversation.wait(200).get_findings()
        == stateless_conversation.get_findings()
        == {"error-id-missing": "server"}
    )


def test_older_server_may_reject_stateless_request_without_id():
    conversation = Conversation()
    for status in (200, 400):
        conversation.add_client(None, revision=STATELESS_REVISION).post(
            to_stateless(request(0, "server/discover"))
        ).json(error(None, -32601), status)
    assert conversation.handshake().wait(200).get_findings() == {}


def test_second_response_is_reported(conversation, stdio_conversation, stateless_conversation):
    conversation.post(call(1)).stream(prime("a"), event(result(1)), event(error(1, -32603))).end()
    stdio_conversation.stdin(call(1)).stdout(result(1), result(1))
    stateless_conversation.post(to_stateless(call(1))).stream(*[event(to_stateless(result(1)))] * 2).end()
    assert (
        conversation.get_findings()
        == stdio_conversation.get_findings()
        == stateless_conversation.get_findings()
        == {"response-duplicated": "server"}
    )


def test_response_duplicated_by_fault_is_not_reported(conversation):
    http_response = conversation.post(call(1)).stream(prime("a")).fault("duplicate", "alters")
    http_response.send(event(result(1))).send(event(result(1)), view=DELIVERED).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("response", [result(None, {}), error(None, -32601)])
def test_response_to_notification_during_open_call_is_reported(stdio_conversation, response):
    stdio_conversation.stdin(notification("custom"), call(1)).stdout(response, result(1))
    assert stdio_conversation.get_findings() == {"notification-answered": "server"}


def test_response_to_notification_over_http_is_reported(conversation):
    conversation.post(notification("initialized")).json(result(None, {}))
    assert conversation.get_findings() == {"notification-answered": "server", "notification-status-not-202": "server"}


def test_request_without_response_is_reported_after_deadline(conversation, stdio_conversation):
    conversation.post(call(1)).stream(prime("a"))
    stdio_conversation.stdout(ROOTS_REQUEST)
    assert conversation.wait(125).wait(5).get_findings() == {"request-unanswered": "server"}
    assert stdio_conversation.wait(125).get_findings() == {"request-unanswered": "client"}


@pytest.mark.parametrize("activity", [progress("t", 1), notification("message", level="info", data="busy")])
def test_progress_or_log_resets_response_deadline(stdio_conversation, activity):
    stdio_conversation.stdin(call(1, token="t")).wait(100).stdout(activity)
    assert stdio_conversation.wait(100).get_findings() == {}


def test_pending_elicitation_suspends_response_deadline(stdio_conversation):
    form = request(1, "elicitation/create", message="?", requestedSchema={"type": "object", "properties": {}})
    stdio_conversation.stdin(call(1)).stdout(form).wait(300).stdin(result(1, {"action": "decline"}))
    assert stdio_conversation.wait(10).get_findings() == {}


def test_cancelled_or_cut_call_needs_no_response(conversation):
    conversation.post(call(1))
    conversation.post(notification("cancelled", requestId=1)).status(202)
    conversation.post(call(2)).cut()
    assert conversation.wait(200).get_findings() == {}


@pytest.mark.parametrize(
    ("revision", "expected"), [("2025-06-18", {"batch-not-allowed": "client"}), ("2025-03-26", {}), ("2024-11-05", {})]
)
def test_batch_is_reported_from_2025_06_18(revision, expected):
    conversation = Conversation(revision).handshake()
    conversation.post([PING, request(2, "ping")]).json([result(2, {}), PING_RESULT])
    assert [(finding.rule.id, finding.party) for finding in conversation.stop()] == list(expected.items())


@pytest.mark.parametrize("batch", [[], [request(2, "ping"), PING_RESULT], [initialize("2025-03-26", id=7)]])
def test_empty_mixed_or_initialize_batch_is_malformed(batch):
    conversation = Conversation("2025-03-26").handshake()
    conversation.get().stream(event(PING))
    conversation.post(batch).json(error(None, -32600), 400)
    assert conversation.get_findings() == {"batch-malformed": "client"}


@pytest.mark.parametrize(
    ("code", "rule_id"),
    [
        (-32002, "error-code-reserved"),
        (-32042, "error-code-reserved"),
        (-32010, "error-code-legacy-range"),
        (-32000, None),
        (-32603, None),
        (7, None),
    ],
)
def test_reserved_and_legacy_codes_are_reported_only_in_stateless_revision(
    stateless_conversation, conversation, code, rule_id
):
    stateless_conversation.post(to_stateless(call(1))).json(error(1, code))
    conversation.post(call(1)).json(error(1, -32010))
    assert stateless_conversation.get_findings() == ({rule_id: "server"} if rule_id else {})
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("key", ["_private", "a/b/c", "1com.example/x", "com.example-/x", "a b", "x\n", "/x", "é"])
def test_invalid_meta_key_is_reported(conversation, key):
    conversation.post(request(1, "ping", _meta={key: 1})).json(PING_RESULT)
    assert conversation.get_findings() == {"meta-key-invalid": "client"}


def test_invalid_meta_key_on_content_block_is_reported(conversation):
    conversation.post(call(1)).json(result(1, {"content": [{"type": "text", "text": "", "_meta": {"x_": 1}}]}))
    assert conversation.get_findings() == {"meta-key-invalid": "server"}


def test_valid_meta_keys_and_tool_arguments_are_legal(conversation):
    keys = dict.fromkeys(["", "a", "com.example/", "io.modelcontextprotocol/new", "x-1.y/a_b.c-9"], 1)
    conversation.post(request(1, "tools/call", name="work", arguments={"_meta": {"_": 1}}, _meta=keys)).json(result(1))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(("name", "expected"), [("ui", {"meta-key-invalid": "client"}), ("com.example/ui", {})])
def test_extension_id_without_prefix_is_reported(stateless_conversation, name, expected):
    stateless_conversation.post(to_stateless(call(1), {"extensions": {name: {}}})).json(to_stateless(result(1)))
    assert stateless_conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        ("traceparent", TRACEPARENT, True),
        ("traceparent", "01" + TRACEPARENT[2:] + "-more", True),
        ("traceparent", TRACEPARENT + "-more", False),
        ("traceparent", TRACEPARENT.upper(), False),
        ("traceparent", f"00-{'0' * 32}-00f067aa0ba902b7-01", False),
        ("tracestate", "", True),
        ("tracestate", "a=1 ,, t@sys=x y", True),
        ("tracestate", "A=1", False),
        ("baggage", "user = a%20b;p;q=1, empty=", True),
        ("baggage", "user=a b", False),
    ],
)
def test_trace_context_must_match_w3c_format(stateless_conversation, name, value, is_valid):
    stateless_conversation.post(to_stateless(request(1, "tools/call", name="work", _meta={name: value}))).json(
        to_stateless(result(1))
    )
    assert stateless_conversation.get_findings() == ({} if is_valid else {"trace-context-invalid": "client"})


UNANSWERED = {"request-unanswered": "server"}
EVENTS = {"extensions": {"io.modelcontextprotocol/events": {}}}


def send_keep_alives(conversation, http_response, seconds):
    for _ in range(seconds // 15):
        conversation.wait(15)
        http_response.send(b": keep-alive\n\n")


def resume_call_stream(conversation, *events):
    """Send `events` on the stream of call 1, close it for polling, and return the HTTP response to the resume."""
    conversation.post(call(1)).stream(prime("a0", retry=10), *events).end()
    return conversation.wait(0.1).get(f"a{len(events)}").stream()


@pytest.mark.parametrize(("message", "response"), [(call(1), result(1)), (PING, PING_RESULT)])
def test_late_response_withdraws_finding(stdio_conversation, message, response):
    stdio_conversation.stdin(message).wait(130)
    assert len(stdio_conversation.audit.findings.get_active_findings()) == 1
    assert stdio_conversation.stdout(response).get_findings() == {}


def test_late_response_on_resumed_stream_withdraws_finding(conversation):
    http_response = conversation.post(call(1)).stream(prime("a", retry=10))
    conversation.wait(130)
    http_response.end()
    conversation.wait(0.1).get("a").stream(event(result(1), id="b")).end()
    assert "request-unanswered" not in conversation.get_findings()


def test_call_with_keep_alives_is_not_unanswered_while_client_waits(conversation):
    send_keep_alives(conversation, conversation.post(call(1)).stream(prime("a")), 300)
    assert conversation.get_findings() == {}


def test_call_with_keep_alives_is_unanswered_once_client_cancels(conversation):
    send_keep_alives(conversation, conversation.post(call(1)).stream(prime("a")), 300)
    conversation.post(notification("cancelled", requestId=1)).status(202)
    assert [(finding.rule.id, finding.count) for finding in conversation.wait(5).stop()] == [("request-unanswered", 1)]


def test_call_is_unanswered_once_keep_alives_stop(conversation):
    send_keep_alives(conversation, conversation.post(call(1)).stream(prime("a")), 150)
    assert conversation.wait(130).wait(2).get_findings() == UNANSWERED


@pytest.mark.parametrize(("method", "expected"), [("events/stream", {}), ("events/poll", UNANSWERED)])
def test_event_stream_has_no_response_deadline(stateless_conversation, method, expected):
    stateless_conversation.post(to_stateless(request(1, method, name="mail"), EVENTS), {"mcp-name": "mail"}).stream()
    assert stateless_conversation.wait(200).get_findings() == expected


@pytest.mark.parametrize(("is_clean", "expected"), [(True, "client"), (False, None)])
def test_server_request_needs_response_after_its_stream_ends_cleanly(conversation, is_clean, expected):
    conversation.get().stream(event(ROOTS_REQUEST)).end(clean=is_clean)
    conversation.wait(130).post(call(2)).json(result(2))
    assert conversation.wait(2).get_findings().get("request-unanswered") == expected


@pytest.mark.parametrize(("connection", "expected"), [("one", {"request-id-reused": "client"}), ("two", {})])
def test_sessionless_id_reuse_counts_only_on_handshake_connection(connection, expected):
    conversation = Conversation(session=None).handshake()
    conversation.post(PING).json(PING_RESULT)
    conversation.post(PING, connection=connection).json(PING_RESULT)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("second_request", "expected"), [(PING, "server"), (ROOTS_REQUEST, None)])
def test_id_reuse_on_resumed_stream_counts_unless_redelivered(conversation, second_request, expected):
    resumed = resume_call_stream(conversation, event(ROOTS_REQUEST, id="a1"))
    conversation.post(EMPTY_ROOTS_RESULT).status(202)
    resumed.send(event(second_request, id="a2"))
    assert conversation.get_findings().get("request-id-reused") == expected


@pytest.mark.parametrize(
    ("second_event", "expected"), [(event(error(1, -32603), id="a2"), "server"), (event(result(1), id="a1"), None)]
)
def test_second_response_on_resumed_stream_counts_unless_redelivered(conversation, second_event, expected):
    resume_call_stream(conversation).send(event(result(1), id="a1"), second_event).end()
    assert conversation.get_findings().get("response-duplicated") == expected


@pytest.mark.parametrize(("is_redelivered", "expected"), [(False, "client"), (True, None)])
def test_second_client_response_after_resume_counts_unless_request_was_redelivered(
    conversation, is_redelivered, expected
):
    resumed = resume_call_stream(conversation, event(ROOTS_REQUEST, id="a1"))
    conversation.post(EMPTY_ROOTS_RESULT).status(202)
    if is_redelivered:
        resumed.send(event(ROOTS_REQUEST, id="a1"))
    conversation.post(EMPTY_ROOTS_RESULT).status(202)
    assert conversation.get_findings().get("response-duplicated") == expected


@pytest.mark.parametrize(
    ("message", "code", "expected"),
    [
        (to_stateless(request(1, "events/poll", name="mail")), -32023, None),
        (to_stateless(request(1, "events/subscribe", name="mail")), -32027, None),
        (to_stateless(call(1), EVENTS), -32024, None),
        (to_stateless(request(1, "events/poll", name="mail")), -32028, "server"),
        (to_stateless(call(1)), -32023, "server"),
    ],
)
def test_events_error_codes_are_legal_only_with_the_extension(stateless_conversation, message, code, expected):
    stateless_conversation.post(message).json(error(1, code))
    assert stateless_conversation.get_findings().get("error-code-reserved") == expected


def test_events_error_code_is_legal_if_server_declared_the_extension(stateless_conversation):
    discovery = {"supportedVersions": [STATELESS_REVISION], "capabilities": {"tools": {}, **EVENTS}}
    stateless_conversation.post(to_stateless(request(1, "server/discover"))).json(to_stateless(result(1, discovery)))
    stateless_conversation.post(to_stateless(call(2))).json(error(2, -32025))
    assert "error-code-reserved" not in stateless_conversation.get_findings()


@pytest.mark.parametrize(("name", "expected"), [("tasks", "server"), ("events/event", "server"), ("vendor", None)])
def test_extension_notification_with_id_is_reported(stateless_conversation, name, expected):
    stateless_conversation.post(to_stateless(call(1))).stream(event(notification(name) | {"id": 7}))
    assert stateless_conversation.get_findings().get("notification-has-id") == expected


@pytest.mark.parametrize(("method", "expected"), [("tasks/update", "client"), ("vendor/update", None)])
def test_extension_request_without_id_is_reported(stateless_conversation, method, expected):
    message = to_stateless(request(1, method))
    del message["id"]
    stateless_conversation.post(message).status(202)
    assert stateless_conversation.get_findings().get("request-id-invalid") == expected


@pytest.mark.parametrize(("key", "expected"), [("not valid", {"meta-key-invalid": "server"}), ("ui/resourceUri", {})])
def test_meta_keys_of_resource_embedded_in_prompt_are_checked(conversation, key, expected):
    block = {"type": "resource", "resource": {"uri": "file:///a", "text": "", "_meta": {key: 1}}}
    conversation.post(request(1, "prompts/get", name="a")).json(
        result(1, {"messages": [{"role": "user", "content": block}]})
    )
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("delete_status", "expected"), [(405, "server"), (200, None)])
def test_open_call_needs_response_after_rejected_delete(conversation, delete_status, expected):
    conversation.post(call(1)).stream(prime("a"))
    conversation.delete().status(delete_status)
    assert conversation.wait(125).wait(5).get_findings().get("request-unanswered") == expected
