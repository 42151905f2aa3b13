"""Each cause of failure in well-formed traffic is named, and its valid lookalike is not."""

import pytest

from mcp_audit.config.limits import Limits
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

OBJECT = {"type": "object"}
KEY = "Zq8fK2mX9vB4nR7tW1yC6hJ3"
HTML = {"content-type": "text/html", "server": "cloudflare"}
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


def get_finding(conversation, rule_id):
    """Return the conversation's only finding, which must be of `rule_id`."""
    findings = conversation.stop()
    assert [finding.rule.id for finding in findings] == [rule_id]
    return findings[0]


def send(conversation, method, value, headers=None, **params):
    """Add a request for `method` with the result `value`."""
    id = 100 + next(conversation.numbers)
    messages = request(id, method, **params), result(id, value)
    if conversation.revision == STATELESS_REVISION:
        messages = to_stateless(messages[0], TASKS), to_stateless(messages[1])
    conversation.post(messages[0], headers).json(messages[1])
    return conversation


def list_tool(**fields):
    return send(Conversation().handshake(), "tools/list", {"tools": [{"name": "work", "inputSchema": OBJECT} | fields]})


def call_tool(conversation, value=None, **arguments):
    return send(conversation, "tools/call", value, name="work", arguments=arguments)


def make_text(text, **fields):
    return {"content": [{"type": "text", "text": text}], **fields}


def make_schema(**properties):
    return OBJECT | {"properties": properties}


@pytest.mark.parametrize("is_head_late", [True, False])
def test_progress_burst_after_silence_is_buffered(is_head_late):
    conversation = Conversation().handshake()
    response = conversation.post(call(1, token="t"))
    conversation.wait(8 if is_head_late else 0)
    response.stream(prime("p"), headers={"via": "1.1 varnish"})
    conversation.wait(0 if is_head_late else 8)
    response.send(*(event(progress("t", step)) for step in range(4)), event(result(1))).end()
    assert '"1.1 varnish"' in get_finding(conversation, "stream-buffered").message


def test_progress_burst_from_unbuffered_origin_is_not_buffered():
    conversation = Conversation().handshake()
    response = conversation.post(call(1, token="t")).stream(prime("p"))
    conversation.wait(8)
    response.send(*(event(progress("t", step)) for step in range(4)), event(result(1))).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("leading_events", "is_buffered"),
    [
        ([event(progress("t", 1))], False),
        ([event(progress("t", 1)), event(progress("t", 2))], True),
        ([prime("p")], True),
    ],
)
def test_late_headers_through_proxy_are_buffered_only_with_early_event(leading_events, is_buffered):
    conversation = Conversation().handshake()
    response = conversation.post(call(1, token="t"))
    conversation.wait(8)
    response.stream(*leading_events, event(result(1)), headers={"server": "nginx"}).end()
    assert ("stream-buffered" in conversation.get_findings()) == is_buffered


def test_progress_at_intervals_and_late_lone_response_are_not_buffered():
    conversation = Conversation().handshake()
    response, slow_response = conversation.post(call(1, token="t")).stream(prime("p")), conversation.post(call(2))
    for step in range(4):
        conversation.wait(3)
        response.send(event(progress("t", step)))
    response.send(event(result(1))).end()
    slow_response.json(result(2), headers={"server": "nginx"})
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("status", [403, 502])
def test_html_error_page_is_quoted_by_title(status):
    conversation = Conversation().handshake()
    conversation.post(call(1)).json(b"<html><title>Blocked &amp; logged</title></html>", status, HTML)
    assert get_finding(conversation, "gateway-page-served").message == (
        f'"tools/call" of "work" got HTTP {status} with the HTML page "Blocked & logged", through "cloudflare".'
    )


def test_html_404_for_ended_session_is_not_gateway_page():
    conversation = Conversation().handshake()
    conversation.post(call(1)).json(b"<html><title>Not Found</title></html>", 404, HTML)
    assert "gateway-page-served" not in conversation.get_findings()


def cancel_calls(*durations):
    conversation = Conversation().handshake()
    for id, seconds in enumerate(durations, 1):
        response = conversation.post(call(id)).stream(prime(f"p{id}"))
        conversation.wait(seconds).post(notification("cancelled", requestId=id)).status(202)
        response.end("client", clean=False)
    return conversation


