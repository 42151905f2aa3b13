"""The access tokens that `expire-token` and `require-scope` keep rejecting after they have fired."""

from mcp_audit.faults.armed_fault import ArmedFault
from mcp_audit.faults.kinds.require_scope import RequireScope
from mcp_audit.faults.target import FaultTarget, TargetToken
from mcp_audit.util.bounded_cache import BoundedCache


class RejectedTokens:
    def __init__(self, capacity: int) -> None:
        self.is_empty = True
        self._expired_tokens: BoundedCache[ArmedFault] = BoundedCache(capacity)  # by token ID
        # By grant ID, because a refresh adds no scope (RFC 6749, section 6). Each fault has the token that it rejected.
        self._insufficient_grants: BoundedCache[dict[ArmedFault, TargetToken]] = BoundedCache(capacity)

    def add_token(self, token: TargetToken, armed_fault: ArmedFault) -> None:
        self.is_empty = False
        if isinstance(armed_fault.fault, RequireScope):
            rejections = self._insufficient_grants.get_and_touch(token.grant_id) or {}
            self._insufficient_grants.put(token.grant_id, rejections | {armed_fault: token})
        else:
            self._expired_tokens.put(token.id, armed_fault)

    def find_fault(self, target: FaultTarget) -> ArmedFault | None:
        """Return the fault that rejects the token of `target`, if any."""
        if (token := target.token) is None:
            return None
        if (expiry := self._expired_tokens.get_and_touch(token.id)) and expiry.selects_server(target):
            return expiry
        for armed, rejected_token in (self._insufficient_grants.get_and_touch(token.grant_id) or {}).items():
            assert isinstance(armed.fault, RequireScope)
            if armed.selects_target(target) and not armed.fault.is_satisfied_by(token, rejected_token):
                return armed
        return None
