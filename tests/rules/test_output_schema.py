import socket

import pytest

from mcp_audit.rules.features import catalog
from support import capturing
from support.capturing import get_verdicts, record_observations
from support.conversation import STATELESS_REVISION, event, notification, result
from support.features import (
    call_tool,
    complete_call,
    get_only_finding,
    list_tools,
    make_interim_result,
    make_tool,
    send_request,
    start_conversation,
)

MISMATCH_FINDINGS = {"structured-content-mismatch": "server"}
LIST_CHANGED_CAPABILITY = {"tools": {"listChanged": True}}


def make_object_schema(field, name="a", **fields):
    return {"type": "object", "properties": {name: field}, "required": [name]} | fields


def call_with_output_schema(schema, value, revision="2025-11-25"):
    return call_tool(list_tools(start_conversation(revision), make_tool(outputSchema=schema)), structuredContent=value)


NUMBER_TOOL = make_tool(outputSchema=make_object_schema({"type": "number"}))


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25", STATELESS_REVISION])
def test_result_must_match_output_schema(revision):
    valid_conversation = call_with_output_schema(NUMBER_TOOL["outputSchema"], {"a": 1}, revision)
    assert valid_conversation.get_findings() == {}
    assert valid_conversation.has_passed("structured-content-mismatch")
    assert call_tool(list_tools(start_conversation(revision), NUMBER_TOOL)).get_findings() == MISMATCH_FINDINGS


