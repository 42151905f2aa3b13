"""`mcp-audit diff` on seeded changes."""

import json
from xml.etree import ElementTree

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.app.diff.schemas import compare_schemas
from mcp_audit.cli.options import FORMATS
from support.capturing import invoke_cli, record_observations
from support.conversation import SERVER_CAPABILITIES, Conversation, call, error, request, result

STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def make_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def make_tool(name="work", **fields):
    return {"name": name, "description": "Works.", "inputSchema": make_object(a=STRING)} | fields


def make_capture(tools=(), *, capabilities=SERVER_CAPABILITIES, add_traffic=lambda _: None, **listing):
    conversation = Conversation().handshake(server=capabilities)
    if tools is not None:
        conversation.post(request(1, "tools/list")).json(result(1, {"tools": list(tools) or [make_tool()], **listing}))
    add_traffic(conversation)
    return conversation


@pytest.fixture
def run_diff(tmp_path):
    def run_command(old, new, format="json"):
        paths = tmp_path / f"old-{format}.jsonl", tmp_path / f"new-{format}.jsonl"
        for conversation, path in zip((old, new), paths, strict=True):
            record_observations(conversation.observations, path)
        return invoke_cli("diff", *paths, "--format", format)

    return run_command


@pytest.fixture
def list_changes(run_diff):
    def get_changes(old, new):
        completed = run_diff(old, new)
        changes = [(change["kind"], change["breaking"]) for change in json.loads(completed.stdout)["changes"]]
        assert completed.exit_code == any(is_breaking for _, is_breaking in changes)
        return changes

    return get_changes


NARROWINGS = [
    (NUMBER, INTEGER),
    ({}, STRING),
    (STRING, STRING | {"maxLength": 5}),
    (INTEGER | {"minimum": 0}, INTEGER | {"minimum": 1}),
    (STRING, STRING | {"pattern": "^a"}),
    ({"enum": ["a", "b"]}, {"const": "a"}),
    (STRING, STRING | {"enum": ["a"]}),
    ({"anyOf": [STRING, {"type": "null"}]}, STRING),
    ({"type": "array", "items": NUMBER}, {"type": "array", "items": INTEGER}),
    (make_object(), make_object() | {"additionalProperties": False}),
    ({"oneOf": [make_object(k={"const": 1}), make_object(k={"const": 2})]}, make_object(k={"const": 1})),
]


@pytest.mark.parametrize(("wider", "narrower"), NARROWINGS)
def test_schema_change_has_opposite_effects_in_each_direction(wider, narrower):
    assert {difference.effect for difference in compare_schemas(wider, narrower)} == {"narrowed"}
    assert {difference.effect for difference in compare_schemas(narrower, wider)} == {"widened"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"type": ["string", "null"]}, {"anyOf": [{"type": "null"}, STRING]}),
        ({"enum": ["a", "b"]}, {"oneOf": [{"const": "b"}, {"const": "a"}]}),
        (make_object(a=STRING), make_object(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": STRING}}),
        (make_object("ab", a=STRING, b=STRING), {"allOf": [make_object("b", b=STRING), make_object("a", a=STRING)]}),
        (STRING, STRING | {"minLength": 0, "$schema": "https://json-schema.org/draft/2020-12/schema"}),
    ],
)
def test_equivalent_spelling_is_no_change(old, new):
    assert compare_schemas(old, new) == compare_schemas(new, old) == []


def test_change_in_recursive_schema_is_reported_once():
    old, new = (make_object(child={"$ref": "#"}, value=schema) for schema in (NUMBER, INTEGER))
    assert {difference.effect for difference in compare_schemas(old, new)} == {"narrowed"}
    assert len(compare_schemas(old, new)) <= 2


SCHEMAS = st.recursive(
    st.sampled_from([schema for pair in NARROWINGS for schema in pair if "oneOf" not in schema]),
    lambda schemas: (
        st.builds(lambda items: {"type": "array", "items": items}, schemas)
        | st.builds(lambda members: {"anyOf": members}, st.lists(schemas, min_size=1, max_size=3))
        | st.builds(make_object, st.sampled_from(["", "a"]), a=schemas)
    ),
    max_leaves=4,
)
SCALARS = [None, -1, 0, 1, 0.5, "a", "b", "c", "longer than five", {}, []]
VALUES = [*SCALARS, *([value] for value in SCALARS), *({"a": value} for value in SCALARS)]


