"""Assigns each OAuth request to a login, and updates the login from the response."""

from mcp_audit.observations.types import Request
from mcp_audit.protocol.model import Server
from mcp_audit.protocol.oauth.directory import EndpointDirectory, Route
from mcp_audit.protocol.oauth.logins import LoginRegistry
from mcp_audit.protocol.oauth.messages import describe_error, get_seconds, get_string, get_strings, parse_parameters
from mcp_audit.protocol.oauth.model import Client, Login, OAuthExchange, RefreshToken, Token
from mcp_audit.protocol.oauth.tokens import TokenTracker
from mcp_audit.protocol.oauth.urls import covers_url, make_endpoint_key
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.jsonrpc import JsonObject

_MAX_ENTRIES = 1000  # for each table
_AUTHORIZATION_PARAMETERS = ("scope", "resource", "redirect_uri", "state", "code_challenge")
_RESPONSE_PARAMETERS = ("code", "iss")


class FlowTracker:
    def __init__(self, directory: EndpointDirectory, logins: LoginRegistry, tokens: TokenTracker) -> None:
        self._directory, self._logins, self._tokens = directory, logins, tokens
        self._clients: BoundedCache[Client] = BoundedCache(_MAX_ENTRIES)  # by authorization server and client ID
        self._logins_by_parameter: BoundedCache[Login] = BoundedCache(_MAX_ENTRIES)  # by `state` or `code`
        self._refresh_tokens: BoundedCache[RefreshToken] = BoundedCache(_MAX_ENTRIES)

    def find_login(self, route: Route, request: Request, parameters: dict[str, str]) -> Login | None:
        """Return the login of `request`, which may be new, or None if `request` is not for an MCP server."""
        if route.endpoint == "callback":
            login = self._logins_by_parameter.get(("state", parameters.get("state", "")))
            return login if login and login.is_open and parameters.keys() & {"code", "error"} else None
        if route.endpoint == "token" and (login := self._logins_by_parameter.get(("code", parameters.get("code")))):
            return login
        servers = [route.server] if route.server else []
        if route.authorization_server is not None:
            servers = route.authorization_server.servers
        resources = parameters.get("resource", "").split()
        named_servers = [server for server in servers if any(covers_url(value, server.url) for value in resources)]
        if refresh_token := self._refresh_tokens.get(parameters.get("refresh_token")):
            return self._find_refresh_login(refresh_token, request, named_servers)
        login = self._logins.find_open(named_servers or servers, request.address)
        if login is not None and not (route.endpoint == "authorize" and login.authorization is not None):
            return login
        if login is not None and login.authorization is not None:
            if login.authorization.get("code_challenge") == parameters.get("code_challenge"):
                return login  # the browser returns to the endpoint after the user has signed in
            return self._logins.create_login(login.server, request, login.revision)
        # An authorization server also serves other applications, so the request must identify the MCP server or client.
        is_registered = self._clients.get((route.authorization_server, parameters.get("client_id"))) is not None
        if route.server or named_servers or is_registered:
            return self._logins.create_login((named_servers or servers)[-1], request)
        return None

    def _find_refresh_login(self, refresh_token: RefreshToken, request: Request, named_servers: list[Server]) -> Login:
        issuing_login = refresh_token.access_token.login
        assert issuing_login is not None
        server = issuing_login.server
        if named_servers and server not in named_servers:
            server = named_servers[-1]
        login = self._logins.find_open([server], request.address)
        return login or self._logins.create_login(server, request, issuing_login.revision)

    def apply_request(self, exchange: OAuthExchange) -> None:
        login, parameters = exchange.login, exchange.parameters
        login.authorization_server = exchange.authorization_server or login.authorization_server
        exchange.client = self._clients.get_and_touch((exchange.authorization_server, parameters.get("client_id")))
        if exchange.endpoint in ("authorize", "token") and exchange.authorization_server:
            exchange.authorization_server.has_client = True
            if login.challenge and login.challenge.token:
                login.challenge.token.resend_count = 0
        if exchange.endpoint == "authorize":
            login.authorization = {name: parameters[name] for name in _AUTHORIZATION_PARAMETERS if name in parameters}
            login.kind = "login" if login.kind == "refresh" else login.kind
            self._logins_by_parameter.put(("state", parameters.get("state", "")), login)
            if self._directory.find_route(redirect_uri := parameters.get("redirect_uri", "")) is None:
                self._directory.add_route(redirect_uri, Route("callback", exchange.authorization_server))
        elif exchange.endpoint == "callback":
            self._apply_authorization_response(exchange, parameters)
        elif exchange.grant_type == "refresh_token":
            login.kind = "refresh" if login.kind == "login" else login.kind
            if refresh_token := self._refresh_tokens.get_and_touch(parameters.get("refresh_token")):
                exchange.refresh_token, exchange.is_concurrent = refresh_token, refresh_token.pending_count > 0
                refresh_token.pending_count += 1
        elif exchange.grant_type and login.kind == "refresh":
            login.kind = "login"

    def apply_response(self, exchange: OAuthExchange) -> None:
        document, authorization_server = exchange.document, exchange.authorization_server
        exchange.oauth_error = exchange.oauth_error or describe_error(document or {})
        if (refresh_token := exchange.refresh_token) is not None:
            refresh_token.pending_count -= 1
            refresh_token.is_response_lost |= exchange.is_faulted or (document is None and exchange.status < 400)
        if exchange.endpoint == "authorize":
            self._apply_redirect(exchange)
        elif exchange.endpoint == "server-metadata" and authorization_server and exchange.status in (404, 410):
            self._directory.add_missing_metadata(authorization_server, exchange.request.url)
        elif document is None or exchange.status >= 300 or exchange.oauth_error:
            return
        elif exchange.endpoint == "resource-metadata":
            self._directory.add_resource_metadata(exchange.server, document)
        elif exchange.endpoint == "server-metadata" and authorization_server:
            self._directory.add_server_metadata(authorization_server, document)
            exchange.login.metadata = authorization_server.metadata
        elif exchange.endpoint == "register" and (client_id := get_string(document, "client_id")):
            self._clients.put((authorization_server, client_id), Client(get_strings(document, "redirect_uris")))
        elif exchange.endpoint == "token" and get_string(document, "access_token"):
            self._apply_token_response(exchange, document)

    def _apply_redirect(self, exchange: OAuthExchange) -> None:
        """Read the authorization response from a redirect to the client. Other redirects lead to a login page."""
        location, redirect_uri = exchange.reply_headers.get("location", ""), exchange.parameters.get("redirect_uri", "")
        if make_endpoint_key(location.partition("?")[0]) == make_endpoint_key(redirect_uri.partition("?")[0]):
            self._apply_authorization_response(exchange, parse_parameters(location))

    def _apply_authorization_response(self, exchange: OAuthExchange, parameters: dict[str, str]) -> None:
        exchange.oauth_error = describe_error(parameters) or exchange.oauth_error
        if "code" in parameters:
            login = exchange.login
            login.authorization_response = {
                name: parameters[name] for name in _RESPONSE_PARAMETERS if name in parameters
            }
            self._logins_by_parameter.put(("code", parameters["code"]), login)

    def _apply_token_response(self, exchange: OAuthExchange, document: JsonObject) -> None:
        login, parameters, now = exchange.login, exchange.parameters, exchange.context.now
        token = self._tokens.get_or_create_token(document["access_token"])
        token.login, token.issued_at, token.resource = login, now, parameters.get("resource", "")
        token.is_bearer = get_string(document, "token_type").lower() != "dpop"
        if not (token.claims and token.claims.expires_at):
            lifetime_seconds = get_seconds(document, "expires_in")
            token.expires_at = now + lifetime_seconds if lifetime_seconds else None
        if scope := parameters.get("scope") or (login.authorization or {}).get("scope"):
            token.requested_scopes = frozenset(scope.split())
        elif exchange.refresh_token is not None:
            token.requested_scopes = exchange.refresh_token.access_token.requested_scopes
        elif scope := get_string(document, "scope"):
            token.requested_scopes = frozenset(scope.split())
        token.granted_scopes = frozenset(get_string(document, "scope").split()) or None
        token.grant_type = exchange.grant_type
        if token.grant_type == "refresh_token" and (predecessor := _get_refreshed_token(exchange)):
            token.grant_id = predecessor.grant_id or predecessor.pseudonym
        if login.challenge and (replaced_token := login.challenge.token) and replaced_token is not token:
            _release_predecessors(replaced_token.login)
        head, end = exchange.delivered_head, exchange.client_end
        if exchange.is_faulted and (head is None or head.status >= 300 or end is None or not end.is_clean):
            return  # the client did not receive the token, so its login is still open
        login.token = token
        old_value, new_value = parameters.get("refresh_token"), get_string(document, "refresh_token")
        if old_value:
            used_token = exchange.refresh_token or RefreshToken(token)
            self._refresh_tokens.put(old_value, used_token)
            used_token.success_count += 1
            if used_token.rotated_at is None and new_value not in ("", old_value):
                used_token.rotated_at = now
        if new_value and new_value != old_value:
            self._refresh_tokens.put(new_value, RefreshToken(token))


def _get_refreshed_token(exchange: OAuthExchange) -> Token | None:
    """Return the access token that came with the refresh token or, if that was not observed, the rejected one."""
    if exchange.refresh_token is not None:
        return exchange.refresh_token.access_token
    return exchange.login.challenge.token if exchange.login.challenge else None


def _release_predecessors(login: Login | None) -> None:
    """Remove the references between `login` and the token before it, which would form an unbounded chain."""
    if login is not None and login.challenge is not None:
        if login.challenge.token is not None:
            login.challenge.token.rejection = None
        login.challenge = None
