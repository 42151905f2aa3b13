"""`--log-calls`: one JSON line for each finished call, with no payload."""

import json
from collections.abc import Callable

from mcp_audit.audit.call_summary import CallSummary, watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.protocol.call_record import CallRecord

_encode_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII only, so no control character reaches a terminal


class CallLog:
    """Collects the lines of a batch of observations, so that the batch costs one message to the relay process."""

    def __init__(self, audit: Audit, write_lines: Callable[[list[str]], None]) -> None:
        self._write_lines = write_lines
        self._lines: list[str] = []
        watch_calls(audit, self._add_call)

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            self._write_lines(lines)

    def _add_call(self, summary: CallSummary, _record: CallRecord) -> None:
        target = f"{summary.method} {summary.tool}" if summary.tool else summary.method
        fields = {"event": "call", "text": f"{target}: {summary.status}"}
        self._lines.append(_encode_json(fields | summary.to_json_object()))
