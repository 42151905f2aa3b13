import base64

import pytest

from support.conversation import (
    STATELESS_REVISION,
    call,
    encode,
    error,
    event,
    initialize,
    notification,
    request,
    result,
    to_stateless,
)
from support.features import (
    CACHED,
    FORM,
    call_tool,
    complete_call,
    list_tools,
    make_interim_result,
    make_tool,
    send_request,
    start_conversation,
)

PREFIX = "io.modelcontextprotocol/"
DISCOVERY_RESULT = {"supportedVersions": [STATELESS_REVISION], "capabilities": {"tools": {}}}
INPUT_REQUESTS = {"q": {"method": "elicitation/create", "params": FORM}}
INPUT_RESPONSES = {"q": {"action": "decline"}}


@pytest.fixture
def conversation():
    return start_conversation(STATELESS_REVISION)


def remove_meta_key(message, key):
    del message.get("params", message.get("result"))["_meta"][PREFIX + key]
    return message


@pytest.mark.parametrize(
    ("key", "rule"),
    [
        ("protocolVersion", "request-meta-missing"),
        ("clientCapabilities", "request-meta-missing"),
        ("clientInfo", "peer-info-missing"),
    ],
)
def test_request_without_required_meta_key_is_reported(conversation, key, rule):
    conversation.post(remove_meta_key(to_stateless(call(1)), key))
    assert conversation.get_findings() == {rule: "client"}


def test_result_without_server_info_is_reported(conversation):
    conversation.post(to_stateless(call(1), {})).json(remove_meta_key(to_stateless(result(1)), "serverInfo"))
    assert conversation.get_findings() == {"peer-info-missing": "server"}


def test_server_request_blames_only_server(conversation):
    send_request(conversation, "tools/call", name="a").stream(event(request(7, "roots/list")))
    conversation.post(result(7, {"roots": []})).status(202)
    assert conversation.get_findings() == {"server-sent-request": "server"}


def test_unsolicited_client_response_is_reported(conversation):
    conversation.post(result(7, {})).status(202)
    assert conversation.get_findings() == {"client-sent-response": "client"}


@pytest.mark.parametrize("is_known_stateless", [True, False])
def test_result_of_earlier_revision_is_reported_only_for_stateless_server(conversation, is_known_stateless):
    if is_known_stateless:
        complete_call(conversation, "prompts/list", {"prompts": []}, id=0)
    send_request(conversation, "tools/list", id=1).json(result(1, {"tools": []}))
    assert conversation.get_findings() == ({"result-type-invalid": "server"} if is_known_stateless else {})


def test_log_from_earlier_server_during_stateless_request_is_legal(conversation):
    log = notification("message", level="info", data="hello")
    send_request(conversation, "tools/call", id=1, name="work").stream(event(log), event(result(1))).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("kind", "extensions", "is_valid"),
    [
        ("task", [PREFIX + "tasks"], True),
        ("task", [], False),
        ("odd", [PREFIX + "tasks"], False),
        ("odd", ["a.b/c"], True),
        ([], [], False),
    ],
)
def test_extension_result_type_requires_declared_extension(conversation, kind, extensions, is_valid):
    complete_call(
        conversation,
        "tools/call",
        {"resultType": kind},
        name="a",
        capabilities={"extensions": {name: {} for name in extensions}},
    )
    assert conversation.get_findings() == ({} if is_valid else {"result-type-invalid": "server"})


@pytest.mark.parametrize("hints", [{"ttlMs": -1}, {"ttlMs": 1.5}, {"ttlMs": True}, {"ttlMs": None}, {"cacheScope": []}])
def test_invalid_cache_hints_are_reported(conversation, hints):
    assert complete_call(conversation, "tools/list", {"tools": []} | hints).get_findings() == {
        "cache-hints-invalid": "server"
    }


@pytest.mark.parametrize(("cursor", "expected"), [({"cursor": "c"}, {"cache-hints-invalid": "server"}), ({}, {})])
def test_cache_scope_change_is_reported_only_within_one_listing(conversation, cursor, expected):
    complete_call(conversation, "tools/list", {"tools": [], "nextCursor": "c"})
    assert (
        complete_call(
            conversation, "tools/list", {"tools": [], "cacheScope": "public", "ttlMs": 5.0}, **cursor
        ).get_findings()
        == expected
    )


def reject_discovery(conversation):
    response = send_request(conversation, "server/discover")
    response.json(error(response.id, -32601), 404)
    return conversation


def test_discover_is_required_only_of_stateless_server():
    assert call_tool(reject_discovery(start_conversation(STATELESS_REVISION))).get_findings() == {
        "discover-unimplemented": "server"
    }
    assert reject_discovery(call_tool(start_conversation(STATELESS_REVISION))).get_findings() == {
        "discover-unimplemented": "server"
    }
    older = (
        reject_discovery(start_conversation(STATELESS_REVISION))
        .add_client(revision="2025-11-25", agent="one")
        .handshake()
    )
    assert call_tool(older).get_findings() == {}