def test_two_cancellations_after_same_round_duration_are_timeout():
    message = get_finding(cancel_calls(60, 60.1), "call-timed-out").message
    assert "after 60 s" in message
    assert "asked for no progress" in message


@pytest.mark.parametrize("durations", [(60,), (30, 60), (42, 42), (60, 17, 60)])
def test_cancellations_without_repeated_round_duration_are_valid(durations):
    assert cancel_calls(*durations).get_findings() == {}


@pytest.mark.parametrize(
    ("fields", "expected_message", "expected_fix"),
    [
        ({"inputSchema": make_schema(rows=make_schema(ids={"type": "array"}))}, '"rows.ids"', "items"),
        ({"inputSchema": OBJECT | {"anyOf": [{"required": ["a"]}]}}, "Claude API", "plain object"),
        ({"name": "files.read"}, "has a dot", "hyphens"),
        ({"name": "n" * 65}, "1 to 64", "at most 64"),
    ],
)
def test_unportable_tool_gets_its_own_fix(fields, expected_message, expected_fix):
    finding = get_finding(list_tool(**fields), "tool-schema-unportable")
    assert expected_message in finding.message
    assert expected_fix in finding.fix


def test_nested_combinator_and_schema_like_default_are_portable():
    schema = make_schema(a={"anyOf": [{"type": "array", "items": {}}]}, b={"default": {"type": "array"}})
    assert list_tool(inputSchema=schema).get_findings() == {}


def test_long_text_result_is_oversized():
    finding = get_finding(call_tool(list_tool(), make_text("word " * 30_000)), "tool-result-oversized")
    assert '"work" has 150,000 characters' in finding.message


@pytest.mark.parametrize(
    ("declared_chars", "char_count", "is_oversized"),
    [(150_000, 150_000, False), (149_999, 150_000, True), (900_000, 500_001, True), ("150000", 150_000, True)],
)
def test_result_is_oversized_only_beyond_its_declared_limit(declared_chars, char_count, is_oversized):
    conversation = list_tool(_meta={"anthropic/maxResultSizeChars": declared_chars})
    findings = call_tool(conversation, make_text("w" * char_count)).get_findings()
    assert findings == ({"tool-result-oversized": "server"} if is_oversized else {})


def test_long_listing_is_oversized():
    assert (
        "A listing of 1 tools" in get_finding(list_tool(description="word " * 30_000), "tool-result-oversized").message
    )


def test_large_image_and_text_within_raised_limit_are_not_oversized():
    image = {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA" * 100_000}]}
    conversation = Conversation(limits=Limits(result_tokens=50_000)).handshake()
    assert call_tool(call_tool(conversation, image), make_text("word " * 30_000)).get_findings() == {}


@pytest.mark.parametrize(
    ("value", "expected"), [('{"kg": 2}', "encoded twice"), ("[1]", "arguments.box"), (3, "arguments.box")]
)
def test_failed_call_with_invalid_argument_names_it(value, expected):
    conversation = call_tool(list_tool(inputSchema=make_schema(box=OBJECT)), make_text("no", isError=True), box=value)
    finding = get_finding(conversation, "tool-arguments-mismatch")
    assert (finding.party, expected in finding.message) == ("client", True)


@pytest.mark.parametrize(("value", "is_error"), [({}, True), ("{}", False)])
def test_valid_arguments_or_successful_call_are_not_mismatch(value, is_error):
    conversation = call_tool(
        list_tool(inputSchema=make_schema(box=OBJECT)), make_text("x", isError=is_error), box=value
    )
    assert conversation.get_findings() == {}


def list_first_page():
    return send(Conversation().handshake(), "tools/list", {"tools": [], "nextCursor": "a"})


def test_call_without_following_cursor_is_reported():
    assert call_tool(list_first_page()).get_findings() == {"pagination-not-followed": "client"}


def test_cursor_followed_late_withdraws_finding():
    assert send(call_tool(list_first_page()).wait(9), "tools/list", {"tools": []}, cursor="a").get_findings() == {}


@pytest.mark.parametrize(
    ("pages", "expected"),
    [(["aa"], {"pagination-loop": "server"}), (["ab", "ba"], {"pagination-loop": "server"}), (["ab", "bc", "ab"], {})],
)
def test_only_cursor_repeated_within_listing_is_loop(pages, expected):
    conversation = list_first_page()
    for cursor, next_cursor in pages:
        send(conversation, "tools/list", {"tools": [], "nextCursor": next_cursor}, cursor=cursor)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("lists_again", "expected"), [(False, {"list-change-ignored": "client"}), (True, {})])
