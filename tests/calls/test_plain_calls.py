"""The fast path must give the records of the tracker."""

import random
from copy import copy
from pathlib import Path

import pytest

from mcp_audit.audit.call_summary import watch_calls
from mcp_audit.audit.engine import Audit
from mcp_audit.capture.files import read_observations
from mcp_audit.history.plain_calls import PlainCallReader
from mcp_audit.privacy.masking import Masker
from mcp_audit.rules.registry import RuleSet
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

NO_RULES = RuleSet({}, ())
RECORDINGS = sorted((Path(__file__).parents[2] / "recordings").glob("*.jsonl"))


def assert_paths_agree(observations):
    """Return the number of calls that took the fast path."""
    results = []
    for is_fast in (False, True):
        audit, rows = Audit(rules=NO_RULES, masker=Masker(b"key")), {}
        watch_calls(audit, lambda summary, _, rows=rows: rows.update({summary.id: summary.to_json_object()}))
        reader = PlainCallReader(audit)
        for observation in observations:
            (reader if is_fast else audit).feed(copy(observation))
        assert audit.internal_errors == {}
        results.append({call_id: row | {"session": ""} for call_id, row in rows.items()})
    assert results[0] == results[1]
    return reader.plain_call_count


def run_call(client, call_id, generator):
    """Add one call to `client`, and yield wherever other traffic may come in between."""
    message = call(call_id, token=call_id)
    response = client.post(to_stateless(message) if client.revision == STATELESS_REVISION else message)
    payload = generator.choice(
        [result(call_id)] * 6
        + [result(call_id, {"isError": True}), error(call_id, -32602), error(None, -32700), result(call_id - 1), b"{"]
    )
    yield
    kind = generator.choice(["json", "sse"] * 6 + ["status", "cut", "cancel", "delete", "sample", "fault", "hang"])
    if kind == "json":
        response.head(200, {"content-type": "application/json"}).send(encode(payload)[:5])
        yield
        response.send(encode(payload)[5:])
    elif kind == "status":
        response.json(payload, generator.choice([202, 404, 500]))
        return
    else:
        response.stream(prime(f"{call_id}-0"), event(progress(call_id - generator.randrange(2), 1)))
        yield
        if kind == "hang":
            return
        if kind == "cut":
            response.end(clean=False)
            yield
            response = client.get(f"{call_id}-0").stream()
        elif kind == "cancel":
            client.post(notification("cancelled", requestId=call_id)).status(202)
        elif kind == "delete":
            client.delete().status(generator.choice([200, 405]))
        elif kind == "sample":
            response.send(event(request(call_id, "sampling/createMessage")))
            client.post(result(call_id)).status(202)
        elif kind == "fault":
            response.fault().send(event(error(call_id, 1)), view="handed")
        yield
        response.send(event(payload, f"{call_id}-1"))
    yield
    response.end(*generator.choice([("server", True)] * 8 + [("client", False), ("proxy", True)]))


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
def test_interleaved_calls_give_equal_records_on_both_paths(revision):
    plain_call_count = 0
    for seed in range(150):
        generator = random.Random(seed)
        first = Conversation(revision, rules=NO_RULES)
        clients = [first, first.add_client(**({"session": None} if seed % 2 or not first.session else {}))]
        if revision != STATELESS_REVISION:
            for client in clients:
                client.handshake()
        calls = [run_call(generator.choice(clients), call_id, generator) for call_id in range(1, 13)]
        while calls:
            if next(steps := generator.choice(calls[:3]), "finished"):
                calls.remove(steps)
            first.clock[0] += generator.choice([0] * 30 + [1, 200])
        first.stop()
        plain_call_count += assert_paths_agree(first.observations)
    assert plain_call_count > 200


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_recording_gives_equal_records_on_both_paths(path):
    assert_paths_agree(list(read_observations([path])))
