"""A transcript's timestamps are relative, so the first one may be 0."""

import json

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import audit_files
from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.output import render_report
from support.conversation import call, initialize, initialized, notification, result


def build_report(path, start_ms):
    messages = [initialize(), initialized(), notification("initialized"), call(1), result(1, {"content": 5})]
    senders = "client", "server", "client", "client", "server"
    rows = (
        {"t": start_ms + index * 500, "from": sender, "line": json.dumps(message)}
        for index, (sender, message) in enumerate(zip(senders, messages, strict=True))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    reporter = Reporter(create_audit(Settings()), Settings(), format="html")
    audit_files(reporter.audit, [path])
    return reporter.build_report()


def test_transcript_timeline_is_independent_of_start_time(tmp_path):
    from_zero, from_later = (build_report(tmp_path / "transcript.jsonl", start_ms) for start_ms in (0, 1000))
    assert (from_zero.started, from_zero.findings[0].first_at) == (0, 2)
    assert from_zero.timelines[0].chunks == from_later.timelines[0].chunks
    assert "at 2.000 s" in render_report(from_zero, "text")
