"""A sweep with --oauth tells a step-up from a refresh."""

import json

import pytest

from support.oauth_server import OAuthServer
from support.peers import get_peer_command
from support.processes import run_cli


@pytest.mark.parametrize(
    ("release", "expected_outcome", "expected_detail"),
    [("1.32", "gave-up", "only refreshed its token"), ("2", "recovered", "stepped up")],
)
def test_step_up_is_credited_only_to_client_that_authorizes_again(tmp_path, release, expected_outcome, expected_detail):
    options = "--oauth", "--scenario", "oauth-step-up", "--format", "json", "--record", tmp_path / "traffic.jsonl"
    with OAuthServer() as server:
        client = get_peer_command(f"oauth_client.mjs {release} --steps call")
        completed = run_cli("sweep", server.url, *options, "--", *client, "{url}")
    report = json.loads(completed.stdout)
    [cell] = report["faults"]
    assert (cell["outcome"], cell["party"], report["findings"]) == (expected_outcome, None, [])
    assert expected_detail in cell["detail"]
    recordings = "".join(path.read_text() for path in tmp_path.glob("*.jsonl"))
    assert server.find_secrets(completed.stdout + completed.stderr + recordings) == []
