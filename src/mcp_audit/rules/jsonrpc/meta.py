"""The keys of `_meta`, and the trace context in `_meta`."""

import re
from collections.abc import Callable, Iterable

from mcp_audit.protocol.revisions import V2025_06, V2026_07, get_revisions_between
from mcp_audit.rules import MUST, OK, SERVER, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.traits import CAPABILITIES_KEY, STANDARD_META_KEYS, MessageTrait
from mcp_audit.wire.jsonrpc import get_object_at

_LABEL = r"[A-Za-z][A-Za-z0-9-]*+(?<!-)"
_KEY_PATTERN = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*+/)?(?:[A-Za-z0-9][A-Za-z0-9._-]*+(?<![._-]))?")
_ITEM_MEMBERS = {
    "tools/call": "content",
    "tasks/result": "content",
    "tools/list": "tools",
    "prompts/get": "messages",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/read": "contents",
    "resources/templates/list": "resourceTemplates",
}

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")
_TRACESTATE_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[\x20-\x2b\x2d-\x3c\x3e-\x7e]{1,256}")
_TOKEN, _OCTETS = r"[!#$%&'*+.^_`|~0-9A-Za-z-]++", r"[\x21\x23-\x2b\x2d-\x3a\x3c-\x5b\x5d-\x7e]*+"
_VALUE = rf"[ \t]*+=[ \t]*+{_OCTETS}"
_BAGGAGE_MEMBER = re.compile(rf"{_TOKEN}{_VALUE}(?:[ \t]*+;[ \t]*+{_TOKEN}(?:{_VALUE})?)*+")


def _check_keys(keys: Iterable[str]) -> Verdict:
    for key in keys:
        if not _KEY_PATTERN.fullmatch(key):
            return Violation(f"The _meta key {show(key)} is not a valid name with an optional prefix.")
    return OK


def _check_extensions(capabilities: object) -> Verdict:
    for name in get_object_at(capabilities, "extensions"):
        if "/" not in name or not _KEY_PATTERN.fullmatch(name):
            return Violation(
                f"The extension identifier {show(name)} is not a valid name with a prefix.",
                fix="Give the identifier a prefix, such as `com.example/name`.",
            )
    return OK


@rule(
    "meta-key-invalid",
    MUST,
    None,
    on.message(),
    revisions=get_revisions_between(V2025_06),
    spec="2026-07-28/basic/index#_meta",
)
@applies_only_if(MessageTrait.META)
@fails_only_if(MessageTrait.CUSTOM_META)
def check_meta_key_invalid(message: Message) -> Verdict:
    """A `_meta` key is a name with an optional prefix such as `com.example/`. An extension's ID needs the prefix.

    Why: A peer that validates keys rejects the whole message.

    Fix: Make the name of letters and digits, with `-`, `_` and `.` only inside it, and use one `/` at most.

    Legal: Keys without a prefix, an empty name, and anything inside a tool's arguments or structured content.
    """
    meta = message.meta
    if not meta:
        return None
    if not STANDARD_META_KEYS.issuperset(meta) and (verdict := _check_keys(meta)) is not OK:
        return verdict
    return _check_extensions(meta[CAPABILITIES_KEY]) if CAPABILITIES_KEY in meta else OK


@check_meta_key_invalid.register_check(on.message(sender=SERVER, kind="result", method=_ITEM_MEMBERS.keys()))
@applies_only_if(MessageTrait.NOT_PLAIN_TEXT)
def _check_item_keys(message: Message) -> Verdict:
    items = message.result.get(_ITEM_MEMBERS[message.method])
    for item in items if type(items) is list else ():
        block = get_object_at(item, "content") if message.method == "prompts/get" else item
        if type(block) is dict and ("_meta" in block or "resource" in block):
            verdict = _check_keys((*get_object_at(block, "_meta"), *get_object_at(block, "resource", "_meta")))
            if verdict is not OK:
                return verdict
    return None


@check_meta_key_invalid.register_check(on.message(sender=SERVER, kind="result", method="server/discover"))
def _check_server_extensions(message: Message) -> Verdict:
    return _check_extensions(message.result.get("capabilities"))


def _is_traceparent(value: str) -> bool:
    match = _TRACEPARENT.fullmatch(value.strip(" \t"))
    return match is not None and (match[1] != "00" or match[2] is None)  # later versions may add fields


def _make_list_validator(pattern: re.Pattern[str]) -> Callable[[str], bool]:
    return lambda value: all(pattern.fullmatch(item) for part in value.split(",") if (item := part.strip(" \t")))


_TRACE_VALIDATORS = {
    "traceparent": _is_traceparent,
    "tracestate": _make_list_validator(_TRACESTATE_MEMBER),
    "baggage": _make_list_validator(_BAGGAGE_MEMBER),
}


@rule("trace-context-invalid", MUST, None, on.message(), revisions=[V2026_07], spec="2026-07-28/basic/index#_meta")
@applies_only_if(MessageTrait.CUSTOM_META)
def check_trace_context_invalid(message: Message) -> Verdict:
    """`traceparent`, `tracestate` and `baggage` in `_meta` follow their W3C formats.

    Why: Tracing libraries discard a value that they cannot parse, so the trace breaks at this hop.

    Fix: Let an OpenTelemetry propagator write the values.

    Legal: Later versions of `traceparent`, an empty list, and older revisions.
    """
    meta = message.meta
    if _TRACE_VALIDATORS.keys().isdisjoint(meta):
        return None
    for name, is_valid in _TRACE_VALIDATORS.items():
        if name in meta and not (type(meta[name]) is str and is_valid(meta[name])):
            return Violation(f"The {name} in _meta, {show(meta[name])}, is not in its W3C format.", group=name)
    return OK
