"""No rule or tracker raises an exception on fuzzed traffic."""

import pytest

from mcp_audit.protocol.revisions import REVISIONS
from support.traffic_fuzzer import TrafficFuzzer

SEEDS = range(20)


@pytest.mark.parametrize("revision", [*REVISIONS, "2031-01-01"])
@pytest.mark.parametrize("transport", ["http", "sessionless http", "legacy-sse", "stdio"])
def test_fuzzed_traffic_causes_no_internal_error(transport, revision):
    violated_rule_ids = set()
    for seed in SEEDS:
        conversation = TrafficFuzzer(seed, revision, transport).generate_traffic()
        assert conversation.audit.internal_errors == {}, f"seed {seed}"
        violated_rule_ids |= conversation.get_findings().keys()
        conversation.get_outcomes()
    assert len(violated_rule_ids) >= 5, "the traffic no longer reaches the rules"