def create_rejected_conversation(*supported):
    conversation = start_conversation(STATELESS_REVISION)
    refusal = encode(error(1, -32022, data={"supported": supported, "requested": STATELESS_REVISION}))
    response = send_request(conversation, "tools/list", id=1).fault("status:code=400", "alters")
    response.head(400, {"content-type": "application/json"}, "handed").send(refusal, view="handed").end("proxy")
    return conversation


def test_retry_with_unlisted_version_is_reported():
    conversation = create_rejected_conversation("2030-01-01")
    send_request(conversation, "tools/list", id=2)
    assert conversation.get_findings() == {"version-retry-wrong": "client"}


def test_retry_with_listed_version_and_unrelated_requests_are_legal():
    conversation = create_rejected_conversation(STATELESS_REVISION)
    assert list_tools(conversation).get_findings() == {}
    assert conversation.has_passed("version-retry-wrong")
    assert call_tool(create_rejected_conversation("2030-01-01")).get_findings() == {}


@pytest.mark.parametrize(
    ("version", "expected"), [("2030-01-01", {"version-retry-wrong": "client"}), ("2025-11-25", {})]
)
def test_initialize_fallback_requires_listed_earlier_version(version, expected):
    conversation = create_rejected_conversation(version).add_client(revision="2025-11-25", agent="one", session=None)
    conversation.post(initialize(), {"mcp-protocol-version": None})
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("id", "expected"), [(1, {"broken-stream-not-reissued": "client"}), (2, {})])
def test_broken_call_retry_requires_new_id(conversation, id, expected):
    conversation.post(to_stateless(call(1))).stream().cut()
    conversation.post(to_stateless(call(id))).json(to_stateless(result(id)))
    assert conversation.get_findings() == expected


def test_same_id_from_possible_other_client_is_legal(conversation):
    complete_call(conversation, "server/discover", DISCOVERY_RESULT, id=0)
    conversation.post(to_stateless(call(1))).stream().cut()
    complete_call(conversation, "server/discover", DISCOVERY_RESULT, id=0)
    conversation.post(to_stateless(call(1))).json(to_stateless(result(1)))
    assert conversation.get_findings() == {}


def test_resuming_broken_call_is_reported(conversation):
    conversation.post(to_stateless(call(1))).stream().cut()
    conversation.get("a").status(405, {"allow": "POST"})
    assert conversation.get_findings() == {"broken-stream-not-reissued": "client"}


def encode_base64_header(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


@pytest.mark.parametrize(
    ("name", "headers", "rule"),
    [
        ("a", {"mcp-method": None}, "routing-header-wrong"),
        ("a", {"mcp-method": "Tools/Call"}, "routing-header-wrong"),
        ("a", {"mcp-name": None}, "routing-header-wrong"),
        ("a", {"mcp-name": encode_base64_header("b")}, "routing-header-wrong"),
        ("a", {"mcp-name": encode_base64_header("a")}, None),
        ("a b", {}, None),
        ("é", {"mcp-name": encode_base64_header("é")}, None),
        ("é", {}, "header-value-unencoded"),
        (" a", {"mcp-name": "a"}, "header-value-unencoded"),
        ("é", {"mcp-name": encode_base64_header("é").replace("base", "BASE")}, "header-value-unencoded"),
        ("a", {"mcp-name": "=?base64?!?="}, "header-value-unencoded"),
        (encode_base64_header("a"), {}, "header-value-unencoded"),
    ],
)
def test_routing_headers_must_match_body(conversation, name, headers, rule):
    send_request(conversation, "tools/call", headers=headers, name=name)
    assert conversation.get_findings() == ({rule: "client"} if rule else {})


def make_annotated_tool(**properties):
    return make_tool(inputSchema={"type": "object", "properties": properties})


MARKED = {"x-mcp-header": "Zone"}
ROUTED = make_annotated_tool(to={"type": "object", "properties": {"zone": MARKED}})


@pytest.mark.parametrize(
    ("value", "header", "is_valid"),
    [
        ("eu", "eu", True),
        ("é", encode_base64_header("é"), True),
        (42, "42.0", True),
        (True, "true", True),
        (None, None, True),
        ("eu", None, False),
        ("eu", "EU", False),
        (True, "True", False),
        (42, "x", False),
        (None, "null", False),
    ],
)
def test_param_header_must_match_argument(conversation, value, header, is_valid):
    list_tools(conversation, ROUTED)
    send_request(
        conversation, "tools/call", headers={"mcp-param-zone": header}, name="work", arguments={"to": {"zone": value}}
    )
    assert conversation.get_findings() == ({} if is_valid else {"param-header-wrong": "client"})


def test_client_without_listing_need_not_send_param_headers(conversation):
    complete_call(list_tools(conversation, ROUTED), "server/discover", DISCOVERY_RESULT)
    assert call_tool(conversation, arguments={"to": {"zone": "eu"}}).get_findings() == {}


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"x-mcp-header": ""}},
        {"a": {"x-mcp-header": "a b"}},
        {"a": MARKED, "b": {"x-mcp-header": "ZONE"}},
        {"a": MARKED | {"type": "number"}},
        {"a": {"items": {"properties": {"b": MARKED}}}},
        {"a": {"anyOf": [MARKED]}},
    ],
)
def test_invalid_annotation_is_reported(conversation, properties):
    call_tool(list_tools(conversation, make_annotated_tool(**properties), make_tool("other")), "other")
    assert conversation.get_findings() == {"x-mcp-header-invalid": "server"}


