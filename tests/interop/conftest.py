from contextlib import ExitStack
from functools import cache

import pytest

from support.peers import get_peer_command, run_server


@pytest.fixture(scope="module")
def get_server_url():
    """Yield a function that returns the URL of a server such as "server.mjs 1.32", starting it on first use."""
    with ExitStack() as running:
        yield cache(lambda server: running.enter_context(run_server(*get_peer_command(server))))
