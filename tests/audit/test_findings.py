from mcp_audit.rules import MUST, SERVER, Later, Violation, on, rule
from mcp_audit.rules.registry import RuleSet, load_built_in_rules
from support.conversation import Conversation, call, event, notification, result
from support.features import get_only_finding

SECRET = "tr0ub4dor-and-3-horses"


def test_secret_in_subject_is_masked_in_finding():
    conversation = Conversation().handshake()
    conversation.get().stream(event(notification("message", level=SECRET, data={"password": SECRET})))
    finding = get_only_finding(conversation)
    assert "params.level is" in finding.message
    assert SECRET not in repr((finding.message, finding.group, finding.evidence))


def test_repeated_violations_are_grouped_by_server():
    conversation = Conversation().handshake()
    for client in (conversation, conversation, conversation.add_client(url="http://other.test/mcp").handshake()):
        id = next(conversation.numbers)
        client.post(call(id)).stream(event(result(id))).end()
    rule = load_built_in_rules().rules["priming-event-missing"]
    assert [(finding.rule, finding.server, finding.count) for finding in conversation.stop()] == [
        (rule, conversation.url, 2),
        (rule, "http://other.test/mcp", 1),
    ]


@rule("slow-call", MUST, SERVER, on.waiting(), spec="2025-11-25/basic/lifecycle#timeouts")
def check_slow_call(pending_call):
    return Violation(f"call {pending_call.request.id} is slow", withdraw_if=lambda: pending_call.response is not None)


def start_slow_calls(call_count, revision="2025-11-25"):
    conversation = Conversation(revision, rules=RuleSet({"slow-call": check_slow_call}, ())).handshake()
    responses = [conversation.post(call(id)).stream() for id in range(1, call_count + 1)]
    conversation.wait(2)
    return conversation, responses


def test_finding_is_removed_when_all_its_violations_are_withdrawn():
    conversation, [response] = start_slow_calls(1)
    assert [finding.count for finding in conversation.audit.findings.get_active_findings()] == [1]
    response.send(event(result(1))).end()
    assert conversation.stop() == []


def test_finding_describes_remaining_violation_when_earlier_ones_are_withdrawn():
    conversation, responses = start_slow_calls(5)
    for id, response in enumerate(responses[:4], 1):
        response.send(event(result(id))).end()
    [finding] = conversation.stop()
    assert (finding.count, finding.message) == (1, "call 5 is slow")
    assert ['"id": 5' in excerpt.text for excerpt in finding.evidence] == [True]


def test_finding_links_to_revision_of_its_traffic():
    conversation, _ = start_slow_calls(1, "2025-06-18")
    assert get_only_finding(conversation).spec.endswith("/specification/2025-06-18/basic/lifecycle#timeouts")


def test_later_returned_at_stop_does_not_run_in_next_file():
    @rule("deferred-twice", MUST, SERVER, on.message(method="notifications/initialized"))
    def check_deferred_twice(message):
        return Later(100, lambda: Later(1, lambda: Violation("stale")), at_stop=True)

    conversation = Conversation(rules=RuleSet({check_deferred_twice.id: check_deferred_twice}, ())).handshake()
    assert conversation.stop() == []
    assert conversation.wait(10).audit.findings.get_active_findings() == []
