"""The argument with which the relay process starts an audit."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mcp_audit.config.limits import Limits

if TYPE_CHECKING:
    from mcp_audit.config.settings import Settings

# Called in the audit process with the Audit, before its first observation, and with a function that sends an event to
# the relay process. The async methods of the result can be called remotely.
type Extension = Callable[[Any, Callable[[Any], None]], object]


class AuditConfig(NamedTuple):
    settings: Settings | Callable[[], Settings]  # a function is called in the audit process
    output_format: str | None = "text"  # of the final report on standard output
    control_port: int | None = None  # names the control socket; None serves no control socket or dashboard
    stdio_program: str | None = None  # set by `mcp-audit stdio`
    stdio_started_at: float = 0.0
    extension: Extension | None = None
    is_quiet: bool = False  # nothing is logged
    checkpoint: bytes | None = None  # the state that a failed audit process saved


class RelayConfig(NamedTuple):
    """The settings that the relay half needs."""

    limits: Limits
    faults: list[str | dict[str, Any]]
    seed: int | None
    skips_when_full: bool