def test_valid_annotation_edge_cases_are_legal(conversation):
    lookalike = make_annotated_tool(
        a=MARKED | {"type": ["string", "null"]}, b={"default": MARKED}, **{"x-mcp-header": {}}
    )
    assert list_tools(conversation, lookalike, ROUTED | {"name": "other"}).get_findings() == {}


def send_rewritten_response(response, sent, delivered):
    response.head(200, {"content-type": "application/json"}, "sent").fault("rewrite", "alters")
    response.send(encode(sent), view="sent").end(view="sent")
    response.head(200, {"content-type": "application/json"}, "handed").send(encode(delivered), view="handed").end(
        view="handed"
    )


def test_calling_tool_delivered_with_invalid_annotation_is_reported(conversation):
    sent, delivered = (
        to_stateless(result(1, CACHED | {"tools": [t]}))
        for t in (make_tool(), make_annotated_tool(a={"x-mcp-header": ""}))
    )
    send_rewritten_response(send_request(conversation, "tools/list", id=1), sent, delivered)
    assert call_tool(conversation).get_findings() == {"invalid-header-tool-called": "client"}


@pytest.mark.parametrize(
    ("extra_params", "expected"), [({"requestState": "s"}, {"absent-result-type-retried": "client"}), ({}, {})]
)
def test_result_without_result_type_must_not_be_retried(conversation, extra_params, expected):
    send_rewritten_response(
        send_request(conversation, "tools/call", id=1, name="a"), to_stateless(result(1)), result(1)
    )
    send_request(conversation, "tools/call", name="a", **extra_params)
    assert conversation.get_findings() == expected


def test_input_required_on_listing_is_reported(conversation):
    complete_call(conversation, "tools/list", make_interim_result(requestState="s"))
    assert conversation.get_findings() == {"input-required-on-wrong-method": "server"}


@pytest.mark.parametrize("fields", [{}, {"inputRequests": {"q": {"method": "ping"}}}, {"inputRequests": {"q": 1}}])
def test_malformed_input_required_result_is_reported(conversation, fields):
    assert complete_call(conversation, "tools/call", make_interim_result(**fields), name="a").get_findings() == {
        "input-required-malformed": "server"
    }


def test_duplicate_input_request_key_is_reported(conversation):
    answer = to_stateless(result(1, make_interim_result(inputRequests=INPUT_REQUESTS | {"r": INPUT_REQUESTS["q"]})))
    send_request(conversation, "tools/call", id=1, name="a").json(encode(answer).replace(b'"r":', b'"q":'))
    assert conversation.get_findings() == {"input-required-malformed": "server"}


def test_input_request_for_undeclared_capability_is_reported(conversation):
    complete_call(
        call_tool(conversation),
        "tools/call",
        make_interim_result(inputRequests=INPUT_REQUESTS),
        name="a",
        capabilities={},
    )
    assert conversation.get_findings() == {"input-request-not-supported": "server"}


@pytest.mark.parametrize(
    ("state", "retry", "rule"),
    [
        ("s", {"requestState": "s", "inputResponses": INPUT_RESPONSES}, None),
        (None, {"inputResponses": INPUT_RESPONSES}, None),
        ("s", {"id": 1}, None),
        ("s", {"name": "b", "requestState": "from a result that we did not see"}, None),
        ("s", {"inputResponses": INPUT_RESPONSES}, "request-state-not-echoed"),
        ("s", {"requestState": "S", "inputResponses": INPUT_RESPONSES}, "request-state-not-echoed"),
        (None, {"requestState": "s", "inputResponses": INPUT_RESPONSES}, "request-state-not-echoed"),
        ("s", {"name": "b", "requestState": "s"}, "request-state-not-echoed"),
        ("s", {"id": 1, "requestState": "s", "inputResponses": INPUT_RESPONSES}, "mrtr-retry-id-reused"),
        ("s", {"requestState": "s", "inputResponses": {}}, "input-responses-incomplete"),
    ],
)
def test_retry_must_match_its_round(conversation, state, retry, rule):
    complete_call(
        conversation,
        "tools/call",
        make_interim_result(inputRequests=INPUT_REQUESTS, **({"requestState": state} if state else {})),
        id=1,
        name="a",
    )
    send_request(conversation, "tools/call", **{"name": "a"} | retry)
    assert conversation.get_findings() == ({rule: "client"} if rule else {})


