"""Answers the relay's query for the facts by which faults select an exchange."""

from dataclasses import replace

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import get_session_label
from mcp_audit.faults.target import FaultEndpoint, FaultTarget, TargetResolution, TargetToken
from mcp_audit.protocol.model import Exchange
from mcp_audit.protocol.oauth.model import Endpoint, ProtectedResource
from mcp_audit.protocol.revisions import LEGACY_SSE
from mcp_audit.wire.headers import SESSION_ID_HEADER

_FAULT_ENDPOINTS: dict[Endpoint, FaultEndpoint] = {
    "resource-metadata": "metadata",
    "server-metadata": "metadata",
    "register": "register",
    "token": "token",
}


def resolve_fault_target(audit: Audit, exchange_id: int, url: str) -> TargetResolution:
    if (oauth_exchange := audit.oauth.get_exchange(exchange_id)) and oauth_exchange.endpoint in _FAULT_ENDPOINTS:
        server, endpoint = oauth_exchange.server, _FAULT_ENDPOINTS[oauth_exchange.endpoint]
        return TargetResolution(
            FaultTarget(exchange_id, "other", (), server_names=(server.name, server.url), endpoint=endpoint)
        )
    active = audit.tracker.http.active_exchanges.get(exchange_id)
    if active is None:
        return TargetResolution(None, audit.tracker.sessions.find_server(url) is not None)
    exchange, session = active.exchange, active.exchange.session
    resumed_calls = exchange.stream.calls if exchange.stream and exchange.role == "resume" else ()
    messages = [call.request for call in resumed_calls] or [m for m in exchange.messages if m.kind != "result"]
    target = FaultTarget(
        exchange_id,
        exchange.role,
        tuple((message.method, message.params.get("name")) for message in messages),
        exchange.revision,
        get_session_label(session, audit.masker),
        SESSION_ID_HEADER in exchange.request.headers,
        server_names=(session.server.name, session.server.url),
        token=_get_target_token(audit, exchange),
    )
    if session.transport != LEGACY_SSE or not exchange.calls:
        return TargetResolution(target, True)
    stream_exchange = session.standalone_stream and session.standalone_stream.connection
    request_id = exchange.calls[0].request.id
    response_target = (
        replace(target, exchange_id=stream_exchange.id, request_id=request_id) if stream_exchange else None
    )
    return TargetResolution(target, True, True, response_target)


def _get_target_token(audit: Audit, exchange: Exchange) -> TargetToken | None:
    if (token := audit.oauth.tokens.find_token(exchange.request)) is None:
        return None
    resource = exchange.server.state(ProtectedResource)
    grant_id = token.grant_id or token.pseudonym
    return TargetToken(token.pseudonym, grant_id, token.scopes, resource.metadata_url, resource.challenge_scope)