def test_calls_long_after_list_changed_need_new_listing(lists_again, expected):
    conversation = send(Conversation().handshake(server={"tools": {"listChanged": True}}), "tools/list", {"tools": []})
    conversation.wait(1).get().stream(event(notification("tools/list_changed")))
    call_tool(call_tool(conversation).wait(60))
    if lists_again:
        send(conversation, "tools/list", {"tools": []})
    assert conversation.get_findings() == expected


def start_colliding_calls():
    first = Conversation().handshake()
    second = first.add_client().handshake()
    return first, first.post(call(7, token="t1", city="Lisbon")), second.post(call(7, token="t2", city="Bergen"))


@pytest.mark.parametrize("first_text", [None, "Bergen: rain", "Lisbon: sun"])
def test_result_for_other_clients_arguments_is_reported(first_text):
    conversation, first, second = start_colliding_calls()
    second.json(result(7, make_text("Lisbon: sun")))
    if first_text:
        first.json(result(7, make_text(first_text)))
    assert conversation.get_findings() == {"response-for-other-client": "server"}


def test_progress_for_other_clients_token_is_reported_once():
    conversation, _, second = start_colliding_calls()
    second.stream(prime("p"), event(progress("t1", 1)))
    assert conversation.get_findings() == {"response-for-other-client": "server"}


@pytest.mark.parametrize("second_text", ["Bergen: rain", "the previous city was Lisbon"])
def test_colliding_calls_with_own_results_are_valid(second_text):
    conversation, first, second = start_colliding_calls()
    second.json(result(7, make_text(second_text)))
    conversation.wait(5)
    first.json(result(7, make_text("Lisbon: sun")))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("reads", "scope", "expected"),
    [
        (["a1", "b2", "a1"], "public", ["error"]),
        (["a1", "b2"], "public", ["advice"]),
        (["a1", "b2", "a2"], "public", []),
        (["a1", "b1"], "public", []),
        (["a1", "b2", "a1"], "private", []),
    ],
)
def test_public_result_may_change_over_time_but_not_by_user(reads, scope, expected):
    conversation = Conversation(STATELESS_REVISION)
    for user, text in reads:
        value = {"contents": [{"uri": "app://me", "text": text}], "ttlMs": 9000, "cacheScope": scope}
        send(conversation, "resources/read", value, {"authorization": f"Bearer {user}"}, uri="app://me")
    findings = [(finding.rule.id, finding.severity) for finding in conversation.stop()]
    assert findings == [("public-cache-varies-by-user", severity) for severity in expected]


def list_app_tool(uri="ui://chart"):
    return list_tool(_meta={"ui": {"resourceUri": uri}})


def test_app_resource_with_other_scheme_is_reported():
    assert list_app_tool("https://example.com/chart").get_findings() == {"app-resource-scheme-wrong": "server"}


@pytest.mark.parametrize(
    ("uri", "media_type", "expected"),
    [
        ("ui://chart", "text/html", {"app-resource-type-wrong": "server"}),
        ("ui://chart", "text/html; profile=mcp-app", {}),
        ("ui://other", "text/html+skybridge", {}),
    ],
)
def test_only_resource_of_app_tool_needs_app_media_type(uri, media_type, expected):
    value = {"contents": [{"uri": uri, "mimeType": media_type, "text": "<html>"}]}
    assert send(list_app_tool(), "resources/read", value, uri=uri).get_findings() == expected


@pytest.mark.parametrize(("uri", "expected"), [("ui://chart", {"app-resource-unavailable": "server"}), ("ui://x", {})])
def test_failed_read_is_reported_only_for_resource_of_app_tool(uri, expected):
    conversation = list_app_tool()
    conversation.post(request(1, "resources/read", uri=uri)).json(error(1, -32002))
    assert conversation.get_findings() == expected


def stream_message(message, headers=None):
    conversation = Conversation().handshake(client={"elicitation": {"form": {}, "url": {}}})
    conversation.post(call(1), headers).stream(prime("p"), event(message))
    return conversation


def request_form(name, field):
    return stream_message(request("e", "elicitation/create", message="?", requestedSchema=make_schema(**{name: field})))


