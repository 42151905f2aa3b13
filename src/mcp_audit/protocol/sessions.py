"""Maps each request to its server and session."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urljoin, urlsplit

from mcp_audit.observations.types import Request
from mcp_audit.privacy.pseudonyms import MIN_LONG_SECRET_CHARS
from mcp_audit.protocol.context import Context
from mcp_audit.protocol.model import Call, Server, Session
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE, Transport
from mcp_audit.util.bounded_cache import BoundedCache
from mcp_audit.wire.headers import SESSION_ID_HEADER, VERSION_HEADER

_MAX_SERVERS = 2000
# The session parameter of HTTP+SSE: the only identifier if the `endpoint` event was not observed.
_LEGACY_QUERY = re.compile(r"[?&]session[-_]?id=", re.IGNORECASE)


@dataclass(slots=True)
class _ClientGroup:
    """The clients of one server that share an address, credentials and a User-Agent."""

    live_sessions: list[Session] = field(default_factory=list)  # the latest few that made a handshake
    fallback_session: Session | None = None  # for requests that could be from any of them
    stateless_session: Session | None = None


class SessionRegistry:
    def __init__(self, context: Context, close_call: Callable[[Call], None]) -> None:
        self._context, self._close_call = context, close_call
        capacity = context.limits.sessions
        self._servers: BoundedCache[Server] = BoundedCache(_MAX_SERVERS)
        self._origins: BoundedCache[Server] = BoundedCache(_MAX_SERVERS)
        self._by_id: BoundedCache[Session] = BoundedCache(capacity, self._try_evict_session)
        self._by_endpoint: BoundedCache[Session] = BoundedCache(capacity, self._try_evict_session)
        self._by_connection: BoundedCache[Session] = BoundedCache(capacity // 4)
        self._client_groups: BoundedCache[_ClientGroup] = BoundedCache(capacity // 4)
        self.session_count = 0
        self.has_endpoints = False

    def find_server(self, url: str) -> Server | None:
        return self._servers.get_and_touch(url.partition("?")[0].rstrip("/"))

    def list_servers(self) -> list[Server]:
        return sorted(self._servers.values(), key=lambda server: server.id)

    def find_server_by_origin(self, url: str) -> Server | None:
        return self._origins.get(urlsplit(url).netloc)

    def get_or_create_server(self, url: str) -> Server:
        server = self.find_server(url)
        if server is None:
            server = Server(self._context.next_id(), url.partition("?")[0])
            self._servers.put(server.url.rstrip("/"), server)
            self._origins.put(urlsplit(url).netloc, server)
        return server

    def create_session(
        self, server: Server, transport: Transport, *, has_single_client: bool = False, is_complete: bool = False
    ) -> Session:
        self.session_count += 1
        server.has_session = True
        return Session(
            self._context.next_id(),
            server,
            transport,
            self._context.now,
            has_single_client=has_single_client,
            whole=is_complete,
        )

    def create_placeholder(self, server: Server) -> Session:
        """Return a placeholder session for a request to `server` that belongs to no session."""
        return Session(self._context.next_id(), server, HTTP, self._context.now)

    def list_sessions(self) -> list[Session]:
        return self._by_id.values()

    def restart_tracking(self) -> None:
        """After an unobserved period, mark all sessions as incomplete, and match requests by session ID only."""
        for session in (*self._by_id.values(), *self._by_endpoint.values()):
            session.whole = False
        capacity = self._context.limits.sessions // 4
        self._by_connection, self._client_groups = BoundedCache(capacity), BoundedCache(capacity)

    def mark_gap(self) -> None:
        """Record that traffic of any session may be unaudited at the current time."""
        for session in (*self._by_id.values(), *self._by_endpoint.values()):
            session.last_gap_at = session.server.last_gap_at = self._context.now

    def get_by_id(self, request: Request, session_id: str) -> Session | None:
        """Return the tracked session that has `session_id`, or None."""
        return self._by_id.get_and_touch(
            session_id
            if len(session_id) >= MIN_LONG_SECRET_CHARS
            else self._make_server_scoped_key(request, session_id)
        )

    def create_midstream(self, request: Request, session_id: str) -> Session:
        """Create the session for `session_id`, which began before the audit."""
        session = self.create_session(self.get_or_create_server(request.url), HTTP, has_single_client=True)
        self._assign_id(session, request, session_id)
        return session

    def create_for_handshake(self, request: Request) -> Session:
        """Create the session that the `initialize` in `request` begins."""
        session = self.create_session(
            self.get_or_create_server(request.url), HTTP, has_single_client=True, is_complete=True
        )
        if request.connection:
            self._by_connection.put((session.server.id, request.connection), session)
        group = self._get_client_group(request)
        group.live_sessions = [*(other for other in group.live_sessions[-3:] if not other.is_ended), session]
        return session

    def accept_handshake(self, session: Session, request: Request, session_id: str | None) -> None:
        """Record that the server accepted the handshake of `session`. `session_id` is None if it issued no ID."""
        if session_id is None:
            concurrent_sessions = [
                other
                for other in self._get_client_group(request).live_sessions
                if other.id is None and not other.is_ended
            ]
            if len(concurrent_sessions) > 1:  # from here on, a connection pool or a gateway may mix their requests
                for other in concurrent_sessions:
                    other.has_single_client = other.whole = False
            return
        session.server.has_issued_session_id = True
        if (earlier := self.get_by_id(request, session_id)) is not None:
            session.is_id_reissued = (
                request.headers.get(SESSION_ID_HEADER) != session_id and earlier.negotiated_at is not None
            )
            session.has_single_client = session.whole = False
        self._assign_id(session, request, session_id)

    def infer_session(self, request: Request) -> Session:
        """Return the most likely session for `request`, which has no session ID."""
        group, server = self._get_client_group(request), self.get_or_create_server(request.url)
        session = self._by_connection.get_and_touch((server.id, request.connection))
        if session is not None and not session.is_ended:
            return session
        live_sessions = [session for session in group.live_sessions if not session.is_ended]
        if len(live_sessions) == 1:
            return live_sessions[0]
        if group.fallback_session is None:
            group.fallback_session = self.create_session(server, HTTP)
        return group.fallback_session

    def has_streamable_http_session(self, request: Request) -> bool:
        """Return whether `request`, without a session ID, continues Streamable HTTP and so cannot open HTTP+SSE."""
        if self.find_server(request.url) is None:
            return False
        return VERSION_HEADER in request.headers or any(
            not session.is_ended for session in self._get_client_group(request).live_sessions
        )

    def has_negotiated(self, request: Request, version: str) -> bool:
        """Return whether the client group of `request` has a live session whose handshake returned `version`."""
        return any(
            session.version == version and not session.is_ended
            for session in self._get_client_group(request).live_sessions
        )

    def get_stateless_session(self, request: Request) -> Session:
        """Return the session that groups the 2026-07-28 requests of the client group of `request`."""
        group = self._get_client_group(request)
        if group.stateless_session is None:
            group.stateless_session = self.create_session(self.get_or_create_server(request.url), HTTP)
        return group.stateless_session

    def register_endpoint(self, session: Session, base_url: str, endpoint: str) -> None:
        """Record `endpoint`, relative to `base_url`, as the POST URL of the HTTP+SSE `session`."""
        try:
            session.endpoint = _get_path_and_query(urljoin(base_url, endpoint))
        except ValueError:
            return
        key = urlsplit(base_url).netloc, session.endpoint
        if (other := self._by_endpoint.get(key)) is not None and not other.is_ended:  # one URL for all its clients
            other.has_single_client = other.whole = session.has_single_client = session.whole = False
        self._by_endpoint.put(key, session)
        self.has_endpoints = True

    def get_by_endpoint(self, request: Request) -> Session | None:
        """Return the HTTP+SSE session whose endpoint is the URL of `request`."""
        return self._by_endpoint.get_and_touch((urlsplit(request.url).netloc, _get_path_and_query(request.url)))

    def create_midstream_legacy(self, request: Request) -> Session | None:
        """Create a session if `request` has an HTTP+SSE URL whose `endpoint` event was not observed."""
        if not _LEGACY_QUERY.search(request.url):
            return None
        session = self.create_session(self.get_or_create_server(request.url), LEGACY_SSE, has_single_client=True)
        self.register_endpoint(session, request.url, request.url)
        return session

    def _assign_id(self, session: Session, request: Request, session_id: str) -> None:
        session.id = session_id
        self._by_id.put(
            session_id
            if len(session_id) >= MIN_LONG_SECRET_CHARS
            else self._make_server_scoped_key(request, session_id),
            session,
        )

    def _make_server_scoped_key(self, request: Request, session_id: str) -> tuple[int, str]:
        return self.get_or_create_server(request.url).id, session_id

    def _get_client_group(self, request: Request) -> _ClientGroup:
        headers = request.headers
        key = hash((request.url, request.address, headers.get("authorization"), headers.get("user-agent")))
        group = self._client_groups.get_and_touch(key)
        if group is None:
            self._client_groups.put(key, group := _ClientGroup())
        return group

    def _try_evict_session(self, session: Session) -> bool:
        """Evict `session` and return True, unless a call is waiting or its standalone stream is open."""
        calls = list(session.calls.values())
        if (session.standalone_stream and session.standalone_stream.connection) or not all(
            call.is_abandoned for call in calls
        ):
            return False
        for call in calls:
            self._close_call(call)
        session.release_state()
        return True


def _get_path_and_query(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.path}?{parts.query}"
