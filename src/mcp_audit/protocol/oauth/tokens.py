"""Tracks access tokens in MCP requests, and the challenges that reject them."""

import math
from collections.abc import Callable, Iterable
from copy import replace
from dataclasses import dataclass

from mcp_audit.observations.types import (
    DELIVERED,
    ORDINARY_INTENTS,
    SENT,
    Observation,
    Request,
    ResponseEnd,
    ResponseHead,
    TokenClaims,
)
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.hooks import get_method_label
from mcp_audit.protocol.model import Exchange, Server
from mcp_audit.protocol.oauth.directory import EndpointDirectory
from mcp_audit.protocol.oauth.logins import LoginRegistry
from mcp_audit.protocol.oauth.messages import describe_error, get_string, parse_claims
from mcp_audit.protocol.oauth.model import Challenge, ProtectedResource, Token, TokenUse
from mcp_audit.protocol.oauth.urls import get_origin
from mcp_audit.protocol.revisions import HTTP, V2026_07
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.challenge import parse_bearer_challenge

EXPIRY_LEEWAY_SECONDS = 300  # the largest clock skew that common JWT validators allow by default
_MAX_TOKENS = 4000
_MAX_PENDING_REQUESTS = 10_000
_HANDSHAKE_METHODS = frozenset({"initialize", "server/discover"})
_ENDPOINT_ROLES = frozenset({"initialize", "call", "notify", "listen", "resume", "delete"})


@dataclass(slots=True)
class _Credential:
    """One Authorization header value at one server."""

    token: Token
    verified_until: float = -math.inf  # requests before this time need no tracking
    is_accepted: bool = False


