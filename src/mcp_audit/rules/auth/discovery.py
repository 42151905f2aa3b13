"""Rules on a server's authorization challenge and its protected resource metadata.

A rejection often precedes the handshake, when the server's revision is still unknown. Most verdicts are therefore
deferred until the client has authenticated.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from mcp_audit.protocol.model import Server
from mcp_audit.protocol.oauth.hooks import oauth_exchange
from mcp_audit.protocol.oauth.model import OAuthExchange
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, V2025_06, V2025_11, V2026_07, get_revisions_between
from mcp_audit.rules import (
    ADVICE,
    MUST,
    OK,
    SERVER,
    SHOULD,
    Exchange,
    Later,
    Message,
    Verdict,
    Violation,
    on,
    rule,
    track,
)
from mcp_audit.rules.http.predicates import ENDPOINT_ROLES
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.challenge import parse_bearer_challenge

_SPEC_PAGE = "2026-07-28/basic/authorization/index"
_DISCOVERY_PAGE = "2026-07-28/basic/authorization/authorization-server-discovery"
_WELL_KNOWN_PATH = "/.well-known/oauth-protected-resource"
_REJECTION_HOOK = on.head(role=ENDPOINT_ROLES, status=(400, 401, 403))


@dataclass(frozen=True, slots=True)
class _Metadata:
    is_found: bool
    has_issuer: bool = False
    has_scopes: bool = False
    has_offline_access: bool = False


@dataclass(slots=True)
class _NegotiatedRevision:
    revision: str = ""  # the newest that the server has negotiated


@track(on.message(sender=SERVER, kind="result", method="initialize"))
def _track_negotiated_revision(message: Message) -> None:
    negotiated = message.session.server.state(_NegotiatedRevision)
    negotiated.revision = max(negotiated.revision, message.revision or "")


def _get_server_revision(server: Server) -> str:
    return V2026_07 if server.is_stateless else server.state(_NegotiatedRevision).revision


def _make_url_key(namespace: str, url: str) -> Hashable:
    with suppress(ValueError):
        parts = urlsplit(url)
        return namespace, hash((parts.netloc, parts.path.rstrip("/")))
    return None


@track(on.end(role="metadata", status=(200, 404, 410), by=("server", "unknown")))
def _track_metadata(exchange: Exchange) -> None:
    if exchange.status != 200:
        metadata = _Metadata(is_found=False)
    elif exchange.body and not exchange.has_gap and exchange.server_end is not None and exchange.server_end.is_clean:
        document = jsonrpc.EMPTY_OBJECT
        with suppress(ValueError):
            document = jsonrpc.get_object_at(jsonrpc.parse_json(exchange.body))
        issuers, scopes = document.get("authorization_servers"), document.get("scopes_supported")
        scopes = scopes if type(scopes) is list else []
        metadata = _Metadata(True, type(issuers) is list and bool(issuers), bool(scopes), "offline_access" in scopes)
    else:
        return
    exchange.context.rule_cache.put(_make_url_key("metadata", exchange.request.url), metadata)


@track(oauth_exchange(endpoint="resource-metadata"))
def _track_advertised_metadata(exchange: OAuthExchange) -> None:
    """Track metadata at a URL that only the challenge identifies. Its exchange lacks the role "metadata"."""
    if exchange.status in (200, 404, 410):
        _track_metadata.function(exchange)


def _get_metadata_documents(exchange: Exchange, challenge: dict[str, str]) -> list[_Metadata | None]:
    """Return the observed metadata for each URL that `challenge` implies, or None for a URL that was not fetched."""
    url = urlsplit(exchange.request.url)
    root = f"//{url.netloc}{_WELL_KNOWN_PATH}"
    urls = [challenge["resource_metadata"]] if "resource_metadata" in challenge else [root + url.path, root]
    return [
        exchange.context.rule_cache.get(key) if (key := _make_url_key("metadata", metadata_url)) else None
        for metadata_url in urls
    ]


def _evaluate_when_revision_known(exchange: Exchange, check_key: Hashable, evaluate: Callable[[], Verdict]) -> Verdict:
    """Call `evaluate` now, and if it gives no verdict, defer it until the client has had time to log in."""
    context = exchange.context
    if exchange.revision is None and not exchange.is_stateless:
        return None
    if _get_server_revision(exchange.server) and (verdict := evaluate()) is not None:
        return verdict
    key = "awaiting login", exchange.server.id, check_key
    if context.now < (context.rule_cache.get(key) or 0):
        return None  # one deferred check covers all rejected clients
    context.rule_cache.put(key, context.now + context.deadlines.response)
    return Later(context.deadlines.response, evaluate, at_stop=True)


@rule(
    "resource-metadata-unavailable",
    MUST,
    SERVER,
    _REJECTION_HOOK,
    revisions=(*get_revisions_between(V2025_06), None),  # the revision of a rejected first request is unknown
    transports=[HTTP],
    spec=f"{_DISCOVERY_PAGE}#protected-resource-metadata-discovery-requirements",
    unless=["challenge-header-missing"],
)
def check_resource_metadata_unavailable(exchange: Exchange) -> Verdict:
    """A 401 leads to protected resource metadata that names an authorization server.

    Why: The client cannot discover the authorization server.

    Fix: Serve the document, with `authorization_servers`, at `/.well-known/oauth-protected-resource`, and put its URL
    in the challenge as `resource_metadata`. 2025-06-18 requires that parameter.

    Legal: Other authentication schemes, older servers, one well-known path of the two, and a document that is fetched
    without this proxy. Where nothing shows that the server uses OAuth and not a fixed token, this is only advice.
    """
    headers = exchange.reply_headers
    bearer_challenge = parse_bearer_challenge(headers)
    if exchange.status != 401 or (bearer_challenge is None and "www-authenticate" in headers):
        return None
    challenge = bearer_challenge or {}
    has_metadata_url = "resource_metadata" in challenge

    def evaluate() -> Verdict:
        server_revision, documents = _get_server_revision(exchange.server), _get_metadata_documents(exchange, challenge)
        if server_revision and server_revision < V2025_06:
            return None
        is_usable = any(document and document.has_issuer for document in documents)
        if not has_metadata_url and exchange.revision == V2025_06 and server_revision <= V2025_06:
            text = "A 401 does not give `resource_metadata` in WWW-Authenticate, as 2025-06-18 requires."
            return Violation(text, severity=None if server_revision and is_usable else ADVICE)
        if is_usable:
            return OK
        if not all(documents):
            return None
        problem = (
            "names no authorization server"
            if any(document and document.is_found for document in documents)
            else "was not found"
        )
        location = "that a 401 points to" if has_metadata_url else "at the well-known URLs"
        return Violation(
            f"The protected resource metadata {location} {problem}.", severity=None if has_metadata_url else ADVICE
        )

    return _evaluate_when_revision_known(exchange, ("metadata", has_metadata_url), evaluate)


@rule(
    "challenge-incomplete",
    SHOULD,
    SERVER,
    _REJECTION_HOOK,
    revisions=(*get_revisions_between(V2025_11), None),
    transports=[HTTP, LEGACY_SSE],
    spec=f"{_SPEC_PAGE}#scope-selection-strategy",
)
def check_challenge_incomplete(exchange: Exchange) -> Verdict:
    """A challenge lists the required scopes. Insufficient scope gets a 403 with `scope` and `resource_metadata`.

    Why: The client has to ask the user for all scopes, or cannot step up at all.

    Fix: Add `scope="..."` to the Bearer challenge, and use 403 with `error="insufficient_scope"`.

    Legal: A server whose metadata lists no scopes, a rejected token, other rejections, and other authentication
    schemes.
    """
    challenge, status = parse_bearer_challenge(exchange.reply_headers), exchange.status
    if challenge is None:
        return None
    is_step_up = challenge.get("error") == "insufficient_scope"
    if not is_step_up and (status != 401 or "authorization" in exchange.request.headers):
        return None
    required_parameters = ("scope", "resource_metadata") if is_step_up else ("scope",)
    missing = " and ".join(f"`{name}`" for name in required_parameters if name not in challenge)
    if not missing and (status == 403 or not is_step_up):
        return OK

    def evaluate() -> Verdict:
        if _get_server_revision(exchange.server) < V2025_11:
            return None
        if is_step_up:
            problem = f"lacks {missing}" if missing else f"came with HTTP {status}, not 403"
            spec = f"{_SPEC_PAGE}#runtime-insufficient-scope-errors"
            return Violation(f"An `insufficient_scope` challenge {problem}.", spec=spec)
        if any(document and document.has_scopes for document in _get_metadata_documents(exchange, challenge)):
            return Violation(
                "A 401 names no `scope`, although the server's metadata lists scopes.",
                fix='Add `scope="..."` to the Bearer challenge of the 401.',
            )
        return None

    return _evaluate_when_revision_known(exchange, ("scope", is_step_up), evaluate)


@rule(
    "offline-access-demanded",
    SHOULD,
    SERVER,
    _REJECTION_HOOK,
    revisions=(V2026_07, None),
    transports=[HTTP],
    spec=f"{_SPEC_PAGE}#refresh-tokens",
)
def check_offline_access_demanded(exchange: Exchange) -> Verdict:
    """A server does not list `offline_access` among its own scopes.

    Why: Refresh tokens are between the client and the authorization server. Demanding them makes users grant more than
    the server needs.

    Fix: Remove it from the challenge's `scope` and the metadata's `scopes_supported`.

    Legal: The same scope in the authorization server's metadata, or in a client's request.
    """
    challenge = parse_bearer_challenge(exchange.reply_headers)
    if challenge is None and exchange.status == 401 and "www-authenticate" not in exchange.reply_headers:
        challenge = {}  # the client falls back to the well-known URLs
    if challenge is None or not exchange.is_stateless:
        return None

    def evaluate() -> Verdict:
        if not exchange.server.is_stateless:
            return None
        if "offline_access" in challenge.get("scope", "").split():
            return Violation(
                "A challenge demands the scope `offline_access`.", fix="Remove it from the challenge's `scope`."
            )
        if any(document and document.has_offline_access for document in _get_metadata_documents(exchange, challenge)):
            return Violation(
                "The protected resource metadata lists the scope `offline_access`.",
                fix="Remove it from the metadata's `scopes_supported`.",
            )
        return OK

    return _evaluate_when_revision_known(exchange, "offline", evaluate)
