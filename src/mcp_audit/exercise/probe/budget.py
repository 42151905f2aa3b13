"""The probe's limits on requests, bytes and failures, and the errors that skip a scenario or stop the probe."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

MAX_REQUESTS = 1000
MAX_RECEIVED_BYTES = 512 << 20
MAX_RESPONSE_BYTES = 64 << 20
MAX_RESPONSE_EVENTS = 20_000
MAX_FAILURES = 3  # PLAIN requests that got no response
MAX_CONSECUTIVE_THROTTLES = 5
MAX_PAUSE_SECONDS = 60.0
_MIN_PAUSE_SECONDS = 0.1


class SkipError(Exception):
    """A scenario does not apply to this server, or cannot continue. The message is the reason."""


class InconclusiveError(SkipError):
    """A scenario applies, but was skipped for lack of a response or of time. The probe cannot pass."""


class HaltError(Exception):
    """The probe must stop. The message is the reason."""


@dataclass(slots=True)
class Budget:
    timeout: float  # maximum idle time before a response, in seconds
    max_requests: int = MAX_REQUESTS
    request_count: int = 0
    received_bytes: int = 0
    failure_count: int = 0
    throttle_count: int = 0
    paused_until: float = 0.0
    halt_reason: str = ""

    def record_halt(self, reason: str) -> HaltError:
        self.halt_reason = self.halt_reason or reason
        return HaltError(self.halt_reason)

    async def admit_request(self, is_cleanup: bool) -> None:
        """Wait until a request may be sent. With `is_cleanup`, limits do not apply, but a pause after a 429 does."""
        while (pause_seconds := self.paused_until - time.monotonic()) > 0 and (is_cleanup or not self.halt_reason):
            await asyncio.sleep(pause_seconds)
        if is_cleanup:
            return
        self.request_count += 1
        if self.halt_reason or self.request_count > self.max_requests:
            raise self.record_halt(f"it reached its limit of {self.max_requests} requests")

    def record_received_bytes(self, size_bytes: int) -> None:
        self.received_bytes += size_bytes
        if self.received_bytes > MAX_RECEIVED_BYTES:
            self.record_halt(f"the server sent more than {MAX_RECEIVED_BYTES >> 20} MB")

    def record_failure(self, reason: str) -> InconclusiveError:
        self.failure_count += 1
        if self.failure_count >= MAX_FAILURES:
            self.record_halt(f"{MAX_FAILURES} ordinary requests failed; the last: {reason}")
        return InconclusiveError(reason)

    def record_throttle(self, retry_after: str) -> None:
        """After a 429, pause all requests as `retry_after` specifies. Raise HaltError beyond the limits."""
        self.throttle_count += self.paused_until <= time.monotonic()  # concurrent requests count once
        pause_seconds = _parse_retry_after(
            retry_after, default=min(2.0 ** (self.throttle_count - 1), MAX_PAUSE_SECONDS)
        )
        self.paused_until = max(self.paused_until, time.monotonic() + pause_seconds)
        if pause_seconds > MAX_PAUSE_SECONDS:
            raise self.record_halt(f"the server returned 429, and asked for a pause of {pause_seconds:.0f} s")
        if self.throttle_count > MAX_CONSECUTIVE_THROTTLES:
            raise self.record_halt(f"the server returned 429 again after {MAX_CONSECUTIVE_THROTTLES} pauses")


def _parse_retry_after(retry_after: str, default: float) -> float:
    with suppress(ValueError):
        return max(_MIN_PAUSE_SECONDS, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(_MIN_PAUSE_SECONDS, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return default
