"""Which revisions a server supports, and how it handles requests for other versions."""

import re
from dataclasses import dataclass, field

from mcp_audit.protocol.model import Server
from mcp_audit.protocol.revisions import (
    HANDSHAKE_REVISIONS,
    HTTP,
    META_VERSION,
    V2025_03,
    V2025_06,
    V2025_11,
    V2026_07,
)
from mcp_audit.rules import (
    MUST,
    OK,
    SERVER,
    SHOULD,
    Call,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    show,
    track,
)
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.probing.response_checks import (
    EVALUATED_STATUSES,
    apply_to_all_revisions,
    get_error_code,
    include_unknown_revision,
    is_handled_as_stateless,
    make_response_violation,
    response_rule,
)
from mcp_audit.rules.traits import HeadTrait
from mcp_audit.wire.error_codes import UNSUPPORTED_VERSION
from mcp_audit.wire.headers import SESSION_ID_HEADER, VERSION_HEADER
from mcp_audit.wire.jsonrpc import ERROR, RESULT, Envelope, get_object_at

_HEADER_SPEC = "2025-11-25/basic/transports#protocol-version-header"
_COMPATIBILITY_SPEC = "2026-07-28/basic/versioning#backward-compatibility-with-initialization-based-versions"
_PLAUSIBLE_VERSION = re.compile(r"20(2[4-9]|3\d)-[01]\d-[0-3]\d|draft", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def is_invented_version(version: object) -> bool:
    """Return whether `version` cannot be the name of any MCP revision, including a future one."""
    return type(version) is str and _PLAUSIBLE_VERSION.search(version) is None


@dataclass(slots=True)
class _HandshakeState:
    has_accepted: bool = False
    has_rejected: bool = False
    negotiated_revisions: set[str] = field(default_factory=set)


def is_stateless_only(server: Server) -> bool:
    """Return whether `server` supports 2026-07-28 and has rejected every observed `initialize`."""
    handshakes = server.state(_HandshakeState)
    return server.is_stateless and handshakes.has_rejected and not handshakes.has_accepted


@track(on.message(sender=SERVER, kind=RESULT, method="initialize"))
def _track_initialize_result(message: Message) -> None:
    handshakes = message.exchange.server.state(_HandshakeState)
    handshakes.has_accepted = True
    if message.revision is not None:
        handshakes.negotiated_revisions.add(message.revision)


def _record_initialize_rejection(exchange: Exchange, error: Envelope | None) -> None:
    """Record a rejection if the request was valid and `error` lists no revision with a handshake."""
    supported = get_object_at(error.error if error else None, "data").get("supported")
    handshakes = exchange.server.state(_HandshakeState)
    if type(supported) is list and any(version in HANDSHAKE_REVISIONS for version in supported):
        handshakes.has_accepted = True
    elif not exchange.violated_rule_ids - {"initialize-rejected"} and SESSION_ID_HEADER not in exchange.request.headers:
        handshakes.has_rejected = True


@track(on.end(role="initialize", status=(400, 404)))
def _track_initialize_http_error(exchange: Exchange) -> None:
    _record_initialize_rejection(exchange, exchange.response_messages[0] if exchange.response_messages else None)


@track(on.message(sender=SERVER, kind=ERROR, method="initialize"))
def _track_initialize_error(message: Message) -> None:
    if message.exchange.status < 300 and get_error_code(message) != -32603:
        _record_initialize_rejection(message.exchange, message)


@include_unknown_revision
@rule(
    "version-negotiation-wrong",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=RESULT, method="initialize"),
    revisions=HANDSHAKE_REVISIONS,
    spec="2025-11-25/basic/lifecycle#version-negotiation",
)
def check_version_negotiation_wrong(message: Message) -> Verdict:
    """A server agrees to a requested version that it supports, and offers one of its own for any other.

    Why: If the server echoes a version, the client assumes that it is supported. If the server returns another
    version, the client may disconnect needlessly.

    Fix: Echo the requested version if it is supported. Otherwise return the latest supported version.

    Legal: An older or newer offer for a version that the server lacks, an error, and a revision newer than this tool.
    """
    if message.call is None:
        return None
    requested, returned = message.call.request.params.get("protocolVersion"), message.result.get("protocolVersion")
    if is_invented_version(requested) and returned == requested:
        return Violation(f"The server agreed to the nonexistent version {show(requested)}.", message.call)
    if returned == V2026_07:
        return Violation(
            f"The server answered `initialize` with {V2026_07}, which has no handshake. It must offer an earlier "
            "revision or reject the request.",
            message.call,
            spec=_COMPATIBILITY_SPEC,
        )
    if returned not in HANDSHAKE_REVISIONS:
        return None
    # Two builds behind one URL may differ, so the key includes the server's name and version.
    cache, build = (
        message.exchange.context.rule_cache,
        (message.exchange.server.id, message.session.peer_names.get(SERVER)),
    )
    cache.put(("version offered", build, returned), True)
    if requested != returned and requested in HANDSHAKE_REVISIONS:
        cache.put(("version declined", build, requested), True)
    for version in (requested, returned):
        if version in HANDSHAKE_REVISIONS and all(
            cache.get((action, build, version)) for action in ("version offered", "version declined")
        ):
            text = f"The server offered {version} in one handshake, and in another declined a request for it."
            return Violation(text, message.call)
    return OK


