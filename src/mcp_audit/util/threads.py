"""Background threads."""

import threading
from collections.abc import Callable


def start_daemon_thread(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
