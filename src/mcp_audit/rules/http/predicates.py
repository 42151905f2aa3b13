"""Predicates on what the observed traffic proves about a request."""

from typing import Final

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.revisions import HTTP
from mcp_audit.rules import Exchange, Session
from mcp_audit.wire.headers import JSON, SESSION_ID_HEADER, SSE, parse_accepted_values

POST_ROLES: Final = ("initialize", "call", "notify")
GET_ROLES: Final = ("listen", "resume")
ENDPOINT_ROLES: Final = (*POST_ROLES, *GET_ROLES, "delete")
# Error statuses that concern the caller, the load or the route, and not the server's handling of the message.
ACCESS_CONTROL_STATUSES: Final = frozenset({401, 402, 403, 407, 408, 413, 421, 429, 431})
# Files round timestamps, so events within this tolerance may have occurred in either order.
TIMESTAMP_TOLERANCE_SECONDS: Final = 0.005

_JSON_AND_SSE = frozenset({JSON, SSE})


def is_client_identified(exchange: Exchange) -> bool:
    """Return whether `exchange` provably belongs to its session's only client, and was not assigned by inference."""
    session = exchange.session
    if session.id is None or exchange.role == "initialize":
        return session.has_single_client
    return session.has_single_client and SESSION_ID_HEADER in exchange.request.headers


def get_client_key(exchange: Exchange) -> int:
    """Return a hash of the client's address and User-Agent, which is stable across sessions and revisions."""
    return hash((exchange.request.address, exchange.request.headers.get("user-agent")))


def is_stateful(session: Session) -> bool:
    """Return whether the server can identify the client of `session`, and so is expected to keep state for it."""
    return session.id is not None or session.transport != HTTP


def accepts_json_and_sse(exchange: Exchange) -> bool:
    return parse_accepted_values(exchange.request.headers.get("accept", "")) >= _JSON_AND_SSE


def is_streamable_http(exchange: Exchange) -> bool:
    """Return whether the request is provably Streamable HTTP, not HTTP+SSE whose opening GET was unobserved."""
    session = exchange.session
    return (
        session.id is not None
        or session.negotiated_at is not None
        or exchange.is_stateless
        or accepts_json_and_sse(exchange)
    )


def is_client_provoked(exchange: Exchange) -> bool:
    """Return whether a probe or an injected fault may have caused the server to reject this request."""
    return exchange.request.intent not in ORDINARY_INTENTS or exchange.session.is_altered