@pytest.mark.parametrize(
    ("field", "value", "expected_text"),
    [
        ({"type": "number"}, "1", 'structuredContent.a is "1"; expected number.'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 1, "a is 1; expected string or null."),
        (
            {"anyOf": [make_object_schema({"enum": [1, 2]}, "007"), {"type": "null"}]},
            {"007": 3},
            'a["007"] is 3; expected 1 or 2.',
        ),
        ({"pattern": "^b"}, "c", 'is "c"; expected a match for "^b".'),
        ({"additionalProperties": False, "properties": {"b": {}}}, {"c": 1}, 'has the member "c"'),
        ({"oneOf": [{}, {}]}, 1, 'expected a value that passes "oneOf".'),
        ({"items": {"type": "number"}}, [*range(100_000), "x"], 'a[100000] is "x"'),
        ({"anyOf": [{"items": {"type": "string"}}]}, list(range(100_000)), "too large to say where"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_finding_states_path_and_expected_value(field, value, expected_text):
    assert expected_text in get_only_finding(call_with_output_schema(make_object_schema(field), {"a": value})).message


def test_structured_content_may_be_any_value_in_2026():
    assert call_with_output_schema({"type": ["array", "null"]}, None, STATELESS_REVISION).get_findings() == {}
    assert call_with_output_schema({"type": "array"}, 3, STATELESS_REVISION).get_findings() == MISMATCH_FINDINGS


def test_errors_and_interim_results_are_exempt():
    conversation = call_tool(list_tools(start_conversation(STATELESS_REVISION), NUMBER_TOOL), isError=True)
    assert (
        complete_call(conversation, "tools/call", make_interim_result(requestState="s"), name="work").get_findings()
        == {}
    )


def test_tool_on_any_page_is_checked():
    for name in ("work", "other"):
        conversation = complete_call(start_conversation(), "tools/list", {"tools": [NUMBER_TOOL], "nextCursor": ""})
        assert (
            call_tool(list_tools(conversation, NUMBER_TOOL | {"name": "other"}, cursor=""), name).get_findings()
            == MISMATCH_FINDINGS
        )


def test_latest_listing_applies_unless_call_preceded_it():
    assert call_tool(list_tools(list_tools(start_conversation(), NUMBER_TOOL), make_tool())).get_findings() == {}
    conversation = list_tools(start_conversation(), make_tool())
    http_response = send_request(conversation, "tools/call", name="work")
    list_tools(conversation, NUMBER_TOOL)
    http_response.json(result(http_response.id))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("is_notified_first", [True, False])
def test_list_changed_invalidates_listing_even_if_slightly_late(is_notified_first):
    conversation = list_tools(start_conversation(server=LIST_CHANGED_CAPABILITY), NUMBER_TOOL)
    get_stream, list_changed_event = conversation.get().stream(), event(notification("tools/list_changed"))
    get_stream.send(list_changed_event if is_notified_first else b"")
    call_tool(conversation)
    get_stream.send(b"" if is_notified_first else list_changed_event)
    assert conversation.get_findings() == {}


def test_changed_listing_in_other_session_invalidates_listing():
    conversation = list_tools(start_conversation(), NUMBER_TOOL)
    list_tools(conversation.add_client().handshake(), make_tool())
    assert call_tool(conversation).get_findings() == {}


def test_sessions_share_equal_listing():
    conversation = list_tools(start_conversation(), NUMBER_TOOL)
    other = list_tools(conversation.add_client().handshake(), NUMBER_TOOL)
    exchanges = [
        conversation.audit.tracker.http.active_exchanges[client.get().exchange].exchange
        for client in (conversation, other)
    ]
    assert catalog.find_tool(exchanges[0], "work") == NUMBER_TOOL
    assert catalog.find_tool(exchanges[0], "work") is catalog.find_tool(exchanges[1], "work")
    assert catalog.find_tool(exchanges[0], []) is None


def test_evicted_listing_gives_no_finding(monkeypatch):
    monkeypatch.setattr(catalog, "_MAX_CATALOG_BYTES", 1)
    conversation = list_tools(start_conversation(), NUMBER_TOOL)
    list_tools(conversation.add_client().handshake(), make_tool("other"))
    assert call_tool(conversation).get_findings() == {}


def check_live_and_recorded(conversation, secret, directory):
    """Return the rule IDs of the live findings, after asserting that the recording and its export give the same."""
    live = record_observations(conversation.observations, recording := directory / "traffic.jsonl")
    export = directory / "traffic.har"
    assert capturing.invoke_cli("export", recording, "-o", export).exit_code == 0
    for path in (recording, export):
        assert secret not in path.read_text()
        assert get_verdicts(capturing.check_files(path)) == get_verdicts(live)
    assert secret not in repr([(finding.message, finding.evidence) for finding in live.findings.get_active_findings()])
    return [finding.rule.id for finding in live.findings.get_active_findings()]


@pytest.mark.parametrize(
    ("name", "value"), [("apiKey", "hunter2"), ("a", "https://a.test/?token=hunter2"), ("a", "PASSWORD='hunter2'")]
)
@pytest.mark.parametrize(
    ("field", "is_valid"),
    [
        ({"pattern": "^sk"}, False),
        ({"pattern": "hunt"}, True),
        ({"pattern": "masked"}, False),
        ({"not": {"pattern": "hunt"}}, False),
        ({"not": {"pattern": "masked"}}, True),
        ({"anyOf": [{"maxLength": 3}, {"type": "null"}]}, False),
        ({"oneOf": [{"pattern": "masked"}, {"type": "string"}]}, True),
        ({"if": {"pattern": "hunt"}, "else": {"type": "null"}}, True),
        ({"if": {"pattern": "hunt"}, "then": {"type": "null"}}, False),
        ({"enum": ["b"]}, False),
    ],
)
def test_secret_gets_same_verdict_live_and_recorded(name, value, field, is_valid, tmp_path):
    conversation = call_with_output_schema(make_object_schema(field, name), {name: value})
    assert check_live_and_recorded(conversation, "hunter2", tmp_path) == ([] if is_valid else list(MISMATCH_FINDINGS))


@pytest.mark.parametrize(("field", "expected"), [({"minimum": 10**9}, MISMATCH_FINDINGS), ({"maximum": 10**9}, {})])
def test_numeric_secret_gets_same_verdict_live_and_recorded(field, expected, tmp_path):
    conversation = call_with_output_schema(make_object_schema(field, "password"), {"password": 47114711})
    assert check_live_and_recorded(conversation, "47114711", tmp_path) == list(expected)


def test_secret_that_fails_one_schema_still_passes_another_in_recording(tmp_path):
    schemas = [make_object_schema({"minLength": length}, "password") for length in (12, 3)]
    conversation = list_tools(
        start_conversation(), make_tool("strict", outputSchema=schemas[0]), make_tool("lax", outputSchema=schemas[1])
    )
    for name in ("lax", "strict", "lax"):
        call_tool(conversation, name, structuredContent={"password": "hunter3"})
    assert check_live_and_recorded(conversation, "hunter3", tmp_path) == list(MISMATCH_FINDINGS)


@pytest.mark.parametrize("uri", ["https://a.test/a b?token=hunter2", "https://a.test/?token=hunter2^"])
def test_invalid_uri_with_secret_is_reported_live_and_recorded(uri, tmp_path):
    conversation = call_tool(start_conversation(), content=[{"type": "resource_link", "name": "a", "uri": uri}])
    assert check_live_and_recorded(conversation, "hunter2", tmp_path) == ["uri-invalid"]


def test_token_outside_its_enum_is_reported_and_quoted():
    assert (
        '"DOGE"'
        in get_only_finding(
            call_with_output_schema(make_object_schema({"enum": ["USDC", "ETH"]}, "token"), {"token": "DOGE"})
        ).message
    )


def test_pseudonym_without_failure_tag_gives_no_finding():
    assert (
        call_with_output_schema(make_object_schema({"pattern": "^sk"}), {"a": "masked-0123456789"}).get_findings() == {}
    )


def test_masking_adds_no_schema_error_to_recording(tmp_path):
    fields = {
        "apiKey": {"pattern": "^sk-[a-z]+$"},
        "password": {"type": "integer", "maximum": 9999},
        "secret": {"enum": ["open-sesame"]},
        "link": {"const": "https://a.test/?token=hunter2hunter2"},
    }
    value = {"apiKey": "sk-abcdefghijkl", "password": 4711, "secret": "open-sesame", "link": fields["link"]["const"]}
    conversation = call_with_output_schema({"type": "object", "properties": fields}, value)
    call_tool(conversation, "other", content=[{"type": "resource_link", "name": "a", "uri": value["link"]}])
    assert conversation.get_findings() == {}
    record_observations(conversation.observations, path := tmp_path / "traffic.jsonl", stop=False)
    assert value["apiKey"] not in path.read_text()
    assert get_verdicts(capturing.check_files(path)) == ([], [])


def test_secret_of_wrong_type_is_not_quoted():
    message = get_only_finding(
        call_with_output_schema(make_object_schema({"type": "string"}, "password"), {"password": 4711.5})
    ).message
    assert "password is a number; expected string" in message


def test_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"
        for schema in (
            make_object_schema({"$ref": url}),
            make_object_schema({}, **{"$defs": {"b": {"$ref": url}}}),
            {"$schema": url},
        ):
            assert call_with_output_schema({"type": "object"} | schema, {"a": 1}).get_findings() == {}
        with pytest.raises(BlockingIOError):
            listener.accept()


def make_nested_value(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def make_exponential_schema(depth):
    steps = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return make_object_schema({"$ref": "#/$defs/d0"}, **{"$defs": steps | {f"d{depth}": {"type": "null"}}})


EXPONENTIAL_ARRAY_SCHEMA = {"type": "array", "anyOf": [{"items": {"$ref": "#/properties/a"}}] * 2}
EXPENSIVE_SCHEMAS = {
    "exponential references": (make_exponential_schema(60), 1),
    "shallow exponential references on many values": (
        make_exponential_schema(12) | {"properties": {"a": {"items": {"$ref": "#/$defs/d0"}}}},
        [1] * 50_000,
    ),
    "exponential recursion": (
        make_object_schema(EXPONENTIAL_ARRAY_SCHEMA),
        make_nested_value(60, lambda inner: [inner], 1),
    ),
    "reference cycle": (make_object_schema({"$ref": "#/properties/a"}), 1),
    "unevaluated": (
        make_object_schema(
            make_nested_value(40, lambda schema: {"anyOf": [schema], "unevaluatedProperties": False}, {})
        ),
        {"b": 1},
    ),
    "huge schema": (make_object_schema({"enum": list(range(200_000))}), -1),
    "dynamic reference": (make_object_schema({"$dynamicAnchor": "b", "items": {"$dynamicRef": "#b"}}), [1]),
}


@pytest.mark.parametrize("case", EXPENSIVE_SCHEMAS)
def test_expensive_schema_is_skipped_and_counted(case):
    schema, value = EXPENSIVE_SCHEMAS[case]
    conversation = call_with_output_schema(schema, {"a": value})
    assert conversation.get_findings() == {}
    assert sum(conversation.audit.context.unaudited.values()) == 1


def test_ordinary_recursive_schema_is_checked():
    tree = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    assert call_with_output_schema(tree, make_nested_value(30, lambda inner: {"a": inner}, None)).get_findings() == {}
    assert (
        call_with_output_schema(tree, make_nested_value(30, lambda inner: {"a": inner}, 1)).get_findings()
        == MISMATCH_FINDINGS
    )


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ({"pattern": "^(a+)+$"}, "a" * 5000 + "!", MISMATCH_FINDINGS),
        ({"pattern": "^(?=(a+)+$)"}, "a" * 5000 + "!", {}),
        ({"pattern": "a[ab]{3000}c"}, "ab" * 500_000, {}),
        ({"not": {"pattern": "^(?=b)"}}, "a", {}),
        ({"pattern": "^(?=b)", "maxLength": 1}, "bb", MISMATCH_FINDINGS),
    ],
    ids=["catastrophic", "lookahead", "huge", "skipped under not", "other keywords still checked"],
)
def test_patterns_run_in_bounded_time(field, value, expected):
    assert call_with_output_schema(make_object_schema(field), {"a": value}).get_findings() == expected


def test_number_beyond_float_range_is_valid_number():
    conversation = list_tools(start_conversation(), NUMBER_TOOL)
    response = (
        b'{"jsonrpc":"2.0","id":99,"result":{"content":[{"type":"text","text":""}],"structuredContent":{"a":1e999}}}'
    )
    send_request(conversation, "tools/call", id=99, name="work").json(response)
    assert conversation.get_findings() == {}
