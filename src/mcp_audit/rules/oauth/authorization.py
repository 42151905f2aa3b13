"""Rules on the parameters of a client's authorization and token requests."""

import re
from collections.abc import Callable
from functools import wraps

from mcp_audit.protocol.oauth.hooks import oauth_exchange, token_use
from mcp_audit.protocol.oauth.messages import MAX_LIST_ITEMS
from mcp_audit.protocol.oauth.model import OAuthExchange, ServerMetadata, TokenUse
from mcp_audit.protocol.oauth.urls import is_loopback_url
from mcp_audit.protocol.revisions import V2026_07
from mcp_audit.rules import CLIENT, MUST, OK, SHOULD, Later, Verdict, Violation, rule, show
from mcp_audit.rules.oauth.common import (
    ADVICE_BEFORE_2026,
    AUTHORIZATION_PAGE,
    DISCOVERY_PAGE,
    SECURITY_PAGE,
    SINCE_2025_03,
    SINCE_2025_06,
    SINCE_2025_11,
    describe_issuer,
    describe_request,
    get_issuer,
    has_visible_parameters,
    identifies_server,
)

_GRANT_HOOK = oauth_exchange(endpoint=("authorize", "token"))
_PKCE_SPEC = f"{SECURITY_PAGE}#authorization-code-protection"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(?!\d+(?:/|$))")  # `host:443` has no scheme
_PORT = re.compile(r":\d+(?=[/?]|$)")
_FIRST_USE_TIMEOUT_SECONDS = 5
# The first step of an extension grant requests an assertion from another authorization server, not an access token.
_TOKEN_EXCHANGE_GRANT = "urn:ietf:params:oauth:grant-type:token-exchange"

type _Check = Callable[[OAuthExchange], Verdict]


def _once_per_login(rule_id: str) -> Callable[[_Check], _Check]:
    """Return a decorator that skips a check if an earlier request of the login has violated `rule_id`."""

    def decorate_check(check: _Check) -> _Check:
        @wraps(check)
        def run_check(exchange: OAuthExchange) -> Verdict:
            return None if rule_id in exchange.login.violated_rule_ids else check(exchange)

        return run_check

    return decorate_check


def _is_code_flow(exchange: OAuthExchange) -> bool:
    return exchange.endpoint == "authorize" or exchange.grant_type == "authorization_code"


def _get_metadata(exchange: OAuthExchange) -> ServerMetadata | None:
    return exchange.authorization_server.metadata if exchange.authorization_server else None


@rule(
    "resource-parameter-missing",
    MUST,
    CLIENT,
    _GRANT_HOOK,
    revisions=SINCE_2025_06,
    spec=f"{AUTHORIZATION_PAGE}#resource-parameter-implementation",
)
def check_resource_parameter_missing(exchange: OAuthExchange) -> Verdict:
    """Each authorization and token request has the `resource` parameter.

    Why: The token is not bound to the MCP server, which then rejects it for its audience.

    Fix: Send `resource` with the MCP server's URL in every such request, including a refresh.

    Legal: A pushed or signed authorization request, and a server without resource metadata, as in 2025-03-26.
    """
    login, authorization_server = exchange.login, exchange.authorization_server
    if "resource" in exchange.parameters:
        return OK
    if not has_visible_parameters(exchange) or not (authorization_server and authorization_server.is_listed):
        return None
    if exchange.endpoint == "authorize":
        return Violation("The authorization request has no `resource` parameter.", withdraw_if=_is_superseded(exchange))
    exchange.context.rule_cache.put(("token request without resource", login.session.serial_number), True)

    def evaluate() -> Verdict:
        text = f"The {describe_request(exchange)} has no `resource` parameter."
        if exchange.grant_type == "authorization_code" and "resource" not in (login.authorization or ["resource"]):
            text = "Neither the authorization request nor the token request has a `resource` parameter."
        if any(step.name == "mcp-request" and step.status == 401 for step in login.steps):
            text += " The MCP server then rejected the new token with HTTP 401."
        return Violation(text)

    return Later(_FIRST_USE_TIMEOUT_SECONDS, evaluate, at_stop=True) if login.token else evaluate()


