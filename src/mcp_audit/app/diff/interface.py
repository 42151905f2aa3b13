"""Compares what two builds of a server declare: revisions, capabilities, tools, prompts and resources."""

from collections.abc import Iterator
from typing import Any

from mcp_audit.app.diff.schemas import Difference, Effect, compare_schemas, describe_change
from mcp_audit.app.diff.summary import LISTINGS, Catalog, ServerSummary, remove_pseudonyms
from mcp_audit.reports.model import Change, Skipped
from mcp_audit.rules.quoting import show
from mcp_audit.wire.jsonrpc import JsonObject, get_object_at

_BREAKING_EFFECTS: dict[str, tuple[Effect, ...]] = {
    "input": ("narrowed", "retyped", "required", "removed"),
    "output": ("widened", "retyped", "optional", "removed"),
}
_INPUT_KINDS = {"added": "argument-added", "removed": "argument-removed", "required": "argument-required"}
_DESCRIPTIVE_KEYS = ("title", "description")


def compare_interfaces(old: ServerSummary, new: ServerSummary) -> Iterator[Change | Skipped]:
    """Yield each change, with unmasked text, and each part that only one capture shows."""
    common_keys = [key for key in old.handshakes if key in new.handshakes]
    for key in common_keys:
        yield from _compare_handshakes(key[1], *map(remove_pseudonyms, (old.handshakes[key], new.handshakes[key])))
    if not common_keys:
        yield Skipped(check="capabilities and revisions", reason="the captures have no handshake in common")
    for method, (noun, _, _) in LISTINGS.items():
        old_catalog, new_catalog = old.catalogs.get(method), new.catalogs.get(method)
        if old_catalog and new_catalog:
            yield from _compare_catalogs(noun, old_catalog, new_catalog)
            if not (old_catalog.is_complete and new_catalog.is_complete):
                yield Skipped(check=f"added or removed {noun}s", reason="a listing was not read to its last page")
        elif old_catalog or new_catalog:
            yield Skipped(check=f"{noun}s", reason="only one capture lists them")


def _compare_handshakes(requested_version: str, old: JsonObject, new: JsonObject) -> Iterator[Change]:
    before, after = str(old.get("protocolVersion")), str(new.get("protocolVersion"))
    if before != after:
        message = f"a client that asks for {show(requested_version)} gets {show(after)}, and got {show(before)}"
        yield Change(name=before, kind="revision-changed", breaking=after != requested_version, message=message)
    yield from _compare_names("revision", *(_get_strings(result.get("supportedVersions")) for result in (old, new)))
    yield from _compare_names("capability", *(_list_capabilities(get_object_at(r, "capabilities")) for r in (old, new)))
    if old.get("instructions") != new.get("instructions"):
        message = f"the server {describe_change('instructions', old.get('instructions'), new.get('instructions'))}"
        yield Change(name="instructions", kind="description-changed", breaking=False, message=message)


def _get_strings(value: Any) -> list[str]:
    return [item for item in value if type(item) is str] if type(value) is list else []


def _list_capabilities(capabilities: JsonObject, prefix: str = "") -> list[str]:
    names = []
    for name, value in capabilities.items():
        if value is True or (type(value) is dict and (value or name not in ("experimental", "extensions"))):
            names.append(prefix + name)
            names += (
                _list_capabilities(value, f"{prefix}{name}.") if type(value) is dict and prefix.count(".") < 3 else []
            )
    return names


def _compare_names(noun: str, old_names: list[str], new_names: list[str]) -> Iterator[Change]:
    for verb, names, others in (("removed", old_names, set(new_names)), ("added", new_names, set(old_names))):
        for name in names:
            parent = name.rpartition(".")[0] if noun == "capability" else ""
            if name not in others and (not parent or parent in others):
                message = f"the {noun} {show(name)} was {verb}"
                yield Change(name=name, kind=f"{noun}-{verb}", breaking=verb == "removed", message=message)


def _compare_catalogs(noun: str, old: Catalog, new: Catalog) -> Iterator[Change]:
    for change in _compare_names(noun, list(old.items), list(new.items)):
        if new.is_complete if change.breaking else old.is_complete:
            yield change
    for name, old_item in old.items.items():
        if (new_item := new.items.get(name, old_item)) != old_item:
            for kind, is_breaking, text in _compare_items(noun, *map(remove_pseudonyms, (old_item, new_item))):
                yield Change(name=name, kind=kind, breaking=is_breaking, message=f"the {noun} {show(name)}{text}")


def _compare_items(noun: str, old: JsonObject, new: JsonObject) -> Iterator[tuple[str, bool, str]]:
    for key in _DESCRIPTIVE_KEYS:
        if old.get(key) != new.get(key):
            yield "description-changed", False, f" {describe_change(key, old.get(key), new.get(key))}"
    old_annotations, new_annotations = get_object_at(old, "annotations"), get_object_at(new, "annotations")
    for key in old_annotations | new_annotations:
        if key != "lastModified" and (before := old_annotations.get(key)) != (after := new_annotations.get(key)):
            yield "annotation-changed", False, f" {describe_change(key, before, after)}"
    if old.get("mimeType") != new.get("mimeType"):
        is_breaking = "mimeType" in old and "mimeType" in new
        yield "type-changed", is_breaking, f" {describe_change('mimeType', old.get('mimeType'), new.get('mimeType'))}"
    before, after = (get_object_at(item, "execution").get("taskSupport", "forbidden") for item in (old, new))
    if before != after:
        yield "execution-changed", after != "optional", f" {describe_change('taskSupport', before, after)}"
    for difference in compare_schemas(*(_get_input_schema(noun, item) for item in (old, new))):
        yield _classify_difference("input", difference)
    if "outputSchema" in old and "outputSchema" in new:
        for difference in compare_schemas(old["outputSchema"], new["outputSchema"]):
            yield _classify_difference("output", difference)
    elif "outputSchema" in old:
        yield "output-removed", True, " no longer has an outputSchema"
    elif "outputSchema" in new:
        yield "output-added", False, " now has an outputSchema"


def _get_input_schema(noun: str, item: JsonObject) -> Any:
    """The arguments of a prompt become a schema, so that they are compared like those of a tool."""
    if noun != "prompt":
        return item.get("inputSchema")
    listed = map(get_object_at, item["arguments"]) if type(item.get("arguments")) is list else ()
    arguments = {str(argument.get("name")): argument for argument in listed}
    properties = {name: {key: argument.get(key) for key in _DESCRIPTIVE_KEYS} for name, argument in arguments.items()}
    return {"properties": properties, "required": [name for name in arguments if arguments[name].get("required")]}


def _classify_difference(side: str, difference: Difference) -> tuple[str, bool, str]:
    path, effect, text = difference
    kind = "description-changed" if effect == "described" else f"{side}-{effect}"
    subject = (
        f"its {side}" if not path else f"{'the argument' if side == 'input' else 'the output'} {show('.'.join(path))}"
    )
    if side == "input":
        kind = _INPUT_KINDS.get(effect, kind)
    return kind, effect in _BREAKING_EFFECTS[side], f": {subject} {text}"
