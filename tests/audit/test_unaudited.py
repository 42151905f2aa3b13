"""Valid conversations, replayed with one request body or response chunk unaudited at a time."""

from copy import replace

import pytest

from mcp_audit.observations.types import CommandExit, Gap, Request, ResponseChunk
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    event,
    initialize,
    initialized,
    notification,
    request,
    result,
    to_stateless,
)
from support.features import call_tool, complete_call, list_tools, make_interim_result, make_tool, start_conversation
from support.resuming import add_completed_call, resume_call, start_call


def build_retry_after_rejection():
    conversation = Conversation().handshake()
    conversation.post(call(1)).injected(503)
    conversation.post(call(2)).json(result(2))
    return conversation


def build_retry_after_cut():
    conversation = Conversation(STATELESS_REVISION)
    conversation.post(to_stateless(call(1))).stream().cut()
    conversation.post(to_stateless(call(2))).json(to_stateless(result(2)))
    return conversation


def build_resume_after_another_call():
    conversation = Conversation().handshake()
    start_call(conversation).cut()
    resume_call(add_completed_call(conversation))
    return conversation


def build_removed_output_schema():
    tool_with_schema = make_tool(outputSchema={"type": "object", "required": ["a"]})
    return call_tool(list_tools(list_tools(start_conversation(), tool_with_schema), make_tool()))


def build_equal_calls_with_distinct_states():
    conversation = start_conversation(STATELESS_REVISION)
    for state in "ab":
        complete_call(conversation, "tools/call", make_interim_result(requestState=state), name="work")
    for state in "ba":
        complete_call(conversation, "tools/call", {"content": []}, name="work", requestState=state)
    return conversation


def build_response_to_server():
    conversation = Conversation().handshake()
    conversation.get().stream(event(request("r", "roots/list"), id="a"))
    conversation.post(result("r", {"roots": []})).status(202)
    return conversation


def build_legacy_sse_calls():
    conversation = Conversation("2024-11-05", session=None, url="http://mcp.test/sse")
    stream = conversation.get().stream(b"event: endpoint\ndata: /m?sessionId=abcdef123456\n\n")

    def post_message(message):
        return conversation.post(message, url="http://mcp.test/m?sessionId=abcdef123456")

    post_message(initialize("2024-11-05")).status(202)
    stream.send(event(initialized("2024-11-05")))
    post_message(notification("initialized")).status(202)
    for request_id in (1, 3):
        post_message(call(request_id)).injected(503)
        post_message(call(request_id + 1)).status(202)
        stream.send(event(result(request_id + 1)))
    return conversation


def generate_single_gap_variants(observations):
    for index, observation in enumerate(observations):
        if isinstance(observation, ResponseChunk):
            yield [
                *observations[:index],
                Gap(observation.t, observation.exchange_id, "memory limit"),
                *observations[index:],
            ]
        elif isinstance(observation, Request) and observation.body:
            yield [*observations[:index], replace(observation, body=None), *observations[index + 1 :]]


def replay_observations(observations):
    replayed = Conversation()
    for observation in observations:
        replayed.audit.feed(observation)
    replayed.clock[0] = replayed.audit.context.now
    return replayed.wait(200)


@pytest.mark.parametrize(
    "build_conversation",
    [
        build_retry_after_rejection,
        build_retry_after_cut,
        build_resume_after_another_call,
        build_removed_output_schema,
        build_equal_calls_with_distinct_states,
        build_response_to_server,
        build_legacy_sse_calls,
    ],
)
def test_single_gap_in_valid_traffic_has_no_finding_or_failure(build_conversation):
    all_observations = build_conversation().observations
    for observations in (all_observations, *generate_single_gap_variants(all_observations)):
        replayed = replay_observations(observations)
        replayed.feed(CommandExit, 1)
        assert replayed.get_findings() == {}
        assert [outcome for outcome in replayed.get_outcomes() if outcome.failed or outcome.party] == []


def test_gap_in_legacy_stream_leaves_no_open_calls():
    all_observations = build_legacy_sse_calls().observations
    gap_variants = [
        variant for variant in generate_single_gap_variants(all_observations) if len(variant) > len(all_observations)
    ]
    assert [replay_observations(observations).audit.tracker.calls.open_calls for observations in gap_variants[1:]] == [
        {}
    ] * 3


def test_observed_recovery_counts_despite_unrelated_gap():
    all_observations = build_resume_after_another_call().observations
    other_request = next(
        observation
        for observation in all_observations
        if isinstance(observation, Request) and b"other" in observation.body
    )
    replayed = replay_observations(
        [
            replace(observation, body=None) if observation is other_request else observation
            for observation in all_observations
        ]
    )
    assert [outcome.result for outcome in replayed.get_outcomes()] == ["recovered"]
