"""Retention and eviction of timeline rows and payloads."""

import json

import pytest

from mcp_audit.privacy.masking import Masker
from mcp_audit.reports import payload_cache
from mcp_audit.reports.output import render_report
from mcp_audit.reports.timeline_buffer import TimelineBuffer
from support.conversation import call, event, prime, result
from support.escaping_payloads import SECRETS, add_escaping_traffic
from support.reporting import ReportedConversation


def get_row_values(rows):
    return [index for (index,) in json.loads(rows.to_json())["rows"]]


def test_timeline_exists_only_for_html_or_dashboard():
    assert ReportedConversation(format="json", report=["a.json"]).reporter.timeline is None
    assert ReportedConversation(format="json", report=["a.html"]).reporter.timeline.payloads is None
    assert ReportedConversation(format="json", ui=True).reporter.timeline.payloads is not None


def test_html_omits_payloads_without_findings():
    conversation = ReportedConversation(ui=True).handshake()
    conversation.post(call(1, diary="dear diary")).stream(prime("a0", 500), event(result(1), id="a1")).end()
    assert "diary" not in render_report(conversation.build_report(), "html")


@pytest.mark.parametrize("limit", [{"max_rows": 5000}, {"max_characters": 30_000}])
def test_oldest_rows_are_evicted_and_counted(limit):
    buffer = TimelineBuffer(**limit)
    for index in range(10_500):
        assert buffer.add_row((index,)) == index
    rows = buffer.get_rows_since()
    assert rows.first == 6000 and get_row_values(rows) == list(range(6000, 10_500))


@pytest.mark.parametrize("total", [0, 1999, 2000, 2001, 9000])
@pytest.mark.parametrize("start", [0, 1500, 2000])
def test_incremental_reads_return_all_rows_in_bounded_batches(total, start):
    buffer, received = TimelineBuffer(), list(range(min(start, total)))
    for index in range(total):
        buffer.add_row((index,))
    while batch := get_row_values(rows := buffer.get_rows_since(len(received), max_chunks=1)):
        assert len(batch) <= 2000
        received += batch[len(received) - rows.first :]
    assert received == list(range(total))


def test_cached_payloads_are_masked():
    conversation = add_escaping_traffic(ReportedConversation(ui=True))
    timeline = conversation.reporter.timeline
    payloads = filter(None, map(timeline.payloads.get_payload, range(timeline.buffer.row_count)))
    masked_json = json.dumps([frame.to_masked_text(conversation.audit.masker) for frame in payloads])
    assert "authorization: Bearer masked-" in masked_json and "octocat" in masked_json
    assert [secret for secret in SECRETS if secret in masked_json] == []


def test_payload_cache_is_bounded_and_marks_truncation(monkeypatch):
    monkeypatch.setattr(payload_cache, "MAX_TOTAL_BYTES", 100_000)
    monkeypatch.setattr(payload_cache, "MAX_PAYLOAD_BYTES", 1000)
    cache, secret = payload_cache.PayloadCache(), "a-secret-that-straddles-the-cut"
    for index in range(10):
        cache.add_payload(index, "", {}, b" " * 990 + secret.encode() + b" " * 50_000, [secret])
    assert [index for index in range(10) if cache.get_payload(index)] == [6, 7, 8, 9]
    body = cache.get_payload(9).to_masked_text(Masker())["body"]
    assert "a-secret" not in body and body.endswith("(the start of 51,021 bytes)")
