"""Profiles the calls that the command makes in the baseline run, and their responses."""

import re
from collections import Counter
from dataclasses import dataclass

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.extension_methods import SUBSCRIPTION_METHODS
from mcp_audit.protocol.model import Call, Event, Message, Server
from mcp_audit.protocol.oauth.model import ProtectedResource, Token
from mcp_audit.protocol.retries import is_awaited
from mcp_audit.protocol.revisions import LEGACY_SSE, STDIO
from mcp_audit.wire.headers import SESSION_ID_HEADER, SSE
from mcp_audit.wire.jsonrpc import REQUEST, RESPONSE_KINDS

TOOL_CALL = "tools/call"
_FAULT_VALUE_PATTERN = re.compile(r"[\w./:@-]{1,128}")
_MAX_NAMES = 1000
_NON_RESOURCE_SCOPES = frozenset({"openid", "offline_access"})  # these change what the authorization server issues


@dataclass(slots=True)
class CallProfile:
    """One completed call. Events are numbered from 1 per connection, like the fault key `after=`."""

    name: str  # the tool name, or else the method
    method: str
    selector: str  # the fault keys that select the call
    nth: int  # 1-based index among the calls that `selector` matches
    revision: str | None = None
    is_legacy_sse: bool = False  # HTTP+SSE: every response arrives on the GET stream
    is_stdio: bool = False  # each progress notification counts as an event
    has_session_id: bool = False
    is_streamed: bool = False  # the response is an event stream
    event_numbers: range = range(0)  # the events before the response
    first_event_with_id: int | None = None  # the first of `event_numbers` that has an ID
    has_intermediate_messages: bool = False  # an event in `event_numbers` has a message
    has_non_ascii: bool = False  # the response has a non-ASCII character
    response_event: int = 0  # the number of the event that has the response
    has_token: bool = False  # a bearer token
    is_token_endpoint_observed: bool = False  # the response that issued the token passed the proxy
    step_up_scope: str = ""  # the token's scopes and one more that the metadata lists, if there is one
    parallel_nth: int | None = None  # `nth` of the first call of `selector` that a later call overlapped

    @property
    def request_selector(self) -> str:
        return self.selector + f",nth={self.nth}" * (self.nth > 1)

    @property
    def response_selector(self) -> str:
        """The fault keys that select the exchange that carries the response."""
        return "stream=get" if self.is_legacy_sse else self.request_selector


class CallProfiler:
    """Collects in `calls`, for each tool and each other method, the call with the longest stream."""

    def __init__(self, audit: Audit) -> None:
        self._masker = audit.masker
        self._tokens = audit.oauth.tokens
        self._max_open_calls = audit.context.limits.open_calls
        self._call_counts: Counter[str] = Counter()
        self._open_profiles: dict[Call, CallProfile] = {}
        self.calls: dict[str, CallProfile] = {}
        audit.add_listener(on.message(sender=CLIENT, kind=REQUEST), self._on_request)
        audit.add_listener(on.event(role=("call", "initialize")), self._on_event)
        audit.add_listener(on.message(sender=SERVER, method="notifications/progress"), self._on_progress)
        audit.add_listener(on.message(sender=SERVER, kind=RESPONSE_KINDS), self._on_response)

    def _on_request(self, message: Message) -> None:
        method, tool = message.method, message.params.get("name")
        if message.call is None or not _FAULT_VALUE_PATTERN.fullmatch(method) or method in SUBSCRIPTION_METHODS:
            return
        selectors, name = [f"method={method}"], method
        if method == TOOL_CALL and type(tool) is str:
            name = self._masker.mask_text(tool)[:128]
            selectors += [f"tool={tool}"] * bool(name == tool and _FAULT_VALUE_PATTERN.fullmatch(tool))
        self._call_counts.update(
            key for key in selectors if key in self._call_counts or len(self._call_counts) < _MAX_NAMES
        )
        if (nth := self._call_counts[selectors[-1]]) and len(self._open_profiles) < self._max_open_calls:
            if (oldest := next((call for call in self._open_profiles if is_awaited(call)), None)) is not None:
                self._open_profiles[oldest].parallel_nth = self._open_profiles[oldest].nth
            self._open_profiles[message.call] = CallProfile(name, method, selectors[-1], nth)

    def _on_event(self, event: Event) -> None:
        frame, exchange = event.frame, event.exchange
        for call in exchange.calls:
            if (profile := self._open_profiles.get(call)) and not any(
                message.kind in RESPONSE_KINDS for message in event.messages
            ):
                profile.event_numbers = range(1, exchange.event_count + 1)
                profile.has_intermediate_messages |= bool(event.messages)
                profile.first_event_with_id = profile.first_event_with_id or (
                    exchange.event_count if frame.id else None
                )

    def _on_progress(self, message: Message) -> None:
        if message.call is None or (profile := self._open_profiles.get(message.call)) is None:
            return
        if message.session.transport == STDIO:
            profile.event_numbers = range(1, len(profile.event_numbers) + 2)
        elif message.session.transport == LEGACY_SSE:
            profile.event_numbers = range(
                profile.event_numbers.start or message.exchange.event_count, message.exchange.event_count + 1
            )

    def _on_response(self, message: Message) -> None:
        if message.call is None or (profile := self._open_profiles.pop(message.call, None)) is None:
            return
        exchange = message.call.exchange
        if exchange.status >= 300:
            return
        profile.revision, profile.is_legacy_sse = message.revision, exchange.session.transport == LEGACY_SSE
        profile.is_stdio = exchange.session.transport == STDIO
        profile.has_session_id = SESSION_ID_HEADER in exchange.request.headers
        profile.is_streamed, profile.response_event = (
            profile.is_legacy_sse or exchange.media == SSE,
            message.exchange.event_count,
        )
        profile.has_non_ascii = not message.raw.isascii() or b"\\u" in message.raw
        if (token := self._tokens.find_token(exchange.request)) is not None:
            profile.has_token, profile.is_token_endpoint_observed = True, token.login is not None
            profile.step_up_scope = _select_step_up_scope(token, exchange.server)
        longest = self.calls.get(profile.name)
        if longest is not None:
            longest.parallel_nth = profile.parallel_nth = longest.parallel_nth or profile.parallel_nth
        if len(profile.event_numbers) > len(longest.event_numbers) if longest else len(self.calls) < _MAX_NAMES:
            self.calls[profile.name] = profile


def _select_step_up_scope(token: Token, server: Server) -> str:
    """Return the scopes of `token` and a further one that the metadata lists, or "" if there is none."""
    authorization_server = token.login.authorization_server if token.login else None
    metadata = authorization_server.metadata if authorization_server else None
    listed_scopes = (
        *server.state(ProtectedResource).supported_scopes,
        *(metadata.supported_scopes if metadata else ()),
    )
    excluded_scopes = token.scopes | (token.requested_scopes or frozenset()) | _NON_RESOURCE_SCOPES
    for scope in listed_scopes:
        if scope not in excluded_scopes and _FAULT_VALUE_PATTERN.fullmatch(scope):
            kept_scopes = filter(_FAULT_VALUE_PATTERN.fullmatch, token.scopes - {"offline_access"})
            return " ".join([*sorted(kept_scopes), scope])
    return ""
