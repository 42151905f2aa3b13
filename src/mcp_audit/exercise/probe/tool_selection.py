"""Checks the tool of `--call` against the server's list, or suggests tools for it."""

import json
from dataclasses import replace

from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.scenario import NAME_PREFIX, NamedCall, ProbeState
from mcp_audit.exercise.probe.tool_arguments import UnsupportedSchemaError, build_arguments
from mcp_audit.rules.probing.tools import get_required_arguments
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at


def select_tool(probe: ProbeState, tools: list[JsonObject]) -> None:
    """Complete `probe.call` from `tools`, or add a note with candidates. Raise UserError if the call is invalid."""
    tools = [tool for tool in tools if type(tool.get("name")) is str]
    probe.tool_names = [tool["name"] for tool in tools]
    if (call := probe.call) is None:
        if names := [tool["name"] for tool in tools if get_object_at(tool, "annotations").get("readOnlyHint") is True]:
            probe.context.add_masked_note(
                f"Candidates for --call, which the server marks read-only: {_join_names(names)}."
            )
        return
    if call.name not in probe.tool_names:
        available_tools = f"it has {_join_names(probe.tool_names)}" if tools else "it lists none"
        raise UserError(f"the server has no tool called {call.name!r}: {available_tools}")
    tool = tools[probe.tool_names.index(call.name)]
    missing = [name for name in get_required_arguments(tool) if name not in call.arguments]
    if not missing and (call.has_explicit_arguments or not _has_indirect_requirements(tool)):
        return
    requirement = f"{call.name} requires {truncate_text(', '.join(map(ascii, missing)), 200) or 'arguments'}"
    if call.has_explicit_arguments:
        raise UserError(f"{requirement}: pass --args '{{…}}'")
    if get_object_at(tool, "annotations").get("destructiveHint") is True:
        raise UserError(f"{requirement}, and is marked destructive: pass --args '{{…}}'")
    try:
        probe.call = _generate_call(call, get_object_at(tool, "inputSchema"))
    except UnsupportedSchemaError as error:
        raise UserError(f"{requirement}, and {error}: pass --args '{{…}}'") from error
    arguments = truncate_text(probe.context.mask_text(json.dumps(probe.call.arguments)), 400)
    probe.context.add_masked_note(f"The arguments of the call were built from its schema: {arguments}.")


def _has_indirect_requirements(tool: JsonObject) -> bool:
    return not get_object_at(tool, "inputSchema").keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf"))


def _generate_call(call: NamedCall, schema: JsonObject) -> NamedCall:
    arguments, other_arguments = (build_arguments(schema, f"{NAME_PREFIX}-{suffix}") for suffix in "ab")
    return replace(call, arguments=arguments, other_arguments=other_arguments)


def _join_names(names: list[str]) -> str:
    return truncate_text(", ".join(ascii(name)[1:-1] for name in names), 400)