def _is_superseded(exchange: OAuthExchange) -> Callable[[], bool]:
    """Return a predicate for whether the token request lacks `resource` too. Its finding then covers both requests."""
    key = "token request without resource", exchange.session.serial_number
    return lambda: bool(exchange.context.rule_cache.get(key))


@rule(
    "resource-parameter-wrong",
    MUST,
    CLIENT,
    _GRANT_HOOK,
    revisions=SINCE_2025_06,
    spec=f"{AUTHORIZATION_PAGE}#canonical-server-uri",
    unless=["token-sent-to-other-server"],
)
@_once_per_login("resource-parameter-wrong")
def check_resource_parameter_wrong(exchange: OAuthExchange) -> Verdict:
    """The `resource` parameter is an absolute URI without a fragment, and identifies the server that gets the token.

    Why: The authorization server rejects the request, or issues a token for the wrong audience.

    Fix: Send the `resource` value from the MCP server's metadata.

    Legal: The server's origin or a parent path, the value from its metadata, and further resources beside it.
    """
    resources = exchange.parameters.get("resource", "").split()
    prefix = f"The `resource` of the {describe_request(exchange)}"
    for resource in resources:
        if "#" in resource or not _SCHEME.match(resource):
            return Violation(f"{prefix}, {show(resource)}, has {'a fragment' if '#' in resource else 'no scheme'}.")
    if any(identifies_server(resource, exchange.server) for resource in resources):
        return OK
    if not resources or exchange.login.is_ambiguous or exchange.grant_type == _TOKEN_EXCHANGE_GRANT:
        return None
    return Violation(f"{prefix} is {show(resources[0])}, but the MCP server is {show(exchange.server.url)}.")


@check_resource_parameter_wrong.register_check(token_use(outcome="sent"))
def _check_receiving_server(use: TokenUse) -> Verdict:
    token, server = use.token, use.exchange.server
    if not token.resource or token.login is None or token.login.server is server:
        return None
    if any(identifies_server(resource, server) for resource in token.resource.split()):
        return OK
    return Violation(f"A token that was requested for {show(token.resource)} was sent to {show(server.url)}.")


@rule("pkce-missing", MUST, CLIENT, _GRANT_HOOK, revisions=SINCE_2025_03, spec=_PKCE_SPEC)
@_once_per_login("pkce-missing")
def check_pkce_missing(exchange: OAuthExchange) -> Verdict:
    """A client requests a code with `code_challenge`, and redeems it with `code_verifier`.

    Why: Anyone who intercepts the code can redeem it.

    Fix: Use PKCE in every authorization code flow, also as a confidential client.

    Legal: Refresh and client credentials grants, and a pushed or signed authorization request.
    """
    if not _is_code_flow(exchange) or not has_visible_parameters(exchange):
        return None
    name = "code_challenge" if exchange.endpoint == "authorize" else "code_verifier"
    return OK if name in exchange.parameters else Violation(f"The {describe_request(exchange)} has no `{name}`.")


@rule("pkce-not-s256", MUST, CLIENT, oauth_exchange(endpoint="authorize"), revisions=SINCE_2025_11, spec=_PKCE_SPEC)
def check_pkce_not_s256(exchange: OAuthExchange) -> Verdict:
    """The `code_challenge_method` is `S256`.

    Why: With `plain`, the authorization URL discloses the verifier.

    Fix: Send the SHA-256 hash of the verifier, with `code_challenge_method=S256`.

    Legal: A request without `code_challenge`, which `pkce-missing` reports.
    """
    if "code_challenge" not in exchange.parameters:
        return None
    if (method := exchange.parameters.get("code_challenge_method")) == "S256":
        return OK
    problem = (
        f"the `code_challenge_method` {show(method)}" if method else "no `code_challenge_method`, which means plain"
    )
    return Violation(f"The authorization request has {problem}.")


