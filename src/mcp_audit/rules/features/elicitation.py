"""Rules for the URLs in elicitations and for completion notifications."""

import ipaddress
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from mcp_audit.protocol.revisions import V2025_11, get_revisions_between
from mcp_audit.rules import (
    CLIENT,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Message,
    Session,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.combinators import add_hook, get_worst_verdict
from mcp_audit.rules.features.inputs import ELICITATION, also_in_results, filter_objects, find_input_requests
from mcp_audit.rules.features.listings import hash_credentials
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, JsonObject, get_object_at, make_id_key

_REQUEST_HOOK = on.message(sender=SERVER, kind=REQUEST, method=ELICITATION)
_URL_REQUIRED = -32042
_DEVELOPMENT_SUFFIXES = (".localhost", ".local", ".test", ".internal", ".lan", ".home.arpa")
# A URL in a form may be an example, or the subject of the question. These words present it as a link.
_LINK_PATTERN = re.compile(
    r"(?:\]\(|href=.?|\b(?:click|visit|open|go to|follow|sign in|log ?in)\b[^.?!\n]{0,30}?)https?://[^\s?]++(?!\?(?:\s|$))",
    re.IGNORECASE,
)


def iter_elicitations(message: Message) -> Iterator[JsonObject]:
    if message.kind != ERROR:
        yield from find_input_requests(message, ELICITATION)
    elif message.error.get("code") == _URL_REQUIRED:
        yield from filter_objects(get_object_at(message.error, "data").get("elicitations"))


def _is_public_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return "." in host and not host.endswith(_DEVELOPMENT_SUFFIXES)


def _check_elicitation_urls(params: JsonObject) -> Verdict:
    if params.get("mode") == "url":
        try:
            url = urlsplit(str(params.get("url")))
        except ValueError:
            return None
        if url.scheme == "http" and _is_public_host(url.hostname or ""):
            return Violation(
                f"An elicitation sends the user to {show(url.hostname)} over plain HTTP.",
                group="url",
                fix="Serve the page over HTTPS.",
            )
        return OK
    fields = [get_object_at(field) for field in get_object_at(params, "requestedSchema", "properties").values()]
    texts = [field.get(key) for field in fields if field.get("format") != "uri" for key in ("title", "description")]
    if any(type(text) is str and _LINK_PATTERN.search(text[:4000]) for text in (params.get("message"), *texts)):
        return Violation(
            "A form asks the user to follow a link in its text.",
            group="form",
            fix="Send the link in a URL mode elicitation, not in the text of a form.",
        )
    return OK


@add_hook(on.message(sender=SERVER, kind=ERROR))
@also_in_results
@rule(
    "elicitation-url-unsafe",
    SHOULD,
    SERVER,
    _REQUEST_HOOK,
    revisions=get_revisions_between(V2025_11),
    spec="2026-07-28/client/elicitation#safe-url-handling",
)
def check_elicitation_url_unsafe(message: Message) -> Verdict:
    """A URL elicitation uses HTTPS, and a form contains no link for the user to follow.

    Why: The user enters secrets on that page. A link in a form bypasses the checks that clients make in URL mode.

    Fix: Use URL mode, with an https URL, for every page that the user has to open.

    Legal: Loopback, private and development hosts, and a URL that is an example or the subject of the question.
    """
    return get_worst_verdict(map(_check_elicitation_urls, iter_elicitations(message)))


@dataclass(frozen=True, slots=True)
class _Recipient:
    """The client that was sent an elicitation."""

    session: Session
    credentials_hash: int


def _make_cache_key(message: Message, params: JsonObject) -> Hashable:
    return "elicitation", message.exchange.server.id, make_id_key(params.get("elicitationId"))


def _record_elicitations(message: Message) -> None:
    cache = message.exchange.context.rule_cache
    for params in iter_elicitations(message):
        if "elicitationId" in params:
            key = _make_cache_key(message, params)
            cache.put(key, _Recipient(message.session, hash_credentials(message.exchange)))
            cache.put((key, message.session.serial_number), True)  # several sessions may be sent the same ID


def _is_other_client(recipient: _Recipient, message: Message) -> bool:
    """Return whether `message` is in the session of a client other than `recipient`, not a replacement session."""
    original, current = recipient.session, message.session
    if original is current or not original.has_single_client:
        return False
    if original.peer_names.get(CLIENT) != current.peer_names.get(CLIENT):
        return True
    if original.is_ended:
        return False
    return original.active_at > current.started_at or recipient.credentials_hash != hash_credentials(message.exchange)


_track_elicitation_request = track(_REQUEST_HOOK, revisions=[V2025_11, None])(_record_elicitations)
_track_elicitation_error = track(on.message(sender=SERVER, kind=ERROR), revisions=[V2025_11, None])(
    _record_elicitations
)


@rule(
    "elicitation-complete-unknown-id",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=NOTIFICATION, method="notifications/elicitation/complete"),
    revisions=[V2025_11],
    spec="2025-11-25/client/elicitation#completion-notifications-for-url-mode-elicitation",
    unless=["params-schema-invalid"],
)
def check_elicitation_complete_unknown_id(message: Message) -> Verdict:
    """The notification that an elicitation is complete goes to the client that was sent it, and names its ID.

    Why: The client ignores an ID that it does not know, and keeps waiting.

    Fix: Keep each elicitationId with the client that it was sent to.

    Legal: An ID from error -32042, and one that was issued in an earlier session of the same client.
    """
    cache, session = message.exchange.context.rule_cache, message.session
    key, elicitation_id = _make_cache_key(message, message.params), show(message.params.get("elicitationId"))
    if cache.get((key, session.serial_number)) is not None:
        return OK
    if not session.whole or cache.has_evicted:
        return None
    if (recipient := cache.get(key)) is None:
        return Violation(f"The elicitation {elicitation_id} was never given to this client.")
    if _is_other_client(recipient, message):
        return Violation(f"The completion of the elicitation {elicitation_id} was sent to another client than its own.")
    return None
