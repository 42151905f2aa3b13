import pytest

from mcp_audit.config.limits import Limits
from support.conversation import (
    Conversation,
    call,
    encode,
    error,
    event,
    initialize,
    initialized,
    notification,
    prime,
    progress,
    request,
    result,
)
from support.features import FORM, get_only_finding, list_tools, make_tool
from support.resuming import (
    EVENTS,
    LOG,
    SplitViewConversation,
    add_completed_call,
    cancel_call,
    cut_and_withhold,
    encode_events,
    resume_call,
    start_call,
)


@pytest.fixture(params=[Conversation, SplitViewConversation])
def conversation(request):
    return request.param().handshake()


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-06-18", "2025-11-25"])
def test_valid_resume_has_no_findings(revision):
    conversation = Conversation(revision).handshake()
    cut_and_withhold(conversation, "c")
    resume_call(conversation, "b", "cdz")
    assert conversation.get_findings() == {}
    for rule_id in ("last-event-id-wrong", "replay-event-lost", "replay-event-duplicated", "resume-refused"):
        assert conversation.has_passed(rule_id)


def test_polling_until_response_has_no_findings(conversation):
    start_call(conversation, "a", retry=300).end()
    for cursor, ids in (("a", "b"), ("b", ""), ("b", "cd")):
        resume_call(conversation.wait(0.3), cursor, ids).end()
    resume_call(conversation.wait(0.3), "d", "z")
    assert conversation.get_findings() == {}
    assert conversation.has_passed("retry-ignored")


# Event IDs


def test_event_id_reused_on_other_stream_is_reported(conversation):
    start_call(conversation, "abz").end()
    conversation.post(call(2)).stream(prime("a"), event(result(2), id="y")).end()
    assert conversation.get_findings() == {"event-id-reused": "server"}


def test_event_id_reused_on_same_stream_is_reported(conversation):
    start_call(conversation).send(event(result(1), id="b")).end()
    assert "this stream" in get_only_finding(conversation).message


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
def test_per_stream_counters_are_one_finding(revision):
    conversation = Conversation(revision).handshake()
    for id in (1, 2):
        priming_event = prime(0) if revision == "2025-11-25" else b""
        conversation.post(call(id)).stream(priming_event, event(LOG, id=1), event(result(id), id=2)).end()
    assert conversation.get_findings() == {"event-id-reused": "server"}


def test_resume_from_reused_id_adds_no_finding(conversation):
    conversation.post(call(2)).stream(prime("a"), event(result(2), id="b")).end()
    start_call(conversation).cut()
    resume_call(conversation)
    assert add_completed_call(conversation.wait(5), 3).wait(20).get_findings() == {"event-id-reused": "server"}
    assert conversation.get_outcomes()[0].result == "recovered"


@pytest.mark.parametrize("id", [None, ""])
def test_events_without_id_are_legal(conversation, id):
    start_call(conversation).send(event(LOG, id=id), event(result(1), id=id)).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("has_session_ids", [True, False])
def test_equal_event_ids_of_different_clients_are_legal(has_session_ids):
    conversation = (Conversation() if has_session_ids else Conversation(session=None)).handshake()
    other_client = (
        conversation.add_client() if has_session_ids else conversation.add_client(session=None, agent="one")
    ).handshake()
    start_call(conversation, "abcz").end()
    start_call(other_client).cut()
    resume_call(other_client)
    assert conversation.get_findings() == {}


def test_priming_event_repeating_cursor_is_legal(conversation):
    start_call(conversation).cut()
    conversation.get("b").stream(prime("b"), encode_events("cz")).end()
    assert conversation.get_findings() == {}


def test_evicted_event_has_no_findings():
    conversation = Conversation(limits=Limits(remembered=8)).handshake()
    cut_and_withhold(conversation, "c")
    for id in range(2, 12):
        add_completed_call(conversation, id)
    resume_call(conversation, "b", "dz")
    assert conversation.get_findings() == {}


# Reconnect timing


@pytest.mark.parametrize(
    ("delay_seconds", "expected"),
    [(0.0, "retry-ignored"), (0.9, "retry-ignored"), (0.96, None), (1.4, None), (2.0, "reconnect-late")],
)
@pytest.mark.parametrize("ended_by", ["server", "proxy"])
def test_reconnect_delay_outside_retry_tolerance_is_reported(conversation, delay_seconds, expected, ended_by):
    response = start_call(conversation, retry=1000)
    response.end() if ended_by == "server" else response.cut()
    resume_call(conversation.wait(delay_seconds))
    assert conversation.get_findings() == ({expected: "client"} if expected else {})


