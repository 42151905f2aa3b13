"""Skipping checks by their preconditions gives the results of running every check."""

import random

import pytest

from mcp_audit.audit import dispatch
from mcp_audit.audit.conformance.evaluator import SuiteEvaluator
from mcp_audit.audit.engine import Audit
from mcp_audit.observations.types import Request
from mcp_audit.protocol.revisions import REVISIONS
from mcp_audit.rules import MUST, OK, SERVER, on, rule
from mcp_audit.rules.preconditions import applies_only_if, fails_only_if
from mcp_audit.rules.probing import intents
from mcp_audit.rules.registry import RuleSet
from mcp_audit.rules.traits import HeadTrait, MessageTrait
from support.conversation import Conversation, call, result
from support.traffic_fuzzer import TrafficFuzzer

SEEDS = range(100, 104)
INTENTS = [value for name, value in vars(intents).items() if name.isupper()]


def replay_observations(observations):
    audit = Audit()
    suite_evaluator = SuiteEvaluator(audit)
    for observation in observations:
        audit.feed(observation)
    findings = [
        (finding.rule.id, finding.party, finding.severity, finding.count, [example.t for example in finding.examples])
        for finding in audit.findings.get_active_findings()
    ]
    suite_statuses = {check.id: check.status for check in suite_evaluator.get_results()}
    return findings, audit.passed_rules, audit.internal_errors, audit.context.unaudited, suite_statuses


@pytest.mark.parametrize("revision", [*REVISIONS, "2031-01-01"])
@pytest.mark.parametrize("transport", ["http", "sessionless http", "legacy-sse", "stdio"])
def test_fuzzed_traffic_gives_same_results_without_preconditions(transport, revision, monkeypatch):
    for seed in SEEDS:
        fuzzer, rng = TrafficFuzzer(seed, revision, transport), random.Random(seed)
        fuzzer.conversation.audit.feed = lambda _: None  # only the observations are needed
        if seed % 4 == 0:
            fuzzer.mutation_rate = 0
        conversation = fuzzer.generate_traffic()
        conversation.stop()
        for observation in conversation.observations:
            if type(observation) is Request and seed % 3 == 0 and rng.random() < 0.5:
                observation.intent = rng.choice(INTENTS)
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "list_preconditions", lambda function, has_passed: [])
            expected = replay_observations(conversation.observations)
        assert expected[1], "no rule passed"
        assert replay_observations(conversation.observations) == expected, f"seed {seed}"


@pytest.mark.parametrize(
    ("precondition", "expected_ids"),
    [
        (applies_only_if(MessageTrait.META), [3]),
        (fails_only_if(MessageTrait.META), [1, 3]),
        (fails_only_if(), [1]),
        (applies_only_if(HeadTrait.SET_COOKIE), [1, 2, 3, 4]),
    ],
    ids=["applies only with trait", "fails only with trait", "never fails", "trait of another hook"],
)
def test_check_with_precondition_runs_only_on_selected_messages(precondition, expected_ids):
    checked_ids = []

    @rule("example", MUST, SERVER, on.message(kind="request", method="tools/call"))
    @precondition
    def check_example(message):
        checked_ids.append(message.id)
        return OK

    conversation = Conversation(rules=RuleSet({"example": check_example}, ())).handshake()
    for request_id in range(1, 5):
        conversation.post(call(request_id, token="t" if request_id == 3 else None)).json(result(request_id))
    assert checked_ids == expected_ids
    assert conversation.has_passed("example")
