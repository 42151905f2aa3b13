"""Remote procedure calls between the two processes. They share the queue of the observations, so order is kept."""

import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

from mcp_audit.errors import UserError


class PeerUnavailableError(UserError):
    """The other process has exited."""


class RpcRequest:
    def __init__(self, id: int | None, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.id, self.method, self.arguments, self.keywords = id, method, arguments, keywords


class RpcResponse:
    def __init__(self, id: int, result: Any, error: UserError | None = None) -> None:
        self.id, self.result, self.error = id, result, error


class RpcEndpoint:
    """One end of the channel. It is thread-safe if `send` is."""

    def __init__(self, send: Callable[[RpcRequest | RpcResponse], None]) -> None:
        self._send = send
        self._request_ids = count(1)
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._disconnect_reason: str | None = None

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """Send a request. The future raises the UserError of the method, or PeerUnavailableError."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._disconnect_reason is not None:
                future.set_exception(PeerUnavailableError(self._disconnect_reason))
                return future
            self._pending[request_id := next(self._request_ids)] = future
        self._send(RpcRequest(request_id, method, arguments, keywords))
        return future

    def notify(self, method: str, /, *arguments: Any, **keywords: Any) -> None:
        """Send a request that gets no response."""
        if self._disconnect_reason is None:
            self._send(RpcRequest(None, method, arguments, keywords))

    def create_proxy(self) -> Any:
        """Return an object whose async methods run in the other process. Annotate it with the remote class."""
        return _RemoteObject(self)

    def handle_response(self, response: RpcResponse) -> None:
        if (future := self._pending.pop(response.id, None)) is not None:
            future.set_exception(response.error) if response.error else future.set_result(response.result)

    def send_response(self, request: RpcRequest, get_result: Callable[[], Any]) -> None:
        """Call `get_result`, and send its value or its exception."""
        result, error = None, None
        try:
            result = get_result()
        except UserError as raised:
            error = raised
        except Exception as raised:  # its text may quote traffic
            error = UserError(f"internal error in {request.method}: {type(raised).__name__}")
        if request.id is not None:
            self._send(RpcResponse(request.id, result, error))

    def disconnect(self, reason: str) -> None:
        """Fail every pending and future call with `reason`."""
        with self._lock:
            pending, self._pending, self._disconnect_reason = self._pending, {}, reason
        for future in pending.values():
            future.set_exception(PeerUnavailableError(reason))

    def reconnect(self) -> None:
        self._disconnect_reason = None


class _RemoteObject:
    def __init__(self, endpoint: RpcEndpoint) -> None:
        self._endpoint = endpoint

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        return partial(self._call_method, method)

    async def _call_method(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        import asyncio  # `mcp-audit stdio` starts without it

        return await asyncio.wrap_future(self._endpoint.call(method, *arguments, **keywords))