@pytest.mark.parametrize("calls", [2, 40])
def test_identical_calls_with_separate_states_are_legal(conversation, calls):
    for state in range(calls):
        complete_call(conversation, "tools/call", make_interim_result(requestState=str(state)), name="a")
    for state in range(calls):
        complete_call(conversation, "tools/call", {"content": []}, name="a", requestState=str(state))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("meta", "expected"), [({}, {"log-not-requested": "server"}), ({PREFIX + "logLevel": "info"}, {})]
)
def test_log_message_requires_log_level(conversation, meta, expected):
    send_request(conversation, "tools/call", name="a", _meta=meta).stream(
        event(notification("message", level="info", data=""))
    )
    assert conversation.get_findings() == expected


def test_server_cancellation_of_non_subscription_is_reported(conversation):
    conversation.post(to_stateless(call(1))).stream(event(notification("cancelled", requestId=1)))
    assert conversation.get_findings() == {"server-cancel-misused": "server"}


def make_subscription_notification(name, id=1, **params):
    return event(notification(name, _meta={PREFIX + "subscriptionId": id}, **params))


SUBSCRIPTION_FILTER = {"toolsListChanged": True, "resourceSubscriptions": ["a:b"]}
ACK = make_subscription_notification("subscriptions/acknowledged", notifications=SUBSCRIPTION_FILTER)
DONE = event(to_stateless(result(1, {"_meta": {PREFIX + "subscriptionId": 1}})))


@pytest.mark.parametrize(
    ("events", "rule"),
    [
        (
            [
                b": hello\n\n",
                ACK,
                make_subscription_notification("tools/list_changed"),
                make_subscription_notification("resources/updated", uri="a:b/c"),
                DONE,
            ],
            None,
        ),
        ([ACK, make_subscription_notification("cancelled", requestId=1)], None),
        ([event(error(1, -32603))], None),
        ([make_subscription_notification("tools/list_changed"), ACK, DONE], "subscription-ack-not-first"),
        ([DONE], "subscription-ack-not-first"),
        ([ACK, event(notification("tools/list_changed")), DONE], "subscription-id-wrong"),
        ([ACK, make_subscription_notification("tools/list_changed", "1"), DONE], "subscription-id-wrong"),
        ([ACK, event(to_stateless(result(1, {})))], "subscription-id-wrong"),
        ([ACK, make_subscription_notification("prompts/list_changed"), DONE], "subscription-filter-violated"),
        ([ACK, make_subscription_notification("message", level="info", data=""), DONE], "log-not-requested"),
        ([ACK], "subscription-end-unannounced"),
    ],
)
def test_subscription_messages_are_validated(conversation, events, rule):
    send_request(conversation, "subscriptions/listen", id=1, notifications=SUBSCRIPTION_FILTER).stream(*events).end()
    assert conversation.get_findings() == ({rule: "server"} if rule else {})


@pytest.mark.parametrize("by", ["client", "proxy"])
def test_subscription_not_closed_by_server_is_legal(conversation, by):
    response = send_request(conversation, "subscriptions/listen", id=1, notifications=SUBSCRIPTION_FILTER).stream(ACK)
    conversation.wait(300)
    response.end(by, clean=False)
    assert conversation.get_findings() == {}


def test_missing_acknowledgement_is_reported(conversation):
    send_request(conversation, "subscriptions/listen", notifications=SUBSCRIPTION_FILTER).stream()
    assert conversation.wait(20).get_findings() == {"subscription-ack-not-first": "server"}


@pytest.mark.parametrize(
    ("events", "expected"),
    [([], {"list-change-unannounced": "server"}), ([make_subscription_notification("tools/list_changed")], {})],
)
def test_list_change_requires_notification_to_subscriber(conversation, events, expected):
    response = send_request(conversation, "subscriptions/listen", id=1, notifications=SUBSCRIPTION_FILTER).stream(ACK)
    list_tools(list_tools(conversation, make_tool()), make_tool("other"))
    response.send(*events)
    assert conversation.wait(3).get_findings() == expected


@pytest.mark.parametrize(("names", "expected"), [("ba", {"tool-order-unstable": "server"}), ("ab", {}), ("cba", {})])
def test_tool_order_must_be_stable(conversation, names, expected):
    assert (
        list_tools(list_tools(conversation, *map(make_tool, "ab")), *map(make_tool, names)).get_findings() == expected
    )
