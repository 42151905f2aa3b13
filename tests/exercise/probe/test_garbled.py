"""For any server response, the probe ends with a report or a single-line error, and tries to delete its sessions."""

import random

import pytest

from mcp_audit.exercise.probe.scenarios import SCENARIOS
from support.bugs.server import SESSION_ID_HEADER, Server

INVALID_VALUES = [None, True, -1, 1e308, 2**70, "", "é\ud800\n", "x" * 3000, [], [None], [[]], {}, {"": {}}]


def corrupt_value(value, rng):
    if rng.random() < 0.04:
        return rng.choice(INVALID_VALUES)
    if isinstance(value, dict):
        return {key: corrupt_value(inner, rng) for key, inner in value.items()}
    return [corrupt_value(inner, rng) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(6))
def test_corrupt_responses_end_in_report_or_error_and_sessions_are_deleted(run_probe, seed):
    server = Server(is_json_only=True)

    async def handle_request(request):
        rng, response = random.Random(f"{seed} {len(server.requests)}"), await server(request)
        if isinstance(response.body, dict | list):
            response.body = corrupt_value(response.body, rng)
        if rng.random() < 0.05:
            response.headers |= {rng.choice(["set-cookie", "location", "retry-after"]): "\xff=[\xfe"}
        return response

    call = ["--call", "ask"] if seed % 2 else ["--call", "work", "--args", '{"steps": 0, "region": "x"}']
    outcome = run_probe(
        handle_request, *call, "--timeout", "1", "--scenario", ",".join(scenario.name for scenario in SCENARIOS)
    )
    assert outcome.report["totals"]["exchanges"] if outcome.stdout else outcome.error_line
    assert server.sessions.keys() <= {
        request.headers.get(SESSION_ID_HEADER) for request in server.requests if request.http_method == "DELETE"
    }
