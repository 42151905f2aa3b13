"""Creates a MockServer from a capture."""

import sys
from pathlib import Path

from mcp_audit.app.mock.server import MockServer
from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.transcript import read_transcript
from mcp_audit.config.settings import Settings
from mcp_audit.reports.escaping import to_single_line


def load_mock(path: Path, server_filter: str | None, is_paced: bool, settings: Settings) -> MockServer:
    """Print on stderr what the capture lacks."""
    transcript = read_transcript(create_audit(settings), [path], server_filter)
    unanswered_count = sum(
        call.response is None and call.request.method not in ("server/discover", "subscriptions/listen")
        for call in transcript.calls
    )
    gaps = transcript.gaps + [f"calls without a response cannot be served: {unanswered_count}"] * bool(unanswered_count)
    for gap in gaps:
        print(f"mcp-audit: in the capture: {to_single_line(gap)}", file=sys.stderr)
    return MockServer(transcript, is_paced)
