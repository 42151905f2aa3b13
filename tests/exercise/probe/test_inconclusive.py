"""A probe that skipped a scenario for lack of a response or of time does not pass."""

import asyncio

import pytest

from support.bugs.server import HANDSHAKE_REVISIONS, Server, build_rejection, override_requests
from support.bugs.web import Response

LATEST_REVISIONS = HANDSHAKE_REVISIONS[:1]


async def wait_forever(request):
    await asyncio.Future()


async def close_stream(request):
    async def generate_events():
        yield ": no response follows\n\n"

    return Response(200, generate_events())


async def return_202(request):
    return Response(202)


async def fail_without_id(request):
    return build_rejection(500)


def assert_inconclusive(outcome, reason):
    assert reason in outcome.report["incomplete"]
    assert outcome.report["verdict"]["status"] != "passed"
    assert outcome.status == 2


@pytest.mark.parametrize("respond", [wait_forever, close_stream, return_202, fail_without_id])
def test_resume_scenarios_skipped_without_response_are_inconclusive(run_probe, respond):
    handler = override_requests(
        Server(revisions=LATEST_REVISIONS), lambda request: b"progressToken" in request.body, respond
    )
    outcome = run_probe(handler, "--scenario", "lists,resume-*", "--timeout", "1", "--fail-on", "never")
    assert_inconclusive(outcome, "no response")
    assert "no response" in outcome.skipped["resume-twice"]


def test_skip_after_unanswered_request_is_inconclusive(run_probe):
    handler = override_requests(
        Server(revisions=LATEST_REVISIONS), lambda request: request.method == "tools/list", return_202
    )
    outcome = run_probe(handler, "--scenario", "accept,concurrent-posts", "--fail-on", "never")
    assert_inconclusive(outcome, "concurrent-posts was skipped after a request got no response")


def test_retry_longer_than_timeout_is_inconclusive(run_probe):
    outcome = run_probe(Server(revisions=LATEST_REVISIONS, retry=60_000), "--scenario", "lists,resume-*")
    assert_inconclusive(outcome, "60 s before a resume (--timeout allows more)")
    assert outcome.rules == set()


def test_retry_within_timeout_is_awaited_without_named_call(run_probe):
    outcome = run_probe(Server(revisions=LATEST_REVISIONS, retry=2100), "--scenario", "resume-after-loss")
    assert (outcome.status, [fault["outcome"] for fault in outcome.report["faults"]]) == (0, ["recovered"])


@pytest.mark.parametrize(("revision", "name"), [("2026-07-28", "incomplete-meta"), ("2025-03-26", "batch")])
def test_unanswered_revision_discovery_is_inconclusive_unless_excluded(run_probe, revision, name):
    handler = override_requests(Server(), lambda request: revision.encode() in request.body, wait_forever)
    arguments = "--scenario", f"accept,{name}", "--timeout", "1", "--fail-on", "never"
    outcome = run_probe(handler, *arguments)
    assert_inconclusive(outcome, f"whether the server supports {revision}")
    assert "no response" in outcome.skipped[name]
    assert run_probe(handler, *arguments, "--revision", "2025-11-25").report["incomplete"] == ""


def test_finding_fails_incomplete_probe(run_probe):
    server = Server("origin-not-validated", revisions=LATEST_REVISIONS, retry=60_000)
    outcome = run_probe(server, "--scenario", "foreign-origin,resume-*")
    assert outcome.report["incomplete"]
    assert outcome.status == 1
