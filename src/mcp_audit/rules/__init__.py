"""The built-in rules, grouped by topic, and the public API for built-in and custom rules."""

from mcp_audit.observations.types import CLIENT, SERVER
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Call, Event, Exchange, LifecycleEvent, Message, Payload, Session
from mcp_audit.rules.quoting import show
from mcp_audit.rules.rule import ADVICE, ANY_REVISION, MUST, OK, SHOULD, Later, Rule, Verdict, Violation, rule, track

__all__ = [
    "ADVICE",
    "ANY_REVISION",
    "CLIENT",
    "MUST",
    "OK",
    "SERVER",
    "SHOULD",
    "Call",
    "Event",
    "Exchange",
    "Later",
    "LifecycleEvent",
    "Message",
    "Payload",
    "Rule",
    "Session",
    "Verdict",
    "Violation",
    "on",
    "rule",
    "show",
    "track",
]