@rule("pkce-support-not-verified", MUST, CLIENT, _GRANT_HOOK, revisions=SINCE_2025_11, spec=_PKCE_SPEC)
@_once_per_login("pkce-support-not-verified")
def check_pkce_support_not_verified(exchange: OAuthExchange) -> Verdict:
    """A client stops if the authorization server's metadata has no `code_challenge_methods_supported`.

    Why: Such a server may ignore the challenge, so the code is unprotected.

    Fix: Check the field before the authorization request, and report its absence to the user.

    Legal: Grants without a code, and a login whose metadata request was not observed.
    """
    if (metadata := exchange.login.metadata) is None or not _is_code_flow(exchange):
        return None
    if metadata.has_pkce:
        return OK
    return Violation(
        f"The client sent the {describe_request(exchange)} although the metadata of the {describe_issuer(exchange)} has"
        " no `code_challenge_methods_supported`."
    )


@rule(
    "as-issuer-mismatch-ignored",
    MUST,
    CLIENT,
    oauth_exchange(endpoint=("register", "authorize", "token")),
    revisions=SINCE_2025_06,
    severities=ADVICE_BEFORE_2026,
    spec=f"{DISCOVERY_PAGE}#authorization-server-metadata-discovery",
)
@_once_per_login("as-issuer-mismatch-ignored")
def check_as_issuer_mismatch_ignored(exchange: OAuthExchange) -> Verdict:
    """A client does not use authorization server metadata whose `issuer` differs from the one that it looked up.

    Why: One authorization server can impersonate another, and receive its codes.

    Fix: Compare `issuer` with the entry of `authorization_servers`, and stop if they differ.

    Legal: A client that stops, or that continues with another document or authorization server.
    """
    metadata, authorization_server = exchange.login.metadata, exchange.authorization_server
    if metadata is None or authorization_server is None or not authorization_server.is_listed:
        return None
    if metadata is not authorization_server.metadata:
        return None
    if metadata.issuer == authorization_server.issuer:
        return OK
    return Violation(
        f"The client sent the {describe_request(exchange)} although the metadata of the {describe_issuer(exchange)} has"
        f" the issuer {show(metadata.issuer)}."
    )


@rule(
    "iss-mismatch-ignored",
    MUST,
    CLIENT,
    oauth_exchange(endpoint="token"),
    revisions=[V2026_07],
    spec=f"{AUTHORIZATION_PAGE}#authorization-response-validation",
)
def check_iss_mismatch_ignored(exchange: OAuthExchange) -> Verdict:
    """A client redeems a code only if the `iss` of the authorization response is the expected issuer.

    Why: In a mix-up attack, the client sends the code to the wrong authorization server.

    Fix: Compare `iss` with the metadata's `issuer` as plain strings. Require `iss` if the metadata advertises it.

    Legal: No `iss` from a server that does not advertise it, and an authorization response that was not observed.
    """
    response, metadata = exchange.login.authorization_response, _get_metadata(exchange)
    if response is None or metadata is None or response["code"] != exchange.parameters.get("code"):
        return None
    issuer = metadata.issuer or get_issuer(exchange)
    if (iss := response.get("iss")) == issuer:
        return OK
    if iss is not None:
        return Violation(f"A code was redeemed although its `iss` is {show(iss)}, and the issuer is {show(issuer)}.")
    if metadata.has_iss_parameter:
        return Violation(
            f"A code without `iss` was redeemed although the {describe_issuer(exchange)} advertises `iss`."
        )
    return None


