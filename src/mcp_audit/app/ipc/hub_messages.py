"""The messages between a stdio wrapper and the StdioHub. They travel in frames, mixed with observations.

They are plain classes, which MessagePack rejects, so that `write_frame` pickles them.
"""

from typing import Any

HEARTBEAT_SECONDS = 0.5  # the interval of the hub's heartbeats to a wrapper whose stdout it intercepts


class Attach:
    """The first message of a wrapper."""

    def __init__(self, server_name: str, server_pid: int, t: float, epoch_offset: float) -> None:
        self.server_name, self.server_pid = server_name, server_pid
        self.t, self.epoch_offset = t, epoch_offset


class Detach:
    """The last message of a wrapper that continues without the hub, because the heartbeats stopped."""


class MethodCall:
    """To the hub: a call of an Interceptor method. To the wrapper: a call of a HubClient method."""

    def __init__(self, method: str, arguments: tuple[Any, ...]) -> None:
        self.method, self.arguments = method, arguments
