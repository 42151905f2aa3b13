"""Groups challenges and OAuth exchanges into logins."""

from collections import deque
from collections.abc import Sequence

from mcp_audit.observations.types import Request
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.model import Exchange, Server, Session, Stream
from mcp_audit.protocol.oauth.model import Challenge, Login, LoginUpdate, ProtectedResource, Step, StepName
from mcp_audit.protocol.revisions import HTTP, get_known_revision
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.headers import VERSION_HEADER

MAX_LISTED_LOGINS = 100
_MAX_CLIENTS = 1000
_LOGIN_TIMEOUT_SECONDS = 600  # without a step; a later request begins another login


class LoginRegistry:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._latest_logins: BoundedCache[Login] = BoundedCache(_MAX_CLIENTS)  # by server ID and client address
        self.listed_logins: deque[Login] = deque()  # oldest first
        self.omitted_count = 0

    def get_latest(self, server: Server, address: str) -> Login | None:
        return self._latest_logins.get((server.id, address))

    def find_open(self, servers: Sequence[Server], address: str) -> Login | None:
        """Return the most recently active login without a token from `address` to one of `servers`."""
        logins = [login for server in servers if (login := self.get_latest(server, address)) and self._is_active(login)]
        for login in logins:
            login.is_ambiguous |= len(logins) > 1
        return max(logins, key=lambda login: login.session.active_at, default=None)

    def create_login(self, server: Server, request: Request, revision: str | None = None) -> Login:
        context = self._context
        session = Session(context.next_id(), server, HTTP, context.now, active_at=context.now)
        header_version = get_known_revision(request.headers.get(VERSION_HEADER, ""))
        revision = revision or server.state(ProtectedResource).revision or header_version
        login = Login(session, Stream(context.next_id(), session, "unknown"), request.address, revision)
        self._latest_logins.put((server.id, request.address), login)
        return login

    def add_challenge(self, exchange: Exchange, challenge: Challenge, revision: str | None) -> Login:
        """Return the login that `challenge` begins, or the login in progress if it repeats that login's challenge."""
        previous = self.find_open([exchange.server], exchange.request.address)
        if previous and previous.challenge is None and not previous.has_step("authorize", "token", "refresh"):
            previous.challenge, previous.revision = challenge, revision or previous.revision
            return previous  # discovery preceded the first MCP request
        if previous and previous.challenge and previous.status != "failed":
            first = previous.challenge
            if first.user_agent == challenge.user_agent and first.token is challenge.token:
                if first.scopes == challenge.scopes:
                    return previous
                previous.is_ambiguous = True
        login = self.create_login(exchange.server, exchange.request, revision)
        login.challenge = challenge
        if previous and previous.status != "failed":
            previous.is_ambiguous = login.is_ambiguous = True
        return login

    def add_step(
        self, login: Login, exchange: Exchange, name: StepName, error: str = "", *, is_failed: bool = False
    ) -> None:
        head = exchange.delivered_head or exchange.head
        url = exchange.request.url.partition("?")[0]
        step = Step(exchange.request.t, name, exchange.id, url, head.status if head else 0, error, is_failed)
        login.add_step(step)
        login.session.active_at = self._context.now
        new_steps: tuple[Step, ...] = (step,) if login.is_listed else ()
        if not login.is_listed and _should_list(login):
            self._list_login(login)
            new_steps = tuple(login.steps)
        self._context.emit(("login_step", login.revision, HTTP, name), LoginUpdate(login, step, exchange, new_steps))

    def mark_gap(self) -> None:
        for login in self._latest_logins.values():
            login.is_ambiguous = True

    def _is_active(self, login: Login) -> bool:
        return login.is_open and self._context.now - login.session.active_at < _LOGIN_TIMEOUT_SECONDS

    def _list_login(self, login: Login) -> None:
        """Add `login` to the report. When that is full, evict the oldest completed login, or else the oldest."""
        logins, login.is_listed = self.listed_logins, True
        if len(logins) >= MAX_LISTED_LOGINS:
            logins.remove(next((other for other in logins if other.is_completed), logins[0]))
            self.omitted_count += 1
        logins.append(login)


def _should_list(login: Login) -> bool:
    """Return False if nothing shows that the server uses OAuth, or if another login already ends in the challenge."""
    if any(step.name not in ("challenge", "mcp-request") for step in login.steps):
        return True
    if (challenge := login.challenge) is None:
        return False
    if (issuing_login := challenge.token and challenge.token.login) and not issuing_login.is_completed:
        return login.is_completed
    return bool(challenge.metadata_url or login.server.state(ProtectedResource).issuers)
