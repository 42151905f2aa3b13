"""Requests tokens from a token endpoint, and renews the access token of the probe's target."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_token_request

from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.oauth.transport import OAuthTransport
from mcp_audit.exercise.probe.oauth.url_policy import quote_value

_MAX_EXPIRY_MARGIN_SECONDS = 30.0
_MAX_RENEWALS_AFTER_REJECTION = 5


@dataclass(slots=True, repr=False)
class TokenClient:
    """Implements `TokenSource`. The access token is stored in the headers of the target, for its origin only."""

    transport: OAuthTransport
    token_endpoint: str
    client_auth: ClientAuth
    resource: str
    scope: str
    _refresh_token: str = ""
    _uses_client_credentials: bool = False
    _renew_at: float = math.inf
    _rejection_count: int = 0
    _renewal: asyncio.Task[None] | None = None

    async def request_token(self, grant_type: str, **parameters: str) -> None:
        """Run one token request and store its tokens. Raise OAuthError if it fails."""
        context, requested_at = self.transport.context, time.monotonic()
        body = prepare_token_request(grant_type, resource=self.resource, **parameters)
        _, headers, body = self.client_auth.prepare(
            "POST", self.token_endpoint, {"content-type": "application/x-www-form-urlencoded"}, body
        )
        response = await self.transport.request_json("token_endpoint", self.token_endpoint, body.encode(), headers)
        if not response.is_success:
            raise OAuthError(f"the {grant_type} token request got {response.describe_failure()}")
        document = response.document
        token, token_type = document.get("access_token"), document.get("token_type", "Bearer")
        if type(token) is not str or not (token and token.isascii() and token.isprintable() and token == token.strip()):
            raise OAuthError("the token response has no access_token that can be sent in a header")
        if str(token_type).lower() != "bearer":
            raise OAuthError(f"the token response has token_type {quote_value(token_type)}, not Bearer")
        context.target.headers["authorization"] = f"Bearer {token}"
        if type(refresh_token := document.get("refresh_token")) is str and refresh_token:
            self._refresh_token = refresh_token
        self._uses_client_credentials = grant_type == "client_credentials"
        self._renew_at = math.inf
        with suppress(TypeError, ValueError, OverflowError):
            if (lifetime := float(document.get("expires_in", 0))) > 0:
                margin = min(lifetime / 4, _MAX_EXPIRY_MARGIN_SECONDS) if self._can_renew else 0
                self._renew_at = requested_at + lifetime - margin

    async def renew_if_expired(self) -> None:
        if self._renewal is not None or time.monotonic() >= self._renew_at:
            await self._renew_once()

    async def renew_after_rejection(self, authorization: str) -> bool:
        headers = self.transport.context.target.headers
        if self._renewal is None and authorization == headers["authorization"]:
            if not self._can_renew or self._rejection_count >= _MAX_RENEWALS_AFTER_REJECTION:
                return False
            self._rejection_count += 1
            await self._renew_once()
        await self.renew_if_expired()
        return authorization != headers["authorization"]

    @property
    def _can_renew(self) -> bool:
        return self._uses_client_credentials or bool(self._refresh_token)

    async def _renew_once(self) -> None:
        """Share one renewal among concurrent requests, and shield it: a rotating refresh token is valid only once."""
        if self._renewal is None:
            self._renewal = asyncio.create_task(self._renew())
        await asyncio.shield(self._renewal)

    async def _renew(self) -> None:
        try:
            if self._uses_client_credentials:
                await self.request_token("client_credentials", scope=self.scope)
            elif self._refresh_token:
                await self.request_token("refresh_token", refresh_token=self._refresh_token)
            else:
                raise OAuthError("it expired, and no refresh token was issued")
        except OAuthError as error:
            self._refresh_token, self._uses_client_credentials, self._renew_at = "", False, math.inf
            self.transport.context.budget.record_halt(f"the access token could not be renewed: {error}")
        finally:
            self._renewal = None
