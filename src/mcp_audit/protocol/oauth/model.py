"""The OAuth state that the tracker writes and rules read. Each secret in it is a pseudonym."""

from dataclasses import dataclass, field
from typing import Literal

from mcp_audit.observations.types import TokenClaims
from mcp_audit.protocol.model import Exchange, Server, Session, Stream
from mcp_audit.wire.jsonrpc import JsonObject

type Endpoint = Literal["resource-metadata", "server-metadata", "register", "authorize", "callback", "token"]
type StepName = Endpoint | Literal["challenge", "refresh", "mcp-request"]
type LoginKind = Literal["login", "refresh", "step-up"]
type LoginStatus = Literal["completed", "failed", "incomplete"]

MAX_VALUE_CHARS = 2000  # a longer value from traffic is not stored
_MAX_STEPS = 24


@dataclass(slots=True)
class ProtectedResource:
    """The OAuth state of one MCP server: `server.state(ProtectedResource)`."""

    identifier: str = ""  # `resource` in its metadata
    issuers: tuple[str, ...] = ()  # `authorization_servers` in its metadata
    supported_scopes: tuple[str, ...] = ()  # `scopes_supported` in its metadata
    metadata_url: str = ""  # `resource_metadata` in its own latest 401
    challenge_scope: str = ""  # `scope` in that 401
    challenged_methods: set[str] = field(default_factory=set)  # method labels that got 401 from the server
    revision: str | None = None  # of the latest challenged request


@dataclass(slots=True, eq=False)
class AuthorizationServer:
    issuer: str  # as the resource metadata lists it
    is_listed: bool  # False: the origin of the MCP server, which is the default of 2025-03-26
    servers: list[Server] = field(default_factory=list)  # the latest MCP servers that lead to it
    missing_urls: set[str] = field(default_factory=set)  # well-known URLs that returned 404
    metadata: ServerMetadata | None = None
    has_client: bool = False  # it has received an authorization or token request


@dataclass(frozen=True, slots=True)
class ServerMetadata:
    """The fields of an authorization server metadata document that rules need."""

    issuer: str
    has_pkce: bool
    has_iss_parameter: bool
    has_registration: bool  # dynamic registration or client ID metadata documents
    supported_scopes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Client:
    """A dynamically registered client."""

    redirect_uris: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Challenge:
    url: str  # of the rejected request, without the query
    metadata_url: str
    scopes: frozenset[str]
    user_agent: str
    token: Token | None  # the rejected token
    is_injected: bool  # a fault sent it


@dataclass(frozen=True, slots=True)
class Step:
    t: float
    name: StepName
    exchange_id: int
    url: str  # without the query
    status: int  # as delivered to the client; 0 without a response
    error: str = ""  # the server's error code and description
    is_failed: bool = False


@dataclass(slots=True, eq=False)
class Login:
    """One attempt of a client to get a token for one MCP server, up to the first response to that token."""

    session: Session  # a placeholder, which holds the login's exchanges
    stream: Stream  # a placeholder, which is the login's lane in the timeline
    address: str
    revision: str | None
    kind: LoginKind = "login"
    challenge: Challenge | None = None
    steps: list[Step] = field(default_factory=list)
    authorization_server: AuthorizationServer | None = None
    metadata: ServerMetadata | None = None  # if it was fetched during this login
    authorization: dict[str, str] | None = None  # the parameters of the authorization request
    authorization_response: dict[str, str] | None = None
    token: Token | None = None  # the access token that it obtained
    is_completed: bool = False  # the MCP server accepted a new token
    is_listed: bool = False  # it is in the report
    is_ambiguous: bool = False  # its steps may be another client's, or some were not observed
    is_faulted: bool = False  # a fault acted on one of its OAuth exchanges
    violated_rule_ids: frozenset[str] = frozenset()  # by its finished OAuth exchanges

    @property
    def server(self) -> Server:
        return self.session.server

    @property
    def is_open(self) -> bool:
        """Whether it has no token yet."""
        return self.token is None and not self.is_completed

    @property
    def status(self) -> LoginStatus:
        if self.is_completed:
            return "completed"
        return "failed" if self.steps and self.steps[-1].is_failed else "incomplete"

    def has_step(self, *names: StepName) -> bool:
        return any(step.name in names for step in self.steps)

    def add_step(self, step: Step) -> None:
        """Append `step`. Beyond _MAX_STEPS, it replaces the last step."""
        self.steps[_MAX_STEPS - 1 :] = [step]


@dataclass(slots=True, eq=False)
class Token:
    """An access token. The fields about its issuance are empty if the token response was not observed."""

    pseudonym: str
    claims: TokenClaims | None = None  # if it is a JWT
    login: Login | None = None
    issued_at: float = 0.0
    expires_at: float | None = None
    resource: str = ""  # as in the token request
    requested_scopes: frozenset[str] | None = None
    granted_scopes: frozenset[str] | None = None  # if the token response has `scope`
    grant_type: str = ""
    grant_id: str = ""  # if a refresh issued it: the pseudonym of the oldest known token of the same authorization
    first_sent_at: float = 0.0
    is_bearer: bool = True
    first_server: Server | None = None  # the first MCP server that received it
    rejection: Login | None = None  # the login that its first 401 began
    rejected_at: float = 0.0
    resend_count: int = 0  # requests that began after `rejected_at`, since the last OAuth request

    @property
    def scopes(self) -> frozenset[str]:
        """The granted scopes, as far as they are known."""
        claimed_scopes = frozenset(self.claims.scope.split()) if self.claims else None
        return self.granted_scopes or claimed_scopes or self.requested_scopes or frozenset()


@dataclass(slots=True, eq=False)
class RefreshToken:
    access_token: Token  # the one that was issued with it
    success_count: int = 0
    pending_count: int = 0  # requests in progress
    rotated_at: float | None = None  # when a response first replaced it
    is_response_lost: bool = False  # the client may have missed a response to it


@dataclass(slots=True, eq=False, kw_only=True)
class OAuthExchange(Exchange):
    """A request to an OAuth endpoint. Its request, head and body are masked."""

    endpoint: Endpoint
    login: Login
    parameters: dict[str, str]  # from the query and a form body; repeated values are joined with a space
    authorization_server: AuthorizationServer | None = None
    document: JsonObject | None = None  # the response body as sent, if it is a complete JSON object
    client: Client | None = None
    refresh_token: RefreshToken | None = None
    is_concurrent: bool = False  # another request with `refresh_token` was in progress when it began
    oauth_error: str = ""  # the error code and description, as sent

    @property
    def grant_type(self) -> str:
        return self.parameters.get("grant_type", "")


@dataclass(slots=True, eq=False)
class TokenUse:
    """A request in which `token` was sent or, for the outcome "omitted", was expected."""

    exchange: Exchange
    token: Token
    revision: str | None
    detail: str = ""  # "misplaced": the header name. "forwarded": the receiving origin


@dataclass(slots=True, eq=False)
class LoginUpdate:
    """`exchange` added a step to `login`. It is an MCP exchange for the steps "challenge" and "mcp-request"."""

    login: Login
    step: Step
    exchange: Exchange
    new_steps: tuple[Step, ...]  # for the report: none until the login is listed, and then all steps so far
