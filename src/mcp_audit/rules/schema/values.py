"""Strings whose format the schema declares but does not enforce: Base64 and URIs."""

import re
from collections.abc import Iterator
from typing import Any

from mcp_audit.privacy.pseudonyms import is_masked
from mcp_audit.privacy.schema_failures import has_failure_tag, record_failure
from mcp_audit.protocol.revisions import V2025_06, get_revisions_between
from mcp_audit.rules import ADVICE, CLIENT, MUST, OK, SERVER, Message, Verdict, Violation, on, rule, show
from mcp_audit.rules.combinators import add_hook, get_worst_verdict
from mcp_audit.rules.features.inputs import (
    ELICITATION,
    SAMPLING,
    also_in_retries,
    filter_objects,
    find_input_requests,
    find_input_responses,
    get_content_blocks,
    has_only_text,
)
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, RESULT, JsonObject, get_object_at

_BASE64_ALPHABET = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_SCHEME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")
_INVALID_URI_PATTERN = re.compile(r"""[\x00-\x20\x7f"<>\\^`{|}]|%(?![0-9A-Fa-f]{2})""")
_CONTENT_METHODS = ("tools/call", "tasks/result", "prompts/get", "resources/read")
_URI_METHODS = ("resources/read", "resources/subscribe", "notifications/resources/updated", ELICITATION)


def _collect_blocks(message: Message) -> list[JsonObject]:
    """Return the content blocks and resource contents of a result or a sampling request."""
    result, method = message.result, message.method
    if message.sender == CLIENT:
        return [
            block
            for response in find_input_responses(message)
            if "model" in response
            for block in get_content_blocks(response)
        ]
    if method == "resources/read":
        blocks = filter_objects(result.get("contents"))
    elif method == "prompts/get":
        blocks = [get_object_at(turn, "content") for turn in filter_objects(result.get("messages"))]
    else:
        blocks = get_content_blocks(result)
    if message.kind == REQUEST or "inputRequests" in result:
        for params in find_input_requests(message, SAMPLING):
            blocks += [block for turn in filter_objects(params.get("messages")) for block in get_content_blocks(turn)]
    return blocks


def _iter_binary_fields(blocks: list[JsonObject], is_resource_contents: bool = False) -> Iterator[tuple[str, Any]]:
    for block in blocks:
        kind = block.get("type")
        if kind == "image" or kind == "audio":
            yield f"{kind} data", block.get("data")
        elif kind == "resource":
            yield "blob", get_object_at(block, "resource").get("blob")
        elif kind == "tool_result":
            yield from _iter_binary_fields(filter_objects(block.get("content")))
        elif is_resource_contents:
            yield "blob", block.get("blob")


def _check_base64(field_name: str, text: Any, message: Message) -> Verdict:
    if type(text) is not str:
        return None
    data = text.encode(errors="replace")
    non_alphabet_bytes = data.translate(None, _BASE64_ALPHABET)
    if len(data) % 4 == 0 and non_alphabet_bytes in (b"", b"=", b"==") and data.endswith(non_alphabet_bytes):
        return OK
    if is_masked(text):
        return _read_failure_tag(text, "base64", f"The {field_name} in {message.method} was not standard Base64")
    return _record_violation(text, "base64", _describe_base64_error(field_name, text, message))


def _read_failure_tag(text: str, check: str, description: str) -> Verdict:
    """Return the verdict of `check` on `text` before it was masked."""
    for severity in (None, ADVICE):
        if has_failure_tag(text, f"{check} {severity}"):
            return Violation(f"{description} before masking.", severity=severity)
    return None


def _record_violation(text: str, check: str, violation: Violation) -> Violation:
    record_failure(text, f"{check} {violation.severity}")
    return violation


def _describe_base64_error(field_name: str, text: str, message: Message) -> Violation:
    data = text.encode(errors="replace")
    non_alphabet_bytes = data.translate(None, _BASE64_ALPHABET)
    padding = non_alphabet_bytes.translate(None, b"\r\n")
    digit_count = len(data) - len(non_alphabet_bytes)
    if padding in (b"", b"=" * (-digit_count % 4)) and digit_count % 4 != 1 and data.rstrip(b"\r\n").endswith(padding):
        description = "is broken into lines" if padding != non_alphabet_bytes else "lacks its padding"
        return Violation(
            f"The Base64 of the {field_name} {description}, which strict decoders reject.", severity=ADVICE
        )
    if text.startswith("data:"):
        return Violation(
            f"The {field_name} is a data: URL, where only the Base64 after its comma belongs.",
            fix="Remove everything up to the comma, and put the media type in `mimeType`.",
        )
    return Violation(f"The {field_name} in {message.method} is not Base64.")