def test_ignoring_injected_retry_is_reported():
    conversation = SplitViewConversation().handshake()
    start_call(conversation).fault("poll").send(b"retry: 1000\n\n", view="handed").end("proxy")
    resume_call(conversation)
    assert conversation.get_findings() == {"retry-ignored": "client"}


@pytest.mark.parametrize(
    ("field", "view"), [(b"retry: 1000\n\n", "sent"), (b"retry: 1s\n\n", "both"), (b"retry: 1000", "both")]
)
def test_undelivered_or_invalid_retry_is_not_enforced(conversation, field, view):
    start_call(conversation).send(field, view=view).cut()
    resume_call(conversation)
    assert conversation.get_findings() == {}


def test_retry_in_flight_at_abort_is_not_enforced(conversation):
    start_call(conversation).send(b"retry: 1000\n\n").end(clean=False)
    resume_call(conversation)
    assert conversation.get_findings() == {}


def test_retry_is_not_enforced_for_other_stream_or_client_close(conversation):
    start_call(conversation, retry=1000).end("client", clean=False)
    conversation.get().stream()
    resume_call(conversation)
    assert conversation.get_findings() == {}


def test_retry_is_not_enforced_before_2025_11():
    conversation = Conversation("2025-06-18").handshake()
    start_call(conversation, retry=1000).cut()
    resume_call(conversation)
    assert conversation.get_findings() == {}


def test_backoff_after_failed_resume_is_legal(conversation):
    start_call(conversation, retry=100).end()
    conversation.wait(0.1).get("b").injected(503)
    resume_call(conversation.wait(4))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("revision", "clean", "severity"),
    [("2025-11-25", True, "warning"), ("2025-11-25", False, "advice"), ("2025-06-18", True, "advice")],
)
def test_active_client_without_resume_is_reported(revision, clean, severity):
    conversation = Conversation(revision).handshake()
    start_call(conversation).fault().end("proxy", clean)
    conversation.wait(5).post(call(2)).json(result(2))
    finding = get_only_finding(conversation.wait(10))
    assert (finding.rule.id, finding.party, finding.severity) == ("reconnect-missing", "client", severity)


@pytest.mark.parametrize("exemption", ["cancelled", "deleted", "disconnected", "no GET"])
def test_missing_resume_is_legal_in_exempt_cases(conversation, exemption):
    standalone_stream = conversation.get()
    standalone_stream.status(405) if exemption == "no GET" else standalone_stream.stream()
    start_call(conversation, retry=100).end()
    if exemption == "cancelled":
        cancel_call(conversation)
    elif exemption == "deleted":
        conversation.delete().status(200)
    elif exemption == "disconnected":
        standalone_stream.end("client", clean=False)
    else:
        add_completed_call(conversation.wait(5))
    assert conversation.wait(20).get_findings() == {}


def test_missing_resume_is_legal_without_delivered_id(conversation):
    conversation.post(call(1)).stream().send(prime("a"), view="sent").cut()
    assert add_completed_call(conversation.wait(5)).wait(20).get_findings() == {}


def test_unparsable_response_is_one_finding(conversation):
    start_call(conversation).send(event(b'{"jsonrpc": "2.0", "id": 1, "result"', id="z")).end()
    assert add_completed_call(conversation.wait(5)).wait(20).get_findings() == {"message-not-json": "server"}


def test_response_corrupted_by_fault_has_no_findings():
    conversation = SplitViewConversation().handshake()
    response = start_call(conversation).send(EVENTS["z"], view="sent").fault("corrupt", "alters")
    response.send(event(b"{oops", id="z"), view="handed").end()
    assert add_completed_call(conversation.wait(5)).wait(20).get_findings() == {}


# The client's cursor


@pytest.mark.parametrize("standalone_stream", [True, False])
def test_get_without_cursor_is_reported(conversation, standalone_stream):
    if standalone_stream:
        conversation.get().stream()
    start_call(conversation.wait(1)).cut()
    conversation.get().stream()
    assert add_completed_call(conversation.wait(5)).wait(20).get_findings() == {"last-event-id-missing": "client"}


def test_get_without_cursor_after_empty_resume_is_reported(conversation):
    conversation.get().stream()
    start_call(conversation).cut()
    resume_call(conversation, ids="").send(EVENTS["c"], view="sent").cut()
    conversation.get().stream()
    finding = get_only_finding(conversation.wait(20))
    assert finding.rule.id == "last-event-id-missing"
    assert finding.evidence[0].text.startswith("id: b")


