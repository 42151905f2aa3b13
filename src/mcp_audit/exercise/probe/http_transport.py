"""Sends HTTP requests to the server within the budget, and emits an observation for each."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from mcp_audit import __version__
from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.response_reader import ResponseReader, convert_headers
from mcp_audit.exercise.probe.target import Target
from mcp_audit.observations.types import Request
from mcp_audit.rules.probing.intents import DISCOVERY, PLAIN
from mcp_audit.wire.challenge import parse_bearer_challenge

type HeaderOverrides = Mapping[str, str | None]  # a value of None removes the header


@dataclass(slots=True)
class OutgoingRequest:
    http_method: str
    url: httpx.URL
    headers: HeaderOverrides = field(default_factory=dict)
    payload: Any = None  # bytes, or a JSON value
    intent: str | None = PLAIN

    @property
    def request_ids(self) -> list[object]:
        messages = self.payload if type(self.payload) is list else [self.payload]
        return [message["id"] for message in messages if type(message) is dict and {"id", "method"} <= message.keys()]


class HttpTransport:
    """The connections and cookies of one client. Redirects are never followed."""

    def __init__(self, context: ProbeContext, target: Target | None = None) -> None:
        self._context = context
        # The audit distinguishes clients without a session ID by connection and User-Agent.
        self._name = f"probe {context.allocate_id()}"
        self._readers: list[ResponseReader] = []  # possibly still open
        self._target = target = target or context.target
        try:
            self._http_client = httpx.AsyncClient(
                verify=target.tls_context, trust_env=not target.is_loopback, timeout=None
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise UserError("the proxy that the environment names cannot be used: it needs an http:// URL") from error
        self._http_client.headers = httpx.Headers()

    async def send_request(self, outgoing_request: OutgoingRequest, timeout: float) -> ResponseReader:
        """Return a reader when the response head arrives. Resend once with a renewed token after a 401."""
        context = self._context
        token_source = None if "authorization" in outgoing_request.headers else context.token_source
        response = await self._send_within_budget(outgoing_request, timeout)
        if response.status != 401:
            return response
        if token_source is not None:
            await response.read(timeout)
            if await token_source.renew_after_rejection(response.authorization):
                return await self._send_within_budget(outgoing_request, timeout)
        elif not response.authorization and outgoing_request.intent in (PLAIN, DISCOVERY):
            has_header = "www-authenticate" in response.headers
            context.challenge = parse_bearer_challenge(response.headers) if has_header else {}
        return response

    async def _send_within_budget(self, outgoing_request: OutgoingRequest, timeout: float) -> ResponseReader:
        """After a 429, wait for Retry-After and resend."""
        budget, token_source = self._context.budget, self._context.token_source
        while True:
            await budget.admit_request(
                is_cleanup=outgoing_request.http_method == "DELETE" and outgoing_request.intent == PLAIN
            )
            if token_source is not None:
                await token_source.renew_if_expired()
            response = await self.send_once(outgoing_request, timeout)
            if response.status != 429:
                budget.throttle_count = 0
                return response
            await response.close()
            budget.record_throttle(response.headers.get("retry-after", ""))

    async def close_streams(self) -> None:
        while self._readers:
            await self._readers.pop().close("proxy")

    async def close(self) -> None:
        await self.close_streams()
        await self._http_client.aclose()

    async def send_once(self, outgoing_request: OutgoingRequest, timeout: float) -> ResponseReader:
        """Send `outgoing_request` outside the request budget, and without a retry."""
        context, request = self._context, self._build_request(outgoing_request)
        assert self._target.is_same_origin(request.url)
        response = ResponseReader(context, context.allocate_id(), outgoing_request.request_ids)
        response.authorization = request.headers.get("authorization", "")
        request_fields = request.method, str(request.url), convert_headers(request.headers), request.content
        context.emit_observation(
            Request, response.exchange_id, *request_fields, "", self._name, outgoing_request.intent
        )
        self._readers = [*(reader for reader in self._readers if reader.ended_by is None), response]
        try:
            async with asyncio.timeout(timeout):
                response.receive_head(await self._http_client.send(request, stream=True))
        except TimeoutError:
            response.error_message = f"no response arrived in {timeout:.0f} s"
            await response.close()
        except httpx.LocalProtocolError:
            response.error_message = "the server issued an ID that cannot be sent back in a header"
            await response.close("proxy")
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            response.error_message = _describe_connection_error(error)
            await response.close("unknown")
        return response

    def _build_request(self, outgoing_request: OutgoingRequest) -> httpx.Request:
        defaults = {"user-agent": f"mcp-audit/{__version__} ({self._name})", "accept-encoding": "gzip"}
        headers = {**defaults, **self._target.headers, **outgoing_request.headers}
        payload, jar = outgoing_request.payload, self._http_client.cookies.jar
        for cookie in list(jar):
            if not f"{cookie.name}{cookie.value}".isascii():  # httpx stores such a cookie, and then fails on it
                jar.clear(cookie.domain, cookie.path, cookie.name)
        request = self._http_client.build_request(
            outgoing_request.http_method,
            outgoing_request.url,
            headers=[(name.encode(), value.encode("latin-1")) for name, value in headers.items() if value is not None],
            content=payload if payload is None or type(payload) is bytes else json.dumps(payload).encode(),
        )
        if headers.get("cookie", "") is None:
            request.headers.pop("cookie", None)
        return request


def _describe_connection_error(error: BaseException) -> str:
    """Describe the root cause of `error`. Parser messages are omitted, because they quote the server's bytes."""
    if isinstance(error, httpx.RemoteProtocolError):
        return "the server closed the connection, or does not support HTTP/1.1"
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    if isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if reason := getattr(error, "verify_message", None):
        return f"its certificate was not accepted: {reason} (--ca FILE names a private authority)"
    return str(error) or "the connection failed"
