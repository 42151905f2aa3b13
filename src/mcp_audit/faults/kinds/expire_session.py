from collections.abc import Iterator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.kinds.status import build_synthetic_response
from mcp_audit.faults.steps import Callback, CutStep, Step

SESSION_NOT_FOUND = build_synthetic_response(404, "Session not found")


class ExpireSession(Fault):
    """Respond with 404 to every later request of the session, as a restarted server does. An open response is cut."""

    kind = "expire-session"
    point = "request"
    supports_endpoint = False
    supports_stdio = False
    selects_session_delete = True

    def applies_to(self, context: FaultContext) -> bool:
        return context.target.has_session_id

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        yield context.record_firing()
        yield Callback(context.expire_session)
        yield from (CutStep("abort"),) if context.is_head_sent else SESSION_NOT_FOUND