@pytest.mark.parametrize("case", ["after the handshake", "its own reconnect", "resumed as well", "completed"])
def test_standalone_get_is_not_invalid_resume(conversation, case):
    if case != "after the handshake":
        standalone_stream = conversation.get().stream()
        conversation.wait(1)
    start_call(conversation, "abz" if case == "completed" else "ab").cut()
    if case == "its own reconnect":
        standalone_stream.cut()
    conversation.get().stream()
    if case == "resumed as well":
        resume_call(conversation.wait(1))
    assert conversation.get_findings() == {}


def test_stale_cursor_reports_only_client(conversation):
    start_call(conversation, "abc", retry=0).end()
    resume_call(conversation, "a", "bcz")
    assert conversation.get_findings() == {"last-event-id-wrong": "client"}


def test_cursor_not_advanced_on_resumed_stream_is_reported(conversation):
    start_call(conversation).cut()
    response = resume_call(conversation, "b", "c")
    conversation.wait(0.05)
    response.cut()
    resume_call(conversation, "b", "cz")
    assert conversation.get_findings() == {"last-event-id-wrong": "client"}


@pytest.mark.parametrize("view", ["both", "handed"])
def test_cursor_from_truncated_event_is_reported(view):
    conversation = (SplitViewConversation() if view == "handed" else Conversation()).handshake()
    response = start_call(conversation)
    if view == "handed":
        response.send(EVENTS["c"], view="sent")
    response.send(EVENTS["c"][:20], view=view).cut()
    resume_call(conversation, "c", "z")
    assert conversation.get_findings() == {"last-event-id-wrong": "client"}


def test_truncated_event_does_not_advance_cursor(conversation):
    start_call(conversation).send(EVENTS["c"][:20]).cut()
    resume_call(conversation, "b", "cz")
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("first_attempt", [None, "rejected", "empty"])
def test_older_cursor_is_legal_with_events_in_flight_at_abort(conversation, first_attempt):
    start_call(conversation, "abc", retry=0).end(clean=False)
    if first_attempt == "rejected":
        conversation.wait(0.3).get("b").injected(503)
    elif first_attempt == "empty":
        resume_call(conversation.wait(0.3), "b", "").fault().end("proxy")
    resume_call(conversation, "b", "cz")
    assert conversation.get_findings() == {}


def test_cursor_shared_across_streams_is_reported(conversation):
    response = start_call(conversation)
    add_completed_call(conversation)
    response.cut()
    conversation.get("r2").stream()
    assert conversation.wait(20).get_findings() == {"last-event-id-wrong": "client"}


def test_per_stream_cursor_is_legal(conversation):
    response = start_call(conversation)
    add_completed_call(conversation)
    response.cut()
    resume_call(conversation)
    assert conversation.get_findings() == {}


def test_resume_of_unobserved_stream_has_no_findings():
    conversation = Conversation()
    conversation.get("b").stream(encode_events("cz")).end()
    assert conversation.wait(200).get_findings() == {}


def test_last_event_id_on_post_is_reported(conversation):
    start_call(conversation).cut()
    conversation.post(call(1, token="t"), {"last-event-id": "b"}).json(result(1))
    assert add_completed_call(conversation.wait(5)).wait(20).get_findings() == {"resume-via-post": "client"}


def test_retry_with_new_id_is_not_resume_via_post(conversation):
    start_call(conversation).cut()
    conversation.post(call(2)).json(result(2))
    assert conversation.get_findings() == {}


# Replay


@pytest.mark.parametrize("is_already_sent", [True, False])
def test_replay_from_other_stream_is_reported(conversation, is_already_sent):
    start_call(conversation).cut()
    other_response = conversation.post(call(2)).stream(prime("p2"))
    response_message = event(result(2), id="r2")
    if is_already_sent:
        other_response.send(response_message).end()
    conversation.get("b").stream(response_message, encode_events("cz")).end()
    assert conversation.get_findings() == {"replay-from-other-stream": "server"}


def test_new_notification_on_resumed_stream_is_legal(conversation):
    add_completed_call(conversation)
    start_call(conversation).cut()
    conversation.get("b").stream(event(LOG, id="l"), encode_events("cz")).end()
    assert conversation.get_findings() == {}


def test_replay_from_other_session_is_reported(conversation):
    other_client = conversation.add_client().handshake()
    private_event = event(result(1, {"content": [{"type": "text", "text": "private"}]}), id="y")
    other_client.post(call(1)).stream(prime("x"), private_event).end()
    start_call(conversation).cut()
    conversation.get("b").stream(private_event).end()
    assert conversation.get_findings() == {"replay-from-other-session": "server"}


