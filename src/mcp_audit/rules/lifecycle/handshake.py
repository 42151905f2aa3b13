"""The state of a session's handshake."""

from collections.abc import Hashable
from dataclasses import dataclass

from mcp_audit.protocol.revisions import get_known_revision
from mcp_audit.rules import CLIENT, Exchange, Message, Session, on, track
from mcp_audit.rules.traits import SessionTrait
from mcp_audit.wire.jsonrpc import make_id_key


@dataclass(slots=True)
class Handshake:
    is_started: bool = False  # the client has sent `initialize`
    request_key: Hashable = None  # the ID of that request
    connection: str = ""  # the connection that carried it, if known
    requested_revision: str | None = None  # the requested revision, if it is a known revision
    is_confirmed: bool = False  # the client has sent `notifications/initialized`
    requested_at: float | None = None  # the client's latest request other than `initialize` and `ping`


def is_awaiting_initialize_result(session: Session) -> bool:
    """Return whether the result of `initialize` is undelivered, even if the server has sent it."""
    call = session.calls.get((CLIENT, session.state(Handshake).request_key))
    return call is not None and call.method == "initialize"


def is_on_handshake_connection(exchange: Exchange) -> bool:
    connection = exchange.request.connection
    return bool(connection) and connection == exchange.session.state(Handshake).connection


@track(on.message(sender=CLIENT, kind="request"))
def _track_client_request(message: Message) -> None:
    handshake, method = message.exchange.session.state(Handshake), message.method
    if method == "initialize":
        handshake.is_started, handshake.request_key, handshake.requested_at = True, make_id_key(message.id), None
        handshake.connection = message.exchange.request.connection
        handshake.requested_revision = get_known_revision(message.params.get("protocolVersion"))
        message.session.traits |= SessionTrait.AWAITS_INITIALIZED
    elif method != "ping":
        handshake.requested_at = message.t


@track(on.message(sender=CLIENT, method="notifications/initialized"))
def _track_initialized(message: Message) -> None:
    message.session.state(Handshake).is_confirmed = True
    message.session.traits &= ~SessionTrait.AWAITS_INITIALIZED
