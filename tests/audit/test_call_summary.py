import json
import random

import pytest

from mcp_audit.audit.call_statistics import MAX_GROUPS, OTHER_LABEL, CallStatistics, merge_statistics
from mcp_audit.audit.call_summary import watch_calls
from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    URL,
    Conversation,
    call,
    request,
    result,
    to_stateless,
)

TOKEN = "tok-4f9a1c77e2b0d35a8c6e91"


def collect_summaries(conversation):
    summaries = []
    watch_calls(conversation.audit, lambda summary, _record: summaries.append(summary))
    return summaries


def test_summary_has_caller_status_duration_and_sizes():
    conversation = Conversation().handshake()
    summaries = collect_summaries(conversation)
    response = conversation.post(call(1, "search"), {"authorization": f"Bearer {TOKEN}"})
    conversation.wait(2)
    response.json(tool_error := result(1, {"content": [], "isError": True}))
    (summary,) = summaries
    assert (summary.server, summary.client, summary.address) == (URL, "peer 1", "127.0.0.1")
    assert (summary.tool, summary.status, summary.is_failed) == ("search", "tool-error", True)
    assert summary.credential == conversation.audit.masker.get_pseudonym(TOKEN)
    assert summary.duration_seconds == pytest.approx(2, abs=0.01)
    assert summary.request_bytes == len(json.dumps(call(1, "search")))
    assert summary.response_bytes == len(json.dumps(tool_error))


def test_secret_in_tool_name_is_masked_in_summary_and_statistics():
    conversation = Conversation().handshake()
    summaries, statistics = collect_summaries(conversation), CallStatistics()
    statistics.watch_audit(conversation.audit)
    conversation.post(call(1, f"{TOKEN} {SESSION}"), {"x-api-key": TOKEN}).json(result(1))
    output = f"{summaries[0].to_json_object()} {statistics.list_rows()}"
    assert TOKEN not in output
    assert SESSION not in output
    assert summaries[0].credential in summaries[0].tool


def test_calls_with_equal_timestamp_and_request_id_get_distinct_ids():
    conversation = Conversation().handshake()
    summaries = collect_summaries(conversation)
    conversation.post([call(1), call(1)]).status(500)
    assert [summary.id for summary in summaries] == [summaries[0].id, summaries[0].id + "-2"]


def test_subscription_closed_by_client_is_not_failed():
    conversation = Conversation(STATELESS_REVISION)
    summaries = collect_summaries(conversation)
    conversation.post(to_stateless(request(1, "subscriptions/listen"))).stream().end("client")
    conversation.post(to_stateless(call(2))).stream().end("client")
    assert [(summary.status, summary.is_failed) for summary in summaries] == [("cancelled", False), ("cancelled", True)]


@pytest.fixture
def summary():
    conversation = Conversation().handshake()
    summaries = collect_summaries(conversation)
    conversation.post(call(1)).json(result(1))
    return summaries[0]


@pytest.mark.parametrize(("count", "tolerance"), [(100, 1e-9), (1000, 1e-9), (20_000, 0.011)])
def test_percentiles_are_nearest_rank_within_tolerance(summary, count, tolerance):
    statistics = CallStatistics()
    for rank in random.Random(1).sample(range(1, count + 1), count):
        summary.duration_seconds, summary.is_failed, summary.response_bytes = rank / count, rank % 10 == 0, 2 * rank
        statistics.add_summary(summary)
    (row,) = statistics.list_rows()
    assert (row.count, row.error_rate, row.max_seconds, row.mean_response_bytes) == (count, 0.1, 1, count + 1)
    assert [row.p50_seconds, row.p95_seconds, row.p99_seconds] == pytest.approx([0.5, 0.95, 0.99], rel=tolerance)


def test_groups_beyond_the_limit_are_counted_in_one_row(summary):
    statistics = CallStatistics()
    for index in range(MAX_GROUPS + 5):
        summary.tool = f"tool-{index}"
        statistics.add_summary(summary)
    rows = statistics.list_rows()
    assert len(rows) == MAX_GROUPS + 1
    assert [row.count for row in rows if row.server == OTHER_LABEL] == [5]


def test_merged_rows_sum_counts_and_keep_the_larger_percentile(summary):
    rows = []
    for count, seconds, is_failed, size_bytes in (3, 1.0, False, 10), (1, 2.0, True, 50):
        statistics = CallStatistics()
        summary.duration_seconds, summary.is_failed, summary.response_bytes = seconds, is_failed, size_bytes
        for _ in range(count):
            statistics.add_summary(summary)
        rows += statistics.list_rows()
    (row,) = merge_statistics(rows)
    assert (row.count, row.error_rate, row.p50_seconds, row.mean_response_bytes) == (4, 0.25, 2, 20)
