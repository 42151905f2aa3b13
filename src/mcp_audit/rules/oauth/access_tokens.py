"""Rules on where a client sends an access token, and which tokens an MCP server accepts."""

from mcp_audit.observations.types import ORDINARY_INTENTS
from mcp_audit.protocol.hooks import ERROR_STATUSES
from mcp_audit.protocol.oauth.hooks import token_use
from mcp_audit.protocol.oauth.model import ProtectedResource, TokenUse
from mcp_audit.protocol.oauth.urls import get_origin, make_endpoint_key
from mcp_audit.rules import ADVICE, ANY_REVISION, CLIENT, MUST, OK, SERVER, Exchange, Verdict, Violation, on, rule, show
from mcp_audit.rules.http.predicates import ENDPOINT_ROLES
from mcp_audit.rules.oauth.common import (
    AUTHORIZATION_PAGE,
    SECURITY_PAGE,
    SINCE_2025_03,
    SINCE_2025_06,
    identifies_server,
)
from mcp_audit.wire.challenge import parse_bearer_challenge

_TOKEN_HANDLING_SPEC = f"{AUTHORIZATION_PAGE}#token-handling"
_MAX_RESEND_COUNT = 2


@rule(
    "token-sent-to-other-server",
    MUST,
    CLIENT,
    token_use(outcome="sent"),
    revisions=SINCE_2025_06,
    spec=_TOKEN_HANDLING_SPEC,
)
def check_token_sent_to_other_server(use: TokenUse) -> Verdict:
    """A client sends an MCP server only tokens from that server's authorization server.

    Why: The receiving server can use the token at the server that it was issued for.

    Fix: Store tokens by MCP server and issuer.

    Legal: Servers that share an authorization server, and a token or metadata that was not observed.
    """
    login, server = use.token.login, use.exchange.server
    issuers = server.state(ProtectedResource).issuers
    if login is None or login.authorization_server is None or not issuers:
        return None
    issuer = login.authorization_server.issuer
    if login.server is server or make_endpoint_key(issuer) in map(make_endpoint_key, issuers):
        return OK
    return Violation(
        f"A token that {show(issuer)} issued for {show(login.server.url)} was sent to {show(server.url)}, whose"
        f" authorization server is {show(issuers[0])}."
    )


@rule(
    "token-audience-not-checked",
    MUST,
    SERVER,
    token_use(outcome="accepted"),
    revisions=SINCE_2025_06,
    spec=_TOKEN_HANDLING_SPEC,
)
def check_token_audience_not_checked(use: TokenUse) -> Verdict:
    """An MCP server rejects a token that was issued for another resource.

    Why: Any other service that receives a user's token can act as that user here.

    Fix: Compare the token's audience with the server's resource identifier, and answer 401 if they differ.

    Legal: An audience that is not a URL, a method that needs no login, and a server whose metadata was not observed.
    """
    token, server = use.token, use.exchange.server
    if not server.state(ProtectedResource).identifier:
        return None
    audiences = token.claims.audience.split() if token.claims else []
    source = "whose `aud` is"
    if not audiences and token.login is not None and token.login.server is not server:
        audiences, source = token.resource.split(), "that was issued for"
    if any(identifies_server(audience, server) for audience in audiences):
        return OK
    if not audiences or not all(map(get_origin, audiences)):
        return None
    return Violation(f"The MCP server {show(server.url)} accepted a token {source} {show(' '.join(audiences))}.")


@rule(
    "expired-token-accepted",
    MUST,
    SERVER,
    token_use(outcome="expired"),
    revisions=SINCE_2025_03,
    spec=_TOKEN_HANDLING_SPEC,
)
def check_expired_token_accepted(use: TokenUse) -> Verdict:
    """An MCP server rejects an expired token.

    Why: A leaked token stays usable.

    Fix: Check the expiry for each request, not only when the session begins.

    Legal: Five minutes of clock skew, a stream that began before the expiry, and a method that needs no login.
    """
    token = use.token
    overdue_seconds = use.exchange.request.t - (token.expires_at or 0)
    source = "`exp`" if token.claims and token.claims.expires_at else "`expires_in`"
    return Violation(f"The MCP server accepted a token {overdue_seconds:,.0f} s after the expiry in its {source}.")


@check_expired_token_accepted.register_check(token_use(outcome="rejected"))
def _check_expired_token_rejected(use: TokenUse) -> Verdict:
    expires_at = use.token.expires_at
    return OK if expires_at and use.exchange.request.t > expires_at and use.exchange.status == 401 else None


