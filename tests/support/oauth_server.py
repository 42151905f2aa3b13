"""The Python SDK's authorization server and a protected MCP server, on loopback. Every login is approved at once.

    with OAuthServer(token_lifetime=60) as server: ...  # server.url, server.issuer, server.secrets
    python tests/support/oauth_server.py [--same-origin] [--token-lifetime SECONDS]  # prints the MCP URL

Tools: `echo`, `trigger-long-running-operation`, `write` (needs the scope "write", or gets 403 insufficient_scope) and
`expire-token` (the caller's next request gets 401). Streams are resumable. The SDK checks PKCE, the redirect URI and
the token's audience. The client credentials grant, which the SDK lacks, is added here.
"""

import argparse
import asyncio
import json
import secrets
import socket
import threading
import time

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.middleware.client_auth import AuthenticationError, ClientAuthenticator
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.routes import build_metadata, create_auth_routes
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyUrl
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse

from mcp_audit.exercise.demo.server import InMemoryEventStore, isolate_session_events

SCOPES = ["read", "write"]
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"


class _LoopbackClient(OAuthClientInformationFull):
    """A preregistered native client, whose loopback redirect URI may have any port (RFC 8252, section 7.3)."""

    def validate_redirect_uri(self, redirect_uri):
        if redirect_uri is not None and (redirect_uri.host, redirect_uri.path) == ("127.0.0.1", "/callback"):
            return redirect_uri
        return super().validate_redirect_uri(redirect_uri)


class InMemoryProvider:
    """The SDK's OAuthAuthorizationServerProvider, with single-use codes and rotating refresh tokens."""

    def __init__(self, server):
        self._server = server
        self.clients, self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self._server.secrets += filter(None, [client_info.client_secret])
        self.clients[client_info.client_id] = client_info.model_copy(update={"scope": " ".join(SCOPES)})

    async def authorize(self, client, params):
        code = self._server.create_secret()
        fields = params.model_dump(exclude={"state"}) | {"scopes": params.scopes or ["read"]}
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 60, **fields
        )
        issuer = self._server.issuer
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state, iss=issuer)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue_tokens(client.client_id, code.scopes, code.resource)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh_tokens.pop(refresh_token, None)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        return self.issue_tokens(client.client_id, scopes, refresh_token.resource)

    async def verify_token(self, token):
        access_token, expires_at = self.access_tokens.get(token, (None, 0))
        return access_token if time.time() < expires_at else None

    def issue_tokens(self, client_id, scopes, resource, has_refresh_token=True):
        grant, lifetime = {"client_id": client_id, "scopes": scopes, "resource": resource}, self._server.token_lifetime
        tokens = OAuthToken(access_token=self._server.create_secret(), expires_in=lifetime, scope=" ".join(scopes))
        self.access_tokens[tokens.access_token] = (
            AccessToken(token=tokens.access_token, **grant),
            time.time() + lifetime,
        )
        if has_refresh_token:
            tokens.refresh_token = self._server.create_secret()
            self.refresh_tokens[tokens.refresh_token] = RefreshToken(token=tokens.refresh_token, **grant)
        return tokens


