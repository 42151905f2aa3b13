"""Applies `limits.in_flight_bytes` to what the relay cannot measure: decompressed bodies and multi-line events."""

from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import Gap
from mcp_audit.util.memory_budget import UNTRACKED_MAX_BYTES
from mcp_audit.wire.unaudited import UnauditedReason


def enforce_reassembly_limit(audit: Audit) -> None:
    """Stop auditing the newest large responses until the others fit. The Gap is recorded, so `check` agrees."""
    total_bytes = 0
    for exchange_id, active in list(audit.tracker.http.active_exchanges.items()):
        if (size_bytes := active.buffered_bytes) > UNTRACKED_MAX_BYTES:
            if total_bytes > audit.context.limits.in_flight_bytes:
                audit.feed(Gap(audit.context.now, exchange_id, UnauditedReason.IN_FLIGHT_LIMIT.value))
            total_bytes += size_bytes
