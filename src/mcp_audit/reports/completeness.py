"""Decides whether the traffic showed enough for the audit to pass."""

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.snapshot import AuditSnapshot
from mcp_audit.observations.types import ORDINARY_INTENTS, SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Exchange, Message
from mcp_audit.wire.unaudited import UnauditedReason

# Servers that need a login commonly serve these methods without authentication.
_UNAUTHENTICATED_METHODS = frozenset({"initialize", "server/discover", "ping"})


class CompletenessCheck:
    """Create it before the audit gets its first observation."""

    def __init__(self, audit: Audit) -> None:
        self._has_result = False
        self._has_successful_call = False  # a call outside _UNAUTHENTICATED_METHODS got a result
        self._is_login_required = False  # such a call got 401 or 403
        self._auth_failure_status: int | None = None
        audit.add_listener(on.message(sender=SERVER, kind="result"), self._record_result)
        audit.add_listener(
            on.head(role=("call", "initialize"), intent=ORDINARY_INTENTS, status=(401, 403)), self._record_auth_failure
        )

    def _record_result(self, message: Message) -> None:
        if not (server := message.exchange.session.server).has_successful_call:
            self._has_result = True
            if message.method not in _UNAUTHENTICATED_METHODS:
                self._has_successful_call = server.has_successful_call = True

    def _record_auth_failure(self, exchange: Exchange) -> None:
        if not exchange.is_altered:
            self._auth_failure_status = exchange.status
            self._is_login_required |= any(call.method not in _UNAUTHENTICATED_METHODS for call in exchange.calls)

    def get_incomplete_reason(self, snapshot: AuditSnapshot) -> str:
        """Return why the audit cannot pass, or an empty string."""
        if UnauditedReason.AUDIT_PROCESS_DOWN in snapshot.unaudited_counts:
            return "the audit process failed and was restarted"
        if failed_components := snapshot.internal_errors:
            return f"an internal error in {', '.join(failed_components)} left traffic unchecked"
        if self._has_successful_call or not snapshot.totals.exchange_count:
            return ""
        cause = f" (the server answered HTTP {self._auth_failure_status})" if self._auth_failure_status else ""
        if not self._has_result:
            return f"no call succeeded{cause}"
        return f"no call succeeded after the handshake{cause}" if self._is_login_required else ""