class TokenTracker:
    def __init__(
        self,
        context: Context,
        masker: Masker,
        directory: EndpointDirectory,
        logins: LoginRegistry,
        publish: Callable[[Observation], None],
        list_open_exchanges: Callable[[], Iterable[Exchange]],
    ) -> None:
        self._context, self._masker, self._directory, self._logins = context, masker, directory, logins
        self._publish, self._list_open_exchanges = publish, list_open_exchanges
        self._tokens: BoundedCache[Token] = BoundedCache(_MAX_TOKENS)  # by pseudonym
        self._credentials: dict[tuple[int, int], _Credential] = {}  # by server ID and header hash
        self.pending_requests: dict[int, _Credential] = {}  # by exchange ID, until the response head
        self.has_challenge = False

    def get_or_create_token(self, value: str) -> Token:
        """Return the record of `value`, a token or its pseudonym. Publish the claims of a new JWT for the recording."""
        pseudonym = self._masker.get_pseudonym(value)
        if (token := self._tokens.get_and_touch(pseudonym)) is None:
            self._tokens.put(pseudonym, token := Token(pseudonym))
        if token.claims is None and (claims := parse_claims(self._context.now, value, pseudonym)):
            self.add_claims(claims)
            mask = self._masker.mask_payload
            self._publish(
                replace(claims, issuer=mask(claims.issuer), audience=mask(claims.audience), scope=mask(claims.scope))
            )
        return token

    def find_token(self, request: Request) -> Token | None:
        """Return the record of the bearer token in `request`, if it is tracked. This changes no state."""
        value = _get_bearer_token(request)
        return self._tokens.get(self._masker.get_pseudonym(value)) if value else None

    def add_claims(self, claims: TokenClaims) -> None:
        token = self.get_or_create_token(claims.token)
        token.claims, token.expires_at = claims, claims.expires_at or token.expires_at

    def handle_request(self, exchange: Exchange) -> None:
        """Track the token of an MCP request. For a token that was already accepted, this is one lookup."""
        request = exchange.request
        if (header := request.headers.get("authorization")) is None:
            if self.has_challenge:
                self._find_misplaced_token(exchange)
            return
        key = exchange.session.server.id, hash(header)
        credential = self._credentials.get(key)
        if credential is not None and request.t < credential.verified_until:
            return
        if exchange.role not in _ENDPOINT_ROLES:
            return
        if credential is None:
            if not (value := _get_bearer_token(request)):
                self._find_misplaced_token(exchange)
                return
            if len(self._credentials) >= _MAX_TOKENS:
                self._credentials.clear()
            credential = self._credentials[key] = _Credential(token := self.get_or_create_token(value))
            token.first_sent_at = token.first_sent_at or request.t
            if self._find_forwarding_call(request, token) is None:
                token.first_server = token.first_server or exchange.server
                self._emit_use("sent", exchange, token)
        if len(self.pending_requests) >= _MAX_PENDING_REQUESTS:
            self.pending_requests.clear()
        self.pending_requests[exchange.id] = credential

    def handle_other_request(self, request: Request) -> None:
        """Detect a token that an MCP server forwards. Of such a request, publish only the origin and the sender."""
        token = self.find_token(request)
        if token is not None and self._find_forwarding_call(request, token) is not None:
            t, exchange_id, url = request.t, request.exchange_id, f"{get_origin(request.url)}/"
            headers = {"authorization": f"Bearer {token.pseudonym}", "user-agent": _get_user_agent(request)}
            self._publish(Request(t, exchange_id, "HEAD", url, headers, b"", request.address))
            self._publish(ResponseEnd(self._context.now, exchange_id, "unknown", False))

    def handle_head(self, exchange: Exchange, head: ResponseHead) -> None:
        """Call it for an error status, and for each exchange in `pending_requests`."""
        credential = None if head.view == DELIVERED else self.pending_requests.pop(exchange.id, None)
        if credential and head.status < 300 and not exchange.is_altered:
            self._handle_acceptance(exchange, credential)
        if head.view != SENT and head.status in (401, 403) and exchange.role in _ENDPOINT_ROLES:
            self._handle_rejection(exchange, head)

    def _handle_acceptance(self, exchange: Exchange, credential: _Credential) -> None:
        token, request = credential.token, exchange.request
        login = token.login or self._logins.find_open([exchange.server], request.address)
        if login and not login.is_completed and login.server is exchange.server:
            is_new = not credential.is_accepted and not (login.challenge and login.challenge.token is token)
            if token.login or is_new:
                login.is_completed = True
                self._logins.add_step(login, exchange, "mcp-request")
        credential.is_accepted, token.rejection = True, None
        challenged_methods = exchange.server.state(ProtectedResource).challenged_methods
        if not challenged_methods:
            credential.verified_until = math.inf
        elif exchange.calls and not challenged_methods.isdisjoint({_get_method(exchange), *_HANDSHAKE_METHODS}):
            if credential.verified_until == -math.inf:
                self._emit_use("accepted", exchange, token)
            credential.verified_until = (token.expires_at or math.inf) + EXPIRY_LEEWAY_SECONDS
            if request.t >= credential.verified_until:
                credential.verified_until = math.inf
                self._emit_use("expired", exchange, token)

    def _handle_rejection(self, exchange: Exchange, head: ResponseHead) -> None:
        request, parameters = exchange.request, parse_bearer_challenge(head.headers)
        if request.intent not in ORDINARY_INTENTS or (parameters is None and "www-authenticate" in head.headers):
            return
        parameters = parameters or {}
        is_step_up = parameters.get("error") == "insufficient_scope"
        value = _get_bearer_token(request)
        token = self.get_or_create_token(value) if value else None
        error = describe_error(parameters)
        is_first_response = False
        if token and (issuing_login := token.login) and issuing_login.server is exchange.server:
            is_first_response = not issuing_login.has_step("mcp-request")
            if is_first_response:
                self._logins.add_step(issuing_login, exchange, "mcp-request", error, is_failed=True)
        if head.status == 403 and not is_step_up:
            return
        metadata_url, is_injected = get_string(parameters, "resource_metadata"), exchange.status != head.status
        self._register_challenge(exchange, metadata_url, is_injected=is_injected)
        if head.status == 401 and not is_injected:
            resource = exchange.server.state(ProtectedResource)
            resource.metadata_url, resource.challenge_scope = metadata_url, get_string(parameters, "scope")
        self._find_omitted_token(exchange, token)
        if token and token.rejection and not is_step_up:  # its login has already begun
            token.resend_count += request.t > token.rejected_at + self._context.deadlines.race
            self._emit_use("rejected", exchange, token)
            return
        scopes = frozenset(get_string(parameters, "scope").split())
        challenge = Challenge(
            request.url.partition("?")[0], metadata_url, scopes, _get_user_agent(request), token, is_injected
        )
        login = self._logins.add_challenge(exchange, challenge, _get_revision(exchange))
        if login.challenge is challenge:
            login.kind = "step-up" if is_step_up else "login"
            self._logins.add_step(login, exchange, "challenge", error)
        if token and not is_step_up:
            if credential := self._credentials.get((exchange.server.id, hash(request.headers["authorization"]))):
                credential.verified_until = -math.inf  # so that a later acceptance clears `rejection`
            token.rejection, token.rejected_at, token.resend_count = login, head.t, 0
            self._emit_use("rejected", exchange, token)

    def _register_challenge(self, exchange: Exchange, metadata_url: str, *, is_injected: bool) -> None:
        resource = exchange.server.state(ProtectedResource)
        resource.revision = _get_revision(exchange) or resource.revision
        if exchange.calls and not is_injected:
            if not resource.challenged_methods:
                self._credentials.clear()  # tokens were not checked while the server appeared to be public
            resource.challenged_methods.add(_get_method(exchange))
        self.has_challenge = True
        self._masker.learn_headers({}, metadata_url)
        self._directory.add_challenge(exchange.server, metadata_url)

    def _get_unused_token(self, server: Server, address: str) -> Token | None:
        login = self._logins.get_latest(server, address)
        return login.token if login and login.token and login.token.first_server is None else None

    def _find_misplaced_token(self, exchange: Exchange) -> None:
        token = self._get_unused_token(exchange.server, exchange.request.address)
        if token is None or exchange.role not in _ENDPOINT_ROLES:
            return
        for name, value in exchange.request.headers.items():
            if self._masker.get_pseudonym(value.rpartition(" ")[2]) == token.pseudonym:
                if token.is_bearer:
                    self._emit_use("misplaced", exchange, token, name)
                token.first_server = exchange.server
                self.pending_requests[exchange.id] = _Credential(token)
                return

    def _find_omitted_token(self, exchange: Exchange, sent_token: Token | None) -> None:
        request = exchange.request
        token = self._get_unused_token(exchange.server, request.address)
        if token is None or (login := token.login) is None or login.challenge is None:
            return
        is_same_client = login.challenge.user_agent == _get_user_agent(request)
        issued_at = token.issued_at + (self._context.deadlines.race if sent_token else 0)
        if is_same_client and sent_token in (None, login.challenge.token) and request.t > issued_at:
            self._emit_use("omitted", exchange, token)

    def _find_forwarding_call(self, request: Request, token: Token) -> Exchange | None:
        """Return the open call whose server sent `request` with the call's `token`, and emit "forwarded" for it."""
        server, origin = token.first_server, get_origin(request.url)
        if server is None or origin in map(get_origin, (server.url, *server.state(ProtectedResource).issuers)):
            return None
        for exchange in self._list_open_exchanges():
            call_request = exchange.request
            if (
                exchange.server is server
                and any(call.response is None for call in exchange.calls)
                and (call_request.address, _get_user_agent(call_request)) != (request.address, _get_user_agent(request))
                and self._masker.get_pseudonym(_get_bearer_token(call_request)) == token.pseudonym
            ):
                self._emit_use("forwarded", exchange, token, origin)
                return exchange
        return None

    def _emit_use(self, outcome: str, exchange: Exchange, token: Token, detail: str = "") -> None:
        revision = _get_revision(exchange)
        self._context.emit(("token_use", revision, HTTP, outcome), TokenUse(exchange, token, revision, detail))


def _get_bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _get_user_agent(request: Request) -> str:
    return get_string(request.headers, "user-agent")


def _get_method(exchange: Exchange) -> str:
    return get_method_label(exchange.calls[0].method)


def _get_revision(exchange: Exchange) -> str | None:
    """Return the revision of the request. The exchange of a rejected stateless request has none."""
    return exchange.revision or (V2026_07 if exchange.is_stateless else None)