@include_unknown_revision
@rule(
    "bad-version-header-accepted",
    MUST,
    SERVER,
    on.head(
        role=("call", "notify", "listen", "resume", "delete"), status=EVALUATED_STATUSES - {404, 405, 406, 409, 415}
    ),
    revisions=[V2025_06, V2025_11],
    transports=[HTTP],
    spec=_HEADER_SPEC,
)
@applies_only_if(HeadTrait.UNUSUAL_VERSION)
def check_bad_version_header_accepted(exchange: Exchange) -> Verdict:
    """A request whose MCP-Protocol-Version header names no supported version gets HTTP 400.

    Why: The client continues as if the server supported its version, and later messages are misinterpreted.

    Fix: Compare the header with the versions that you support before handling the request.

    Legal: A supported version other than the negotiated one, the `initialize` request, a rejection for another
    reason, and sessions of 2025-03-26.
    """
    header_version = exchange.request.headers.get(VERSION_HEADER)
    if (
        header_version is None
        or header_version == exchange.revision
        or exchange.is_stateless
        or not is_invented_version(header_version)
    ):
        return None
    if exchange.revision is None and exchange.server.state(_HandshakeState).negotiated_revisions.isdisjoint(
        (V2025_06, V2025_11)
    ):
        return None
    if header_version == exchange.session.version:
        return None
    if exchange.status == 400:
        return OK
    return Violation(f"A request with MCP-Protocol-Version {show(header_version)} got HTTP {exchange.status}, not 400.")


@rule(
    "absent-version-header-rejected",
    SHOULD,
    SERVER,
    on.head(role=("call", "notify"), status=(*on.SUCCESS_STATUSES, 400)),
    revisions=[V2025_06, V2025_11],
    transports=[HTTP],
    spec=_HEADER_SPEC,
)
@applies_only_if(HeadTrait.UNUSUAL_VERSION)
def check_absent_version_header_rejected(exchange: Exchange) -> Verdict:
    """A server that supports 2025-03-26 serves a request without the MCP-Protocol-Version header.

    Why: Clients of 2025-03-26 do not know the header, and some gateways drop it.

    Fix: Without the header, use the session's negotiated version, or else 2025-03-26.

    Legal: A server that was not observed to support 2025-03-26, and a request that is also invalid otherwise.
    """
    if VERSION_HEADER in exchange.request.headers:
        return None
    if exchange.status != 400:
        return OK
    is_otherwise_valid = exchange.violated_rule_ids <= {"version-header-missing"} and not exchange.session.is_ended
    if not is_otherwise_valid or V2025_03 not in exchange.server.state(_HandshakeState).negotiated_revisions:
        return None
    return Violation("A request got HTTP 400 for lack of MCP-Protocol-Version, though the server supports 2025-03-26.")


