"""Tests which OAuth scenarios a sweep selects, and their faults."""

from mcp_audit.exercise.sweep.call_profiler import CallProfiler
from mcp_audit.exercise.sweep.plan import make_plan
from mcp_audit.exercise.sweep.scenarios import SCENARIOS
from mcp_audit.faults.registry import parse_fault
from support.conversation import call, event, prime, progress, result
from support.oauth import ACCESS_TOKEN, OAuthConversation

OAUTH_SCENARIOS = [scenario for scenario in SCENARIOS if scenario.needs_token]


def plan_sweep(conversation, *group_sizes, token=ACCESS_TOKEN, scenarios=OAUTH_SCENARIOS):
    """Make a group of parallel calls for each of `group_sizes`, and return the faults and the skipped scenarios."""
    profiler, headers = CallProfiler(conversation.audit), {"authorization": token and f"Bearer {token}"}
    conversation.session = "5be7d0a3-0d64-4f2b-8c19-9a7e3c51f468"
    conversation.handshake()
    for size in group_sizes:
        request_ids = [next(conversation.numbers) for _ in range(size)]
        streams = {id: conversation.post(call(id, token=id), headers).stream(prime(f"{id}-0")) for id in request_ids}
        for id, stream in streams.items():
            stream.send(event(progress(id, 1), id=f"{id}-1"), event(result(id), id=f"{id}-2")).end()
    plan = make_plan(profiler.calls, scenarios, ())
    return {cell.scenario: [parse_fault(spec)[0] for spec in cell.faults] for cell in plan.cells}, plan.skipped


def log_in(scopes):
    conversation = OAuthConversation("2025-11-25").discover_endpoints(scopes_supported=scopes)
    return conversation.register_client().request_authorization().request_token()


def test_observed_login_and_parallel_calls_enable_every_oauth_scenario():
    faults, skipped = plan_sweep(log_in(["openid", "offline_access", "read", 'a"b', "write"]), 1, 3)
    expiry = "expire-token:tool=work"
    assert skipped == {}
    assert faults == {
        "oauth-expire": [expiry],
        "oauth-expire-mid-stream": [f"{expiry},after=2"],
        "oauth-expire-parallel": [f"{expiry},nth=2"],
        "oauth-token-503": [expiry, "status:code=503,retry-after=1s,endpoint=token,after-rejection"],
        "oauth-token-slow": [expiry, "delay:for=5s,endpoint=token,after-rejection"],
        "oauth-step-up": ["require-scope:tool=work,scope=read write"],
    }


def test_sequential_calls_and_no_further_scope_skip_their_scenarios():
    assert plan_sweep(log_in(["read"]), 1, 1)[1] == {
        "oauth-expire-parallel": "the command starts no other call while this one is open",
        "oauth-step-up": "the metadata lists no scope that the token lacks",
    }


def test_unobserved_token_endpoint_skips_scenarios_that_need_it():
    _, skipped = plan_sweep(OAuthConversation("2025-11-25"), 2)
    assert list(skipped) == ["oauth-token-503", "oauth-token-slow", "oauth-step-up"]
    assert all("pass --oauth" in reason for reason in skipped.values())


def test_without_token_oauth_scenarios_are_listed_only_if_selected():
    faults, skipped = plan_sweep(OAuthConversation("2025-11-25"), 2, token=None)
    assert (faults, set(skipped.values())) == ({}, {"the call has no bearer token"})
    faults, skipped = plan_sweep(OAuthConversation("2025-11-25"), 2, token=None, scenarios=SCENARIOS[1:])
    assert [name for name in faults | skipped if name.startswith("oauth")] == []