class OAuthServer:
    """Both servers in a thread, on two ports or, with `is_same_origin`, on one.

    url, issuer               the MCP endpoint and the authorization server
    secrets                   every code, verifier, token and client secret that was issued or received
    grants                    (grant_type, HTTP status) of each token request
    requests                  each Starlette request, on either origin
    tool_calls                the name of each tool that ran
    token_lifetime            in whole seconds, for tokens issued from now on
    client_id, client_secret  a preregistered client for the client credentials grant (client_secret_basic)
    public_client_id          a preregistered public client, for http://127.0.0.1:ANY/callback
    issuer_metadata           the served document, which a test may edit
    overrides                 maps a path to the Starlette response that replaces the real one
    """

    def __init__(self, is_same_origin=False, token_lifetime=3600):
        self.token_lifetime = token_lifetime
        self.secrets, self.grants, self.requests, self.tool_calls, self.overrides = [], [], [], [], {}
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(1 if is_same_origin else 2)]
        self._ports = [listener.getsockname()[1] for listener in self._listeners]
        self.origin, self.issuer = (f"http://127.0.0.1:{self._ports[index]}" for index in (0, -1))
        self.url = f"{self.origin}/mcp"
        self.provider = InMemoryProvider(self)
        self.client_id, self.client_secret, self.public_client_id = "machine", self.create_secret(), "native"
        self._register_clients()
        self._create_apps()
        config = uvicorn.Config(
            self._handle_request, interface="asgi3", lifespan="off", log_config=None, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()  # the listeners already queue connections
        return self

    def __exit__(self, *exc_info):
        self._server.should_exit = True
        self._thread.join(5)

    def create_secret(self):
        self.secrets.append(secret := secrets.token_urlsafe(24))
        return secret

    def issue_token(self, scopes=("read",), resource=None):
        """Return an access token without a login, for `resource` or else for this server."""
        return self.provider.issue_tokens(self.client_id, [*scopes], resource or self.url, False).access_token

    def expire_tokens(self):
        """Expire every access token. Refresh tokens stay valid."""
        self.provider.access_tokens.clear()

    def find_secrets(self, text):
        """Return the secrets that occur in `text`."""
        return [secret for secret in self.secrets if secret in text]

    def _register_clients(self):
        self.provider.clients[self.client_id] = OAuthClientInformationFull(
            client_id=self.client_id,
            client_secret=self.client_secret,
            token_endpoint_auth_method="client_secret_basic",
            grant_types=["client_credentials"],
        )
        self.provider.clients[self.public_client_id] = _LoopbackClient(
            client_id=self.public_client_id,
            token_endpoint_auth_method="none",
            redirect_uris=[AnyUrl("http://127.0.0.1/callback")],
            scope=" ".join(SCOPES),
        )

    def _create_apps(self):
        auth = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=self.url,
            required_scopes=["read"],
            scopes_supported=["read"],
            validate_token_resource=True,
        )
        registration = ClientRegistrationOptions(enabled=True, valid_scopes=SCOPES)
        self._issuer_app = Starlette(routes=create_auth_routes(self.provider, auth.issuer_url, None, registration))
        metadata = build_metadata(auth.issuer_url, None, registration, RevocationOptions())
        self.issuer_metadata = metadata.model_dump(mode="json", exclude_none=True)
        self.issuer_metadata["grant_types_supported"].append("client_credentials")
        self.issuer_metadata |= {"issuer": self.issuer, "authorization_response_iss_parameter_supported": True}
        server = MCPServer("protected", version="1", token_verifier=self.provider, auth=auth, log_level="CRITICAL")
        self._add_tools(server)
        self._mcp_app = server.streamable_http_app(event_store=InMemoryEventStore(is_buggy=False), retry_interval=200)
        self._resource_app = isolate_session_events(self._mcp_app)

    def _add_tools(self, server):
        @server.tool()
        async def echo(message: str) -> str:
            self.tool_calls.append("echo")
            return f"Echo: {message}"

        @server.tool(name="trigger-long-running-operation")
        async def run_long_operation(duration: float, steps: int, ctx: Context) -> str:
            self.tool_calls.append("trigger-long-running-operation")
            for step in range(1, steps + 1):
                await asyncio.sleep(duration / steps)
                await ctx.report_progress(step, steps)
            return "Long running operation completed"

        @server.tool(name="write")
        async def write_note() -> str:
            self.tool_calls.append("write")
            return "written"

        @server.tool(name="expire-token")
        async def expire_token() -> str:
            self.tool_calls.append("expire-token")
            self.provider.access_tokens.pop(get_access_token().token, None)
            return "expired"

    async def _serve(self):
        async with self._mcp_app.router.lifespan_context(self._mcp_app):
            await self._server.serve(self._listeners)

    async def _handle_request(self, scope, receive, send):
        request = Request(scope, receive)
        body, path, port = await request.body(), scope["path"], scope["server"][1]
        self.requests.append(request)
        unread = [{"type": "http.request", "body": body}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        async def send_and_log_grant(message):
            if path == "/token" and message["type"] == "http.response.start":
                form = await request.form()
                self.secrets += filter(None, [form.get("code_verifier")])
                self.grants.append((form.get("grant_type"), message["status"]))
            await send(message)

        if path in self.overrides:
            app = self.overrides[path]
        elif port == self._ports[-1] and path in (ISSUER_METADATA_PATH, "/register", "/authorize", "/token"):
            app = await self._route_issuer_request(request)
        elif port == self._ports[0]:
            app = await self._check_write_scope(request, body) or self._resource_app
        else:
            app = JSONResponse({"error": "not_found"}, 404)
        await app(scope, receive_again, send_and_log_grant)

    async def _route_issuer_request(self, request):
        if request.url.path == ISSUER_METADATA_PATH:
            return JSONResponse(self.issuer_metadata)
        form = await request.form()
        if request.url.path != "/token":
            return self._issuer_app
        if form.get("resource", self.url) != self.url:
            return JSONResponse({"error": "invalid_target", "error_description": "unknown resource"}, 400)
        if form.get("grant_type") != "client_credentials":
            return self._issuer_app
        try:
            client = await ClientAuthenticator(self.provider).authenticate_request(request)
        except AuthenticationError as error:
            rejection = {"error": "invalid_client", "error_description": error.message}
            return JSONResponse(rejection, 401, {"www-authenticate": 'Basic realm="token"'})
        if "client_credentials" not in client.grant_types:
            return JSONResponse({"error": "unauthorized_client"}, 400)
        scopes = form.get("scope", "read").split()
        tokens = self.provider.issue_tokens(client.client_id, scopes, form.get("resource"), False)
        return JSONResponse(tokens.model_dump(exclude_none=True), headers={"cache-control": "no-store"})

    async def _check_write_scope(self, request, body):
        """Return a 403 response if `request` calls `write` with a valid token that lacks the scope."""
        token = await self.provider.verify_token(request.headers.get("authorization", "").removeprefix("Bearer "))
        try:
            is_write = json.loads(body)["params"]["name"] == "write"
        except ValueError, LookupError, TypeError:
            return None
        if not is_write or token is None or "write" in token.scopes:
            return None
        metadata_url = self.origin + RESOURCE_METADATA_PATH
        challenge = f'Bearer error="insufficient_scope", scope="read write", resource_metadata="{metadata_url}"'
        return JSONResponse({"error": "insufficient_scope"}, 403, {"www-authenticate": challenge})


def get_proxy_environment(port):
    """Return the variables that send a client's loopback requests through the forward proxy on `port`."""
    proxy_url = f"http://127.0.0.1:{port}"
    return {"HTTP_PROXY": proxy_url, "http_proxy": proxy_url, "NO_PROXY": "", "no_proxy": ""}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--same-origin", action="store_true")
    parser.add_argument("--token-lifetime", type=int, default=3600)
    parsed = parser.parse_args()
    with OAuthServer(parsed.same_origin, parsed.token_lifetime) as running_server:
        print(running_server.url, flush=True)
        threading.Event().wait()