@given(SCHEMAS, SCHEMAS)
def test_value_that_becomes_invalid_always_gives_breaking_input_change(old, new):
    is_narrowed = any(jsonschema_rs.is_valid(old, value) and not jsonschema_rs.is_valid(new, value) for value in VALUES)
    effects = {difference.effect for difference in compare_schemas(old, new)}
    assert not is_narrowed or effects & {"narrowed", "retyped", "required", "removed", "added"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"inputSchema": make_object("b", a=STRING, b=STRING)}, [("argument-required", True)]),
        ({"inputSchema": make_object(a=STRING, b=STRING)}, [("argument-added", False)]),
        ({"inputSchema": make_object()}, [("argument-removed", True)]),
        ({"inputSchema": make_object(a=STRING | {"maxLength": 1})}, [("input-narrowed", True)]),
        ({"inputSchema": make_object(a={})}, [("input-widened", False)]),
        ({"inputSchema": make_object(a=STRING | {"description": "A."})}, [("description-changed", False)]),
        ({"outputSchema": make_object("n", n=NUMBER)}, [("output-widened", True)]),
        ({"outputSchema": make_object("n", n=STRING)}, [("output-retyped", True)]),
        ({"outputSchema": make_object(n=INTEGER)}, [("output-optional", True)]),
        ({"outputSchema": make_object("n", n=INTEGER | {"minimum": 0})}, [("output-narrowed", False)]),
        ({"outputSchema": make_object("n", n=INTEGER, m=STRING)}, [("output-added", False)]),
        ({"description": "Works better."}, [("description-changed", False)]),
        ({"annotations": {"readOnlyHint": True}}, [("annotation-changed", False)]),
        ({"name": "other"}, [("tool-removed", True), ("tool-added", False)]),
    ],
)
def test_tool_change_is_classified_by_direction(list_changes, fields, expected):
    tool = make_tool(outputSchema=make_object("n", n=INTEGER))
    assert list_changes(make_capture([tool]), make_capture([tool | fields])) == expected


def test_capability_prompt_and_resource_changes_are_found(list_changes):
    def add_listings(is_required, uri):
        def add_traffic(conversation):
            prompt = {"name": "p", "arguments": [{"name": "a", "required": is_required}]}
            conversation.post(request(2, "prompts/list")).json(result(2, {"prompts": [prompt]}))
            conversation.post(request(3, "resources/list")).json(result(3, {"resources": [{"name": "r", "uri": uri}]}))

        return add_traffic

    capabilities = {"tools": {}, "prompts": {}, "resources": {"subscribe": True}}
    old = make_capture(capabilities=capabilities, add_traffic=add_listings(False, "a://1"))
    new = make_capture(capabilities=capabilities | {"resources": {}}, add_traffic=add_listings(True, "a://2"))
    assert list_changes(old, new) == [
        *(("capability-removed", True), ("argument-required", True), ("resource-removed", True)),
        ("resource-added", False),
    ]


def test_tool_on_unread_page_is_not_removed(list_changes):
    assert list_changes(make_capture([make_tool(), make_tool("b")]), make_capture(nextCursor="2")) == []


def test_captures_with_nothing_in_common_are_inconclusive(run_diff):
    completed = run_diff(make_capture(), make_capture(None), "text")
    assert completed.exit_code == 2 and "only one capture lists them" in completed.stdout


def add_calls(call_count, error_count=0, seconds=0):
    def add_traffic(conversation):
        for index in range(call_count):
            response = conversation.post(call(10 + index))
            conversation.wait(seconds)
            response.json(error(10 + index, -32603) if index < error_count else result(10 + index, {"content": []}))

    return add_traffic


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ((30,), (30, 15), [("error-rate-rose", True)]),
        ((30, 15), (30,), [("error-rate-fell", False)]),
        ((3,), (3, 1), []),
        ((30,), (30, 0, 0.5), [("slower", False)]),
        ((5,), (5, 0, 0.5), []),
        ((0,), (30, 30), []),
    ],
)
def test_error_rate_and_latency_count_only_with_enough_samples(list_changes, old, new, expected):
    assert (
        list_changes(make_capture(add_traffic=add_calls(*old)), make_capture(add_traffic=add_calls(*new))) == expected
    )


def test_violation_of_rule_that_passed_before_is_breaking(list_changes):
    def add_invalid_result(conversation):
        conversation.post(call(10)).json(result(10, {"content": []}) | {"jsonrpc": "1.0"})

    old, new = make_capture(add_traffic=add_calls(1)), make_capture(add_traffic=add_invalid_result)
    assert list_changes(old, new) == [("finding-added", True)]


def test_secret_with_two_pseudonyms_is_no_change(list_changes):
    assert list_changes(*(make_capture([make_tool(description=f"Uses {TOKEN}.")]) for _ in range(2))) == []


@pytest.mark.parametrize("format", FORMATS)
def test_breaking_change_fails_and_appears_in_each_format(run_diff, format):
    completed = run_diff(make_capture([make_tool(), make_tool("<legacy>")]), make_capture(), format)
    assert completed.exit_code == 1 and "legacy" in completed.stdout
    assert format != "html" or "<legacy>" not in completed.stdout
    assert format != "junit" or ElementTree.fromstring(completed.stdout).get("failures") == "1"