@pytest.mark.parametrize(("name", "title"), [("dbPassword", ""), ("value", "API key"), ("card_number", "")])
def test_form_field_for_credential_is_reported(name, title):
    assert request_form(name, {"type": "string", "title": title}).get_findings() == {"form-asks-for-secret": "server"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("api_key_name", "string"), ("reset_password", "boolean"), ("token", "string"), ("email", "string")],
)
def test_form_field_without_credential_is_valid(name, kind):
    assert request_form(name, {"type": kind}).get_findings() == {}


@pytest.mark.parametrize(
    ("query", "is_leak"),
    [
        (f"t={KEY}", True),
        ("api_key=abc123xyz", True),
        ("user=ann%40example.com", True),
        ("state=x1&token=9f3a77c1", False),
    ],
)
def test_elicitation_url_may_hold_only_opaque_values(query, is_leak):
    message = request(
        "e", "elicitation/create", mode="url", message="?", elicitationId="1", url=f"https://a.test/?{query}"
    )
    findings = stream_message(message, {"authorization": f"Bearer {KEY}"}).get_findings()
    assert findings == ({"elicitation-url-leaks-secret": "server"} if is_leak else {})


@pytest.mark.parametrize(
    ("name", "expected"), [("apiKey", {"sensitive-param-in-header": "server"}), ("page_token", {})]
)
def test_only_mirrored_credential_is_reported(name, expected):
    tool = {"name": "work", "inputSchema": make_schema(**{name: {"type": "string", "x-mcp-header": "Value"}})}
    value = {"tools": [tool], "ttlMs": 0, "cacheScope": "private"}
    assert send(Conversation(STATELESS_REVISION), "tools/list", value).get_findings() == expected


@pytest.mark.parametrize(
    "data",
    [f"got {KEY}", {"api_key": KEY[::-1]}, f"using ghp_{KEY[::-1] * 2}", f"-----BEGIN PRIVATE KEY-----\n{KEY[::-1]}"],
)
def test_secret_in_log_is_reported_and_masked(data):
    conversation = stream_message(notification("message", level="info", data=data), {"cookie": f"sid={KEY}"})
    finding = get_finding(conversation, "log-leaks-other-secret")
    assert KEY not in repr(finding.examples)
    assert KEY[::-1] not in repr(finding.examples)


@pytest.mark.parametrize("data", ["api_key=[redacted]", "password: authentication_failed_for_user", "theme dark"])
def test_log_without_secret_value_is_valid(data):
    assert (
        stream_message(notification("message", level="info", data=data), {"cookie": "theme=dark"}).get_findings() == {}
    )


TASK = {
    "taskId": "t1",
    "status": "working",
    "createdAt": "2027-01-01T00:00:00Z",
    "ttlMs": 60_000,
    "pollIntervalMs": 1000,
}


def create_task():
    return call_tool(Conversation(STATELESS_REVISION), TASK | {"resultType": "task"})


def poll_task(conversation, **fields):
    return send(conversation, "tasks/get", TASK | fields, {"mcp-name": "t1"}, taskId="t1")


@pytest.mark.parametrize(("seconds", "expected"), [(1, {"task-not-durable": "server"}), (61, {})])
def test_unknown_task_is_reported_only_within_ttl(seconds, expected):
    conversation = create_task().wait(seconds)
    poll = to_stateless(request(1, "tasks/get", taskId="t1"), TASKS)
    conversation.post(poll, {"mcp-name": "t1"}).json(error(1, -32602, "Task not found"))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"status": "completed"}, {"task-shape-invalid": "server"}),
        ({"status": "failed"}, {"task-shape-invalid": "server"}),
        ({"status": "input_required"}, {"task-shape-invalid": "server"}),
        ({"status": "failed", "result": make_text("no", isError=True)}, {"task-failed-for-tool-error": "server"}),
        ({"status": "completed", "result": make_text("no", isError=True)}, {}),
        ({"status": "failed", "error": {"code": -32603, "message": "no"}}, {}),
        ({"status": "cancelled"}, {}),
    ],
)
def test_task_status_needs_matching_field(fields, expected):
    assert poll_task(create_task(), **fields).get_findings() == expected


@pytest.mark.parametrize(("seconds", "expected"), [(0.1, {"task-ext-poll-too-fast": "client"}), (0.9, {})])
def test_only_polls_far_below_interval_are_reported(seconds, expected):
    conversation = create_task()
    for _ in range(5):
        poll_task(conversation.wait(seconds))
    assert conversation.get_findings() == expected
