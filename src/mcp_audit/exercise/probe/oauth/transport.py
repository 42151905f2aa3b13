"""Sends OAuth requests, and emits observations for them. They carry no header or cookie of the user."""

from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.http_transport import HeaderOverrides, HttpTransport, OutgoingRequest
from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.oauth.url_policy import quote_value, validate_url
from mcp_audit.rules.probing.intents import PLAIN
from mcp_audit.wire.headers import JSON
from mcp_audit.wire.jsonrpc import EMPTY_OBJECT, JsonObject, get_object_at, parse_with_depth_limit

_MAX_RESPONSE_BYTES = 1 << 20
_SECRET_FIELDS = ("access_token", "refresh_token", "id_token", "client_secret", "registration_access_token")


@dataclass(slots=True)
class JsonResponse:
    status: int = 0
    document: JsonObject = field(default_factory=dict)  # empty unless the body is a JSON object
    oauth_error: str = ""  # from `describe_oauth_error`

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300 and bool(self.document) and not self.oauth_error

    def describe_failure(self) -> str:
        if 300 <= self.status < 400:
            return f"HTTP {self.status}, a redirect that the probe does not follow"
        if self.oauth_error:
            return f"HTTP {self.status} with {self.oauth_error}"
        return f"HTTP {self.status}" + (" without a JSON object" if self.status < 300 else "")


def describe_oauth_error(context: ProbeContext, fields: JsonObject) -> str:
    """Quote the `error` and `error_description` in `fields`. Mask them first, because truncation can split a secret."""
    values = filter(None, [fields.get("error"), fields.get("error_description")])
    return "error " + ": ".join(quote_value(context.mask_text(str(value))) for value in values)


class OAuthTransport:
    """Each request has its own connection and cookie jar, because each URL may be on another origin."""

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    async def request_json(
        self,
        label: str,
        url: object,
        payload: bytes | JsonObject | None = None,
        headers: HeaderOverrides = EMPTY_OBJECT,
    ) -> JsonResponse:
        """GET `url`, or POST `payload` to it. Raise OAuthError, with `label`, if `url` is refused or unreachable."""
        context, result = self.context, JsonResponse()
        valid_url = validate_url(url, label, context.target)

        def parse_body(body: bytes) -> None:
            with suppress(ValueError):
                result.document = get_object_at(parse_with_depth_limit(body))
            for name in _SECRET_FIELDS:
                if type(secret := result.document.get(name)) is str:
                    context.register_secret(secret)

        transport = HttpTransport(context, context.target.create_anonymous_target(valid_url))
        # With an intent, a POST for which the audit has no OAuth route would be classified and recorded as MCP.
        http_method, intent = ("GET", PLAIN) if payload is None else ("POST", None)
        request = OutgoingRequest(http_method, valid_url, {"accept": JSON, **headers}, payload, intent)
        try:
            response = await transport.send_once(request, context.budget.timeout)
            response.max_bytes, response.on_body = _MAX_RESPONSE_BYTES, parse_body
            await response.read(context.budget.timeout)
        finally:
            await transport.close()
        if response.error_message:
            raise OAuthError(f"the request to {label} {format_url(valid_url)} failed: {response.error_message}")
        result.status = response.status
        if result.document.get("error"):
            result.oauth_error = describe_oauth_error(context, result.document)
        return result


def format_url(url: httpx.URL | str) -> str:
    """Quote `url` without its query, which may hold a credential."""
    return quote_value(str(url).partition("?")[0])