@also_in_retries
@add_hook(on.message(sender=SERVER, kind=REQUEST, method=SAMPLING))
@rule(
    "binary-not-base64",
    MUST,
    None,
    on.message(kind=RESULT, method=(*_CONTENT_METHODS, SAMPLING)),
    spec="2025-11-25/server/resources#security-considerations",
)
@applies_only_if(MessageTrait.NOT_PLAIN_TEXT)
def check_binary_not_base64(message: Message) -> Verdict:
    """Images, audio and resource blobs are encoded as Base64.

    Why: The receiver cannot decode the data, and the TypeScript SDK rejects the whole message.

    Fix: Send standard Base64 with padding, on one line, without a `data:` prefix.

    Legal: Empty data. Base64 that is wrapped or unpadded is only advice.
    """
    if has_only_text(message):
        return None
    media = _iter_binary_fields(
        _collect_blocks(message), message.sender == SERVER and message.method == "resources/read"
    )
    return get_worst_verdict(_check_base64(field_name, text, message) for field_name, text in media)


def _check_uri(uri: Any, message: Message) -> Verdict:
    if type(uri) is not str:
        return None
    scheme, invalid_character = _SCHEME_PATTERN.match(uri), _INVALID_URI_PATTERN.search(uri)
    if scheme and not invalid_character and uri.isascii() and not _read_failure_tag(uri, "uri", ""):
        return OK
    # A party that echoes the peer's URI is not at fault.
    key = "bad URI", message.exchange.server.id, hash(uri)
    cache = message.exchange.context.rule_cache
    if (cache.get(key) or message.sender) != message.sender:
        return None
    cache.put(key, message.sender)
    if message.sender == CLIENT and cache.has_evicted:
        return None
    if is_masked(uri):  # a recording of an earlier version has no tags, and gets no finding
        return _read_failure_tag(uri, "uri", f"The URI {show(uri)} was invalid")
    return _record_violation(uri, "uri", _describe_uri_error(uri))


def _describe_uri_error(uri: str) -> Violation:
    if not _SCHEME_PATTERN.match(uri):
        return Violation(f"The URI {show(uri)} has no scheme.", fix="Begin the URI with a scheme, such as `file://`.")
    if invalid_character := _INVALID_URI_PATTERN.search(uri):
        return Violation(f"The URI {show(uri)} contains {show(invalid_character[0])}, which must be percent-encoded.")
    return Violation(
        f"The URI {show(uri)} contains non-ASCII characters, which should be percent-encoded.", severity=ADVICE
    )


def _iter_uris(message: Message) -> Iterator[Any]:
    for params in find_input_requests(message, ELICITATION):
        if params.get("mode") == "url":
            yield params.get("url")
    if message.method == "resources/list":
        yield from (resource.get("uri") for resource in filter_objects(message.result.get("resources")))
    elif message.kind == RESULT:
        for block in _collect_blocks(message):
            if block.get("type") == "resource":
                yield get_object_at(block, "resource").get("uri")
            elif block.get("type") == "resource_link" or message.method == "resources/read":
                yield block.get("uri")
    elif message.method != ELICITATION:
        yield message.params.get("uri")


@add_hook(on.message(kind=(REQUEST, NOTIFICATION), method=_URI_METHODS))
@rule(
    "uri-invalid",
    MUST,
    None,
    on.message(sender=SERVER, kind=RESULT, method=(*_CONTENT_METHODS, "resources/list")),
    revisions=get_revisions_between(V2025_06),
    spec="2025-11-25/server/resources#custom-uri-schemes",
)
@applies_only_if(MessageTrait.NOT_PLAIN_TEXT)
def check_uri_invalid(message: Message) -> Verdict:
    """A resource's URI, and the URL of an elicitation, follow RFC 3986.

    Why: A peer that parses URIs rejects the message, or rewrites the URI so that it no longer names the resource.

    Fix: Begin with a scheme, and percent-encode spaces and other characters that a URI cannot contain.

    Legal: Schemes of your own, templates, and repeating the peer's URI. Non-ASCII characters are only advice.
    """
    if has_only_text(message):
        return None
    verdicts = [
        _check_uri(uri, message) for uri in _iter_uris(message)
    ]  # a list, so that every URI's sender is recorded
    return get_worst_verdict(sorted(verdicts, key=lambda verdict: getattr(verdict, "severity", None) == ADVICE))
