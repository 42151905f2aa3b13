"""A real SDK server behind OAuth, with a small authorization server on the same TLS port."""

import base64
import hashlib
import secrets
import socket
import threading
from urllib.parse import urlencode

import trustme
import uvicorn
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse, RedirectResponse

from support.processes import wait_until


class ProtectedOrigin:
    """`secrets` lists every code, verifier, token and client secret that the server issued or received."""

    def __init__(self, directory):
        self.secrets, self._tokens, self._challenges = [], set(), {}
        self.ca, key, authority = directory / "ca.pem", directory / "key.pem", trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(key)
        listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"https://localhost:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/mcp"
        config = uvicorn.Config(self._create_app(), log_config=None, ssl_certfile=key, timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *exc_info):
        self._server.should_exit = True
        self._thread.join(5)

    def _create_secret(self):
        self.secrets.append(secrets.token_urlsafe(24))
        return self.secrets[-1]

    def issue_token(self):
        self._tokens.add(token := self._create_secret())
        return token

    async def verify_token(self, token):
        return AccessToken(token=token, client_id="client", scopes=["read"]) if token in self._tokens else None

    def _create_app(self):
        auth = AuthSettings(
            issuer_url=self.origin,
            resource_server_url=self.url,
            required_scopes=["read"],
            scopes_supported=["read"],
            validate_token_resource=False,
        )
        server = MCPServer("protected", version="1", token_verifier=self, auth=auth, log_level="CRITICAL")

        @server.tool()
        def whoami() -> str:
            return "alice"

        @server.custom_route("/.well-known/oauth-authorization-server", ["GET"])
        async def get_metadata(request):
            endpoints = {"authorization": "authorize", "token": "token", "registration": "register"}
            return JSONResponse(
                {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in endpoints.items()}
                | {"issuer": self.origin, "response_types_supported": ["code"]}
                | {"code_challenge_methods_supported": ["S256"]}
            )

        @server.custom_route("/register", ["POST"])
        async def register_client(request):
            issued = {"client_id": "client", "client_secret": self._create_secret()}
            method = {"token_endpoint_auth_method": "client_secret_post"}
            return JSONResponse(await request.json() | issued | method, 201)

        @server.custom_route("/authorize", ["GET"])
        async def authorize(request):
            query, code = request.query_params, self._create_secret()
            self._challenges[code] = query["code_challenge"]
            return RedirectResponse(f"{query['redirect_uri']}?{urlencode({'code': code, 'state': query['state']})}")

        @server.custom_route("/token", ["POST"])
        async def exchange_code(request):
            form = await request.form()
            self.secrets.append(form["code_verifier"])
            digest = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            if self._challenges.pop(form["code"], None) != digest.decode().rstrip("=") or form["resource"] != self.url:
                return JSONResponse({"error": "invalid_grant"}, 400)
            return JSONResponse(
                {"access_token": self.issue_token(), "refresh_token": self._create_secret(), "token_type": "Bearer"}
            )

        return server.streamable_http_app(json_response=True)