def test_equal_events_of_different_sessions_are_legal():
    conversation = Conversation("2025-06-18").handshake()
    conversation.add_client().handshake().get().stream(event(LOG, id=2))
    conversation.post(call(1)).stream(event(LOG, id=1)).cut()
    conversation.get("1").stream(event(LOG, id=2), event(result(1), id=3)).end()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("replayed_ids", ["dz", "z", "dcz", ""])
def test_lost_or_reordered_replay_is_reported(conversation, replayed_ids):
    cut_and_withhold(conversation, "cd")
    resume_call(conversation, "b", replayed_ids)
    assert conversation.wait(3).get_findings() == {"replay-event-lost": "server"}


def test_skipped_priming_events_and_id_gaps_are_legal(conversation):
    conversation.post(call(1)).stream(prime(1)).send(prime(2), event(LOG, id=7), view="sent").cut()
    conversation.get("1").stream(event(LOG, id=7), event(result(1), id=30)).end()
    assert conversation.get_findings() == {}


def test_immediately_cut_resume_is_not_event_loss(conversation):
    cut_and_withhold(conversation, "c")
    resume_call(conversation, "b", "").cut()
    resume_call(conversation.wait(3), "b", "cz")
    assert conversation.get_findings() == {}


@pytest.mark.parametrize("replayed_ids", ["bcz", "ccz"])
def test_duplicate_event_in_replay_is_reported(conversation, replayed_ids):
    start_call(conversation).cut()
    resume_call(conversation, "b", replayed_ids)
    assert conversation.get_findings() == {"replay-event-duplicated": "server"}


def test_equal_messages_with_different_ids_are_legal(conversation):
    start_call(conversation, "a").send(event(LOG, id=1)).cut()
    conversation.get("1").stream(event(LOG, id=2), event(LOG, id=3), EVENTS["z"]).end()
    assert conversation.get_findings() == {}


def test_reserialized_event_in_replay_is_legal(conversation):
    cut_and_withhold(conversation, "c")
    conversation.get("b").stream(EVENTS["c"].replace(b", ", b","), EVENTS["z"]).end()
    assert conversation.get_findings() == {}


def test_resume_of_standalone_stream_has_no_findings(conversation):
    conversation.get().stream(event(LOG, id=1)).send(event(LOG, id=2), view="sent").cut()
    conversation.get("1").stream(event(LOG, id=2))
    assert conversation.wait(200).get_findings() == {}


# Completion of a resumed call


@pytest.mark.parametrize("status", [400, 410, 500])
def test_rejected_resume_is_reported(conversation, status):
    cut_and_withhold(conversation, "c")
    conversation.get("b").status(status)
    assert conversation.get_findings() == {"resume-refused": "server"}


@pytest.mark.parametrize("is_session_live", [True, False])
def test_404_for_resume_is_reported_only_in_live_session(conversation, is_session_live):
    start_call(conversation).cut()
    conversation.get("b").status(404)
    conversation.post(call(2)).json(result(2)) if is_session_live else conversation.post(call(2)).status(404)
    assert conversation.get_findings() == ({"resume-refused": "server"} if is_session_live else {})


@pytest.mark.parametrize("is_polling", [True, False])
def test_405_for_resume_is_reported_only_after_server_close(conversation, is_polling):
    response = start_call(conversation, retry=0)
    response.end() if is_polling else response.cut()
    conversation.get("b").status(405)
    assert conversation.get_findings() == ({"resume-refused": "server"} if is_polling else {})


@pytest.mark.parametrize("is_transient", [True, False])
def test_409_for_resume_is_reported_only_if_persistent(conversation, is_transient):
    start_call(conversation).cut()
    conversation.get("b").status(409)
    resume_call(conversation.wait(1)) if is_transient else conversation.wait(1).get("b").status(409)
    assert conversation.get_findings() == ({} if is_transient else {"resume-refused": "server"})


@pytest.mark.parametrize("case", ["unauthorized", "injected fault", "much later", "deleted", "no session ID"])
def test_rejected_resume_does_not_report_server_in_exempt_cases(conversation, case):
    start_call(conversation).cut()
    if case == "much later":
        conversation.wait(600)
    elif case == "deleted":
        conversation.delete().status(200)
    response = conversation.get("b", {"mcp-session-id": None} if case == "no session ID" else None)
    status = {"unauthorized": 403, "deleted": 404}.get(case, 400)
    response.injected(503) if case == "injected fault" else response.status(status)
    assert "server" not in conversation.get_findings().values()


def test_idle_resume_is_reported_as_missing_response(conversation):
    start_call(conversation).cut()
    resume_call(conversation, ids="c")
    assert conversation.wait(150).get_findings() == {"resumed-response-missing": "server"}


