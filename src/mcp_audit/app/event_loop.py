"""The event loop and the signal handlers of the relay process."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from mcp_audit.util.gc_tuning import tune_gc

_OPEN_FILE_LIMITS = (65_536, 10_240)  # macOS may reject the first


def run_event_loop[T](main: Coroutine[Any, Any, T]) -> T:
    """Like asyncio.run, on uvloop where that exists."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def prepare_process() -> None:
    """Raise the limit of open files, of which each stream takes two, and tune the garbage collector."""
    tune_gc()
    if sys.platform != "win32":
        import resource

        for limit in _OPEN_FILE_LIMITS:
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 <= soft < limit:
                with suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (limit if hard < 0 else min(limit, hard), hard))


def add_signal_handlers(handler: Callable[[int], object]) -> None:
    """Call `handler` on the running loop with the number of each SIGINT, SIGTERM or SIGHUP."""
    loop = asyncio.get_running_loop()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    for number in numbers:
        if sys.platform == "win32":
            signal.signal(number, lambda received, _: loop.call_soon_threadsafe(handler, received))
        else:
            loop.add_signal_handler(number, handler, number)


def add_stdin_handler(handler: Callable[[], object]) -> None:
    """Call `handler` on the running loop at the first byte or EOF on stdin. Unlike SIGINT, this works on Windows."""
    loop = asyncio.get_running_loop()

    def wait_for_input() -> None:
        with suppress(OSError):
            os.read(0, 1)
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(handler)

    threading.Thread(target=wait_for_input, name="stdin", daemon=True).start()


def create_interrupt_future() -> asyncio.Future[None]:
    """Return a future that the first SIGINT, SIGTERM or SIGHUP cancels."""
    interrupted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    add_signal_handlers(lambda _: interrupted.cancel())
    return interrupted
