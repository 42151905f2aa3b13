"""Rejects a fault that could never fire on stdio."""

from collections.abc import Mapping
from typing import Any

from mcp_audit.errors import UserError
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.kinds.cut import CutFault
from mcp_audit.faults.kinds.reframe import STDIO_FORMS, Reframe
from mcp_audit.faults.registry import FAULT_KINDS, parse_fault


def validate_stdio_fault(spec_or_table: str | Mapping[str, Any]) -> None:
    spec, fault = parse_fault(spec_or_table)
    if reason := _find_incompatibility(fault):
        raise UserError(f"fault {spec} cannot apply on stdio: {reason}")


def is_stdio_compatible(fault: Fault) -> bool:
    return _find_incompatibility(fault) is None


def _find_incompatibility(fault: Fault) -> str | None:
    if not fault.supports_stdio:
        supported = ", ".join(name for name, kind in FAULT_KINDS.items() if kind.supports_stdio)
        return f"it needs HTTP; choose from {supported}"
    if fault.endpoint or fault.after_rejection:
        return "there is no OAuth on stdio"
    if fault.stream in ("get", "resume") or fault.session:
        return "there is one pipe and one session; select calls with method= or tool="
    if (fault.method or "").startswith("notifications/"):
        return "faults act on the response to a call, and a notification has none"
    if fault.at == "request":
        return "the server gets every request; the earliest point is at=before-headers"
    if isinstance(fault, Reframe) and fault.form not in STDIO_FORMS:
        return f"a line can only be reframed as {' or '.join(STDIO_FORMS)}"
    if isinstance(fault, CutFault) and fault.upstream == "keep":
        return "a cut ends the server; lose-response lets it finish the call first"
    return None