@pytest.mark.parametrize("activity", ["progress", "log", "elicitation", "cancelled"])
def test_slow_call_with_activity_or_cancellation_is_legal(conversation, activity):
    start_call(conversation).cut()
    response = resume_call(conversation, ids="")
    conversation.wait(100)
    if activity == "cancelled":
        cancel_call(conversation)
    elif activity == "elicitation":
        response.send(event(request(9, "elicitation/create", **FORM), id="q"))
        conversation.wait(500).post(result(9, {"action": "decline"})).status(202)
    else:
        response.send(event(progress("t", 2) if activity == "progress" else LOG, id="c"))
    assert conversation.wait(100).get_findings() == {}


@pytest.mark.parametrize(("code", "text"), [(-32800, "no"), (0, "Request cancelled"), (1, "context canceled")])
def test_cancellation_error_after_disconnect_is_reported(conversation, code, text):
    start_call(conversation).cut()
    conversation.get("b").stream(event(error(1, code, text), id="z")).end()
    assert conversation.get_findings() == {"disconnect-treated-as-cancel": "server"}


@pytest.mark.parametrize("case", ["own reason", "cancelled", "deleted", "polling", "failed before the cut"])
def test_error_not_caused_by_disconnect_is_legal(conversation, case):
    response_message = event(
        error(1, 1, "Operation cancelled by the bank" if case == "own reason" else "Cancelled"), id="z"
    )
    response = start_call(conversation, retry=0).send(
        response_message if case == "failed before the cut" else b"", view="sent"
    )
    response.end() if case == "polling" else response.cut()
    resumed = conversation.get("b").stream()
    if case == "cancelled":
        cancel_call(conversation)
    elif case == "deleted":
        conversation.delete().status(200)
    resumed.send(response_message).end()
    assert conversation.get_findings() == {}


# Repeated tool calls


def lose_response(conversation):
    response = conversation.post(call(1, city="Oslo")).head(200, {"content-type": "application/json"}, "sent")
    response.send(encode(result(1)), view="sent").end(view="sent").fault("lose-response").end("proxy", False, "handed")


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-11-25"])
@pytest.mark.parametrize("hint", [None, "destructiveHint", "readOnlyHint", "idempotentHint"])
def test_repeated_call_after_lost_response_is_reported_unless_idempotent(revision, hint):
    conversation = Conversation(revision).handshake()
    list_tools(conversation, make_tool(annotations={hint: True} if hint else {}), id="list")
    lose_response(conversation)
    conversation.post(call(2, city="Oslo")).json(result(2))
    is_safe = hint in ("readOnlyHint", "idempotentHint")
    assert conversation.get_findings() == ({} if is_safe else {"tool-call-repeated": "client"})
    assert conversation.has_passed("tool-call-repeated") == is_safe


def test_repeated_call_over_legacy_sse_is_reported():
    conversation, url = Conversation("2024-11-05", session=None), "http://mcp.test/messages?sessionId=5f0c1d9e7b42"
    stream = conversation.get().stream(event(url.encode(), type="endpoint"))
    exchanges = [(initialize("2024-11-05"), initialized("2024-11-05")), (notification("initialized"), None)]
    for request_message, response_message in [
        *exchanges,
        (request(7, "tools/list"), result(7, {"tools": [make_tool()]})),
        (call(1), None),
    ]:
        conversation.post(request_message, url=url).status(202)
        stream.send(event(response_message) if response_message else b"")
    stream.send(event(result(1)), view="sent").fault("drop", "alters")
    conversation.post(call(2), url=url).status(202)
    stream.send(event(result(2)))
    assert conversation.get_findings() == {"tool-call-repeated": "client"}


@pytest.mark.parametrize(
    "case",
    ["never arrived", "rejected", "completed", "other arguments", "resumed later", "retry rejected", "unlisted"],
)
def test_repeated_call_is_legal_in_exempt_cases(conversation, case):
    list_tools(conversation, make_tool("other" if case == "unlisted" else "work"), id="list")
    first = call(1, city="Oslo")
    if case == "never arrived":
        conversation.post(first).cut()
    elif case == "rejected":
        conversation.post(first).injected(503)
    elif case == "completed":
        conversation.post(first).json(result(1))
    elif case == "resumed later":
        conversation.post(first).stream(prime("b")).cut()
    else:
        lose_response(conversation)
    retry_response = conversation.post(call(2, city="Rome" if case == "other arguments" else "Oslo"))
    retry_response.injected(503) if case == "retry rejected" else retry_response.json(result(2))
    if case == "resumed later":
        resume_call(conversation, ids="z")
    assert conversation.get_findings() == {}