@include_unknown_revision
@response_rule(
    "unsupported-version-error-wrong",
    MUST,
    SERVER,
    revisions=[V2026_07],
    spec="2026-07-28/basic/versioning#protocol-version-negotiation",
)
def check_unsupported_version_error_wrong(call: Call, response: Envelope) -> Verdict:
    """A request for a version that the server lacks gets error -32022 with the supported and the requested versions.

    Why: That error is how a client learns which version to try next.

    Fix: Return code -32022, `data.supported` and `data.requested`; over HTTP, with status 400.

    Legal: Servers of earlier revisions, and error -32020 where the header and the body disagree.
    """
    requested, exchange = call.request.meta.get(META_VERSION), call.exchange
    if (
        (requested == V2026_07 and response.kind == RESULT)
        or type(requested) is not str
        or not is_handled_as_stateless(call, response)
    ):
        return None
    if exchange.status and exchange.request.headers.get(VERSION_HEADER) != requested:
        return None
    if get_error_code(response) != UNSUPPORTED_VERSION:
        if is_invented_version(requested) and "routing-header-wrong" not in exchange.violated_rule_ids:
            return make_response_violation(f"A request for version {show(requested)}", call, response, "error -32022")
        return None
    data = get_object_at(response.error, "data")
    if exchange.status not in (0, 400):
        return Violation(f"Error -32022 came with HTTP {exchange.status}, not 400.", exchange)
    if type(data.get("supported")) is not list or not data["supported"]:
        return Violation("Error -32022 lists no versions in data.supported.", exchange)
    if data.get("requested") != requested:
        return Violation(
            f"Error -32022 has data.requested {show(data.get('requested'))}, not {show(requested)}.", exchange
        )
    return OK


def _check_error_lists_versions(exchange: Exchange, error_body: bytes) -> Verdict:
    requested = exchange.messages[0].params.get("protocolVersion") if exchange.messages else None
    has_version = any(date != requested for date in _DATE.findall(error_body[:20_000].decode(errors="replace")))

    def evaluate_violation() -> Verdict:
        if not is_stateless_only(exchange.server):
            return None
        return (
            OK
            if has_version
            else Violation("The server rejected `initialize` without naming a version that it supports.")
        )

    # The client's next request may show that the server accepts an earlier handshake, or that it is stateless.
    return Later(exchange.context.deadlines.reconnect, evaluate_violation, at_stop=True)


@rule(
    "initialize-error-omits-versions",
    SHOULD,
    SERVER,
    on.end(role="initialize", status=(400, 404), by="server"),
    revisions=[V2026_07],
    spec=_COMPATIBILITY_SPEC,
)
def check_initialize_error_omits_versions(exchange: Exchange) -> Verdict:
    """A server that supports only 2026-07-28 lists its versions when it rejects `initialize`.

    Why: An older client cannot upgrade automatically, and this error is the only information that its user gets.

    Fix: Put the supported versions in the error's message, or in its data.

    Legal: Any error code, and servers that also accept the handshake.
    """
    return None if exchange.has_gap else _check_error_lists_versions(exchange, exchange.body)


@check_initialize_error_omits_versions.register_check(on.message(sender=SERVER, kind=ERROR, method="initialize"))
def _check_initialize_error_response(message: Message) -> Verdict:
    return (
        _check_error_lists_versions(message.call.exchange, message.raw)
        if message.call and message.exchange.status < 300
        else None
    )


apply_to_all_revisions(check_initialize_error_omits_versions)