@rule(
    "auth-error-status-wrong",
    MUST,
    SERVER,
    on.head(role=ENDPOINT_ROLES, intent=ORDINARY_INTENTS, status=ERROR_STATUSES),
    revisions=(*SINCE_2025_03, None),  # the revision of a rejected first request is unknown
    spec=f"{AUTHORIZATION_PAGE}#error-handling",
)
def check_auth_error_status_wrong(exchange: Exchange) -> Verdict:
    """A challenge with `invalid_token` has the status 401.

    Why: Clients refresh or log in again only after a 401, so any other status fails every later call.

    Fix: Answer an invalid or expired token with 401.

    Legal: 403 with `insufficient_scope`, and 400 with `invalid_request`.
    """
    if (parse_bearer_challenge(exchange.reply_headers) or {}).get("error") != "invalid_token":
        return None
    if exchange.status == 401:
        return OK
    return Violation(f"The MCP server sent an `invalid_token` challenge with HTTP {exchange.status}, not 401.")


@rule(
    "token-scheme-wrong",
    MUST,
    CLIENT,
    token_use(outcome=("sent", "misplaced")),
    revisions=SINCE_2025_03,
    spec=f"{AUTHORIZATION_PAGE}#token-requirements",
)
def check_token_scheme_wrong(use: TokenUse) -> Verdict:
    """An issued access token is sent as `Authorization: Bearer`.

    Why: The server does not find the token, and asks for another login.

    Fix: Send `Authorization: Bearer` and the token, whatever the case of `token_type`.

    Legal: The scheme in another case, a DPoP token, and an API key in any header.
    """
    if not use.detail:
        return OK if use.token.login else None
    if use.detail == "authorization":
        return Violation("The access token was sent in Authorization without the Bearer scheme.")
    return Violation(f"The access token was sent in the header {show(use.detail)}, not in Authorization.")


@rule(
    "token-passthrough",
    MUST,
    SERVER,
    token_use(outcome="forwarded"),
    revisions=SINCE_2025_06,
    spec=f"{SECURITY_PAGE}#access-token-privilege-restriction",
)
def check_token_passthrough(use: TokenUse) -> Verdict:
    """An MCP server does not forward its client's token to another service.

    Why: That service cannot tell the server from the client, and can replay the token at the server.

    Fix: Obtain a separate token for the upstream service.

    Legal: A request to the authorization server, and one from the client itself. The server's own requests are visible
    only if they pass this proxy.
    """
    return Violation(f"While it served a call, the MCP server sent the call's token to {show(use.detail)}.")


@rule(
    "issued-token-unused",
    MUST,
    CLIENT,
    token_use(outcome="omitted"),
    revisions=ANY_REVISION,
    spec="2025-11-25/basic/authorization#token-requirements",
    unless=["token-in-query", "authorization-header-dropped"],
)
def check_issued_token_unused(use: TokenUse) -> Verdict:
    """After a login, the client sends the new token.

    Why: The login succeeds, the next request gets 401, and the user is asked to log in again.

    Fix: Store the token under the key that the transport reads, before the request is retried.

    Legal: Requests already in flight, another client, and a token that is used later.
    """
    token = use.token
    if token.login is None or token.login.is_ambiguous or token.login.is_faulted:
        return None
    credential = "the previous token" if "authorization" in use.exchange.request.headers else "no token"
    return Violation(
        f"The client obtained a token, but its next request had {credential} and was rejected.",
        withdraw_if=lambda: token.first_server is not None,
    )


@check_issued_token_unused.register_check(token_use(outcome="sent"))
def _check_issued_token_sent(use: TokenUse) -> Verdict:
    return OK if use.token.login else None


@rule(
    "refused-token-reused",
    ADVICE,
    CLIENT,
    token_use(outcome="rejected"),
    revisions=ANY_REVISION,
    spec=_TOKEN_HANDLING_SPEC,
)
def check_refused_token_reused(use: TokenUse) -> Verdict:
    """After a 401, a client refreshes its token or logs in again.

    Why: Every call fails until the user reconnects by hand.

    Fix: Handle a 401 on any request, not only on the first.

    Legal: Requests already in flight, two retries, and a fixed API key.
    """
    token = use.token
    if token.resend_count <= _MAX_RESEND_COUNT or token.rejection is None:
        return None
    if not (token.login or token.rejection.is_listed) or token.rejection.token is not None:
        return None
    return Violation(
        f"Every request since a token was rejected has got 401 with that same token ({token.resend_count} so far), and"
        " no refresh or new login was observed between them."
    )
