"""The facts about an exchange by which faults select it."""

from dataclasses import dataclass
from typing import Literal

from mcp_audit.protocol.request_classifier import Role

type FaultEndpoint = Literal["metadata", "register", "token"]


@dataclass(frozen=True, slots=True)
class TargetToken:
    """The bearer token of a request. Both IDs are pseudonyms."""

    id: str
    grant_id: str  # equal for a token and those that were observed to refresh it
    scopes: frozenset[str] = frozenset()  # as far as they are known
    metadata_url: str = ""  # `resource_metadata` in the server's latest 401
    challenge_scope: str = ""  # `scope` in that 401


@dataclass(frozen=True, slots=True)
class FaultTarget:
    exchange_id: int
    role: Role
    calls: tuple[tuple[str, object], ...]  # the method and `params.name` of each message, or of the resumed calls
    revision: str | None = None
    session_label: str = ""
    has_session_id: bool = False
    is_stdio: bool = False
    request_id: int | str | None = None  # of this call, where many calls share one exchange (stdio and HTTP+SSE)
    server_names: tuple[str, ...] = ()  # its name, and its URL
    token: TargetToken | None = None
    endpoint: FaultEndpoint | None = None  # for a request to an OAuth endpoint


@dataclass(frozen=True, slots=True)
class TargetResolution:
    """The result of the relay's one query to the audit."""

    target: FaultTarget | None  # None if the exchange is not known to be MCP or its OAuth
    is_known_server: bool = False  # its URL has served MCP before
    is_legacy_call: bool = False  # it is a call on HTTP+SSE, whose response arrives on another exchange
    response_target: FaultTarget | None = None  # that other exchange, if it is open
