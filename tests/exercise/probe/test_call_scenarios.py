import asyncio
import json

import pytest
from jsonschema import Draft202012Validator

from mcp_audit.exercise.probe.tool_arguments import UnsupportedSchemaError, build_arguments
from support.bugs.server import Server, override_requests
from support.bugs.web import Response

REVISIONS = ("2025-11-25",)
ECHO_TOOL = {
    "name": "echo",
    "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    "annotations": {"readOnlyHint": True},
}


def get_results(outcome):
    return {entry["scenario"]: entry["result"] for entry in outcome.report["scenarios"]}


def serve_tools(server, *tools):
    def list_tools(request):
        return Response(200, {"jsonrpc": "2.0", "id": request.json["id"], "result": {"tools": tools}})

    return override_requests(server, lambda request: request.method == "tools/list", list_tools)


def serve_echo(server, is_routed_by_id):
    """With `is_routed_by_id`, a result goes to the latest request with its ID, whichever client sent it."""
    list_tools, futures = serve_tools(server, ECHO_TOOL), {}

    async def handle_request(request):
        if request.method != "tools/call":
            return await list_tools(request)
        key = request.json["id"] if is_routed_by_id else object()
        futures.setdefault(key, []).append(future := asyncio.Future())
        await asyncio.sleep(0.2)
        futures[key].pop().set_result(request.json["params"]["arguments"]["text"])
        result = {"content": [{"type": "text", "text": await future}]}
        return Response(200, {"jsonrpc": "2.0", "id": request.json["id"], "result": result})

    return handle_request


@pytest.mark.parametrize("is_stateless", [False, True])
@pytest.mark.parametrize(("is_routed_by_id", "expected"), [(False, set()), (True, {"response-for-other-client"})])
def test_same_request_id_fails_only_if_results_are_swapped(run_probe, is_stateless, is_routed_by_id, expected):
    handler = serve_echo(Server(revisions=REVISIONS, is_stateless=is_stateless), is_routed_by_id)
    outcome = run_probe(handler, "--call", "echo", "--scenario", "same-request-id")
    assert outcome.rules == expected
    assert get_results(outcome) == {"same-request-id": "failed" if expected else "passed"}


@pytest.mark.parametrize(("is_buffered", "expected"), [(False, "passed"), (True, "findings")])
def test_buffering_is_detected_in_a_call_shorter_than_a_second(run_probe, is_buffered, expected):
    server = Server(revisions=REVISIONS)

    async def handle_request(request):
        response = await server(request)
        if is_buffered and request.method == "tools/call":
            response.body = "".join([event async for event in response.body]).encode()
            response.headers = {"content-type": "text/event-stream"}
        return response

    outcome = run_probe(handle_request, "--call", "work", "--args", '{"steps": 14}', "--scenario", "buffering")
    assert get_results(outcome) == {"buffering": expected}
    assert outcome.rules == ({"stream-buffered"} if is_buffered else set())


def test_unportable_definition_is_tied_to_lint_and_read_only_tool_is_suggested(run_probe):
    schema = {"type": "object", "properties": {"rows": {"type": "array"}}}
    handler = serve_tools(Server(revisions=REVISIONS), ECHO_TOOL, {"name": "insert", "inputSchema": schema})
    outcome = run_probe(handler, "--scenario", "lists,tool-definitions,call")
    (finding,) = outcome.report["findings"]
    assert (finding["rule"], finding["scenarios"]) == ("tool-schema-unportable", ["tool-definitions"])
    assert get_results(outcome) == {"lists": "passed", "tool-definitions": "findings", "call": "skipped"}
    assert "Candidates for --call, which the server marks read-only: echo." in outcome.report["notes"]


@pytest.mark.parametrize(
    ("bug", "scenario", "is_older"),
    [("batch-rejected:refused", "batch", True), ("terminated-session-served", "session-end", False)],
)
def test_finding_names_its_scenario_and_older_revision_is_listed_apart(run_probe, tmp_path, bug, scenario, is_older):
    reports = ["--report", "a.txt", "--report", "a.md", "--report", "a.html"]
    outcome = run_probe(Server(bug), "--scenario", "lists,batch,session-end", *reports)
    (finding,) = outcome.report["findings"]
    assert (finding["scenarios"], finding["older_revision_only"]) == ([scenario], is_older)
    assert [name for name, result in get_results(outcome).items() if result != "passed"] == [scenario]
    for name in reports[1::2]:
        text = (tmp_path / name).read_text()
        assert ("Findings only in older revisions" in text) == is_older
        assert f"failed: {scenario} ({finding['rule']})" in text


def test_call_without_args_uses_the_schema_unless_the_tool_is_destructive(run_probe):
    server = Server(revisions=REVISIONS)
    assert "marked destructive" in run_probe(server, "--call", "wipe").error_line
    assert run_probe(server, "--call", "work", "--scenario", "call").status == 0
    assert [(call["name"], call["arguments"]) for call in server.features.calls] == [("work", {"steps": 1})]


def require_property(schema):
    definitions = {"Point": {"properties": {"x": {"type": "number"}}, "required": ["x"]}}
    return {"type": "object", "properties": {"value": schema, "other": {}}, "required": ["value"], "$defs": definitions}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (True, "text"),
        ({"const": None}, None),
        ({"type": "string", "pattern": "^U", "default": "UTC"}, "UTC"),
        ({"enum": ["b", "c"]}, "b"),
        ({"type": "string", "minLength": 6}, "xxtext"),
        ({"type": "string", "maxLength": 2}, "xt"),
        ({"type": "string", "format": "date"}, "2025-01-01"),
        ({"type": ["null", "boolean"]}, False),
        ({"type": "integer", "exclusiveMinimum": 5}, 6),
        ({"type": "integer", "minimum": 7, "multipleOf": 5}, 10),
        ({"type": "integer", "multipleOf": 5}, 5),
        ({"type": "integer", "exclusiveMaximum": 0}, -1),
        ({"type": "integer", "maximum": 0}, 0),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.5),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 1}, [1]),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Point"}]}, {"x": 1}),
        ({"allOf": [{"$ref": "#/$defs/Point"}, {"required": ["y"]}]}, {"x": 1, "y": "text"}),
    ],
)
def test_built_arguments_are_minimal_and_valid(schema, expected):
    arguments = build_arguments(require_property(schema), "text")
    assert json.dumps(arguments) == json.dumps({"value": expected})
    Draft202012Validator(require_property(schema)).validate(arguments)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "^a+$"}, "has a pattern"),
        ({"$ref": "#"}, "recursive or too large"),
        ({"type": "array", "minItems": 10**9}, "recursive or too large"),
        ({"$ref": "other.json"}, "not a local JSON pointer"),
    ],
)
def test_schema_without_derivable_value_names_the_cause(schema, cause):
    with pytest.raises(UnsupportedSchemaError, match=cause):
        build_arguments(require_property(schema), "text")