@rule(
    "redirect-uri-unregistered",
    MUST,
    CLIENT,
    _GRANT_HOOK,
    revisions=SINCE_2025_06,
    spec=f"{SECURITY_PAGE}#open-redirection",
)
@_once_per_login("redirect-uri-unregistered")
def check_redirect_uri_unregistered(exchange: OAuthExchange) -> Verdict:
    """The `redirect_uri` is one that the client registered.

    Why: The authorization server must reject it, so the browser shows an error and the client waits forever.

    Fix: Register each URI exactly as it is used. `localhost` and `127.0.0.1` are different hosts.

    Legal: Another port on a loopback host (RFC 8252), and a client whose registration was not observed.
    """
    uri, client = exchange.parameters.get("redirect_uri"), exchange.client
    if uri is None or client is None or not 0 < len(client.redirect_uris) < MAX_LIST_ITEMS:
        return None
    if _remove_loopback_port(uri) in map(_remove_loopback_port, client.redirect_uris):
        return OK
    return Violation(
        f"The {describe_request(exchange)} has the `redirect_uri` {show(uri)}, but the client registered"
        f" {show(client.redirect_uris)}."
    )


def _remove_loopback_port(uri: str) -> str:
    return _PORT.sub("", uri, count=1) if is_loopback_url(uri) else uri


def _get_requested_scopes(exchange: OAuthExchange) -> frozenset[str] | None:
    """Return the scopes of a new authorization, or None if `exchange` only continues one or is not attributable."""
    is_new = exchange.endpoint == "authorize" or exchange.grant_type == "client_credentials"
    if not is_new or exchange.login.is_ambiguous or not has_visible_parameters(exchange):
        return None
    return frozenset(exchange.parameters.get("scope", "").split())


def _format_scopes(scopes: frozenset[str]) -> str:
    return show(" ".join(sorted(scopes)))


@rule(
    "challenged-scope-ignored",
    MUST,
    CLIENT,
    _GRANT_HOOK,
    revisions=SINCE_2025_11,
    spec=f"{AUTHORIZATION_PAGE}#scope-selection-strategy",
)
def check_challenged_scope_ignored(exchange: OAuthExchange) -> Verdict:
    """An authorization after a challenge requests each scope that the challenge names.

    Why: The new token is rejected like the old one, and the user is asked to log in again and again.

    Fix: Prefer the challenge's `scope` to `scopes_supported` and to configured scopes.

    Legal: Additional scopes, a refresh, and concurrent logins that cannot be told apart.
    """
    challenge, scopes = exchange.login.challenge, _get_requested_scopes(exchange)
    if challenge is None or scopes is None or not challenge.scopes:
        return None
    if not (missing_scopes := challenge.scopes - scopes - {"offline_access"}):
        return OK
    return Violation(
        f"The {describe_request(exchange)} omits {_format_scopes(missing_scopes)}, which the challenge required. Its"
        f" scope is {_format_scopes(scopes)}."
    )


@rule(
    "step-up-drops-scopes",
    SHOULD,
    CLIENT,
    _GRANT_HOOK,
    revisions=[V2026_07],
    spec=f"{AUTHORIZATION_PAGE}#step-up-authorization-flow",
)
def check_step_up_drops_scopes(exchange: OAuthExchange) -> Verdict:
    """A step-up authorization requests the earlier scopes together with the new ones.

    Why: The new token loses permissions, so two operations can lock each other out in turn.

    Fix: Request the union of the previous scopes and those of the challenge.

    Legal: A new login after a 401, and a token whose issuance was not observed.
    """
    login, scopes = exchange.login, _get_requested_scopes(exchange)
    token = login.challenge.token if login.challenge and login.kind == "step-up" else None
    if token is None or token.requested_scopes is None or scopes is None:
        return None
    if not (dropped_scopes := token.requested_scopes - scopes - {"offline_access"}):
        return OK
    return Violation(
        f"The step-up {describe_request(exchange)} asks for {_format_scopes(scopes)}, and omits"
        f" {_format_scopes(dropped_scopes)}, which the client had before."
    )
