"""The `mcp_audit` fixture. pytest imports this in every run, so other modules are imported on first use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mcp_audit.pytest_plugin.proxy import AuditProxy


@pytest.fixture
def mcp_audit() -> Iterator[Callable[..., AuditProxy]]:
    """`mcp_audit(server_url, *options, faults=())` starts an auditing proxy. Give your client its `url`."""
    from mcp_audit.pytest_plugin.proxy import AuditProxy

    def start_proxy(server_url: str | Path, *options: object, faults: str | Iterable[str] = ()) -> AuditProxy:
        __tracebackhide__ = True
        return exit_stack.enter_context(AuditProxy(server_url, *options, faults=faults))

    with ExitStack() as exit_stack:
        yield start_proxy
