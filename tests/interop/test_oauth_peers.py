"""The OAuth peers work with each other directly, so a failure through the proxy is the proxy's."""

import subprocess

import httpx
import pytest

from support.oauth_server import OAuthServer
from support.peers import get_peer_command


@pytest.mark.parametrize(
    ("client", "is_same_origin"),
    [("oauth_client.py", False), ("oauth_client.mjs 1.32", True), ("oauth_client.mjs 2 --auto", False)],
)
def test_sdk_client_logs_in_refreshes_and_steps_up(client, is_same_origin):
    with OAuthServer(is_same_origin) as server:
        completed = subprocess.run([*get_peer_command(client), server.url], capture_output=True, text=True, timeout=60)
    assert completed.stdout == "done\n", completed.stderr
    assert server.tool_calls == ["echo", "expire-token", "echo", "write"]
    assert server.grants[:2] == [("authorization_code", 200), ("refresh_token", 200)]
    assert server.grants[-1] == ("authorization_code", 200)


def test_token_for_other_resource_or_expired_token_gets_401():
    with OAuthServer() as server, httpx.Client(trust_env=False) as client:

        def get_status(token):
            return client.post(server.url, json={}, headers={"authorization": f"Bearer {token}"}).status_code

        form = {"grant_type": "client_credentials", "resource": server.url}
        issued = client.post(f"{server.issuer}/token", data=form, auth=(server.client_id, server.client_secret))
        token = issued.json()["access_token"]
        assert server.find_secrets(issued.text) == [token]
        assert get_status(token) == 400
        assert get_status(server.issue_token(resource=f"{server.origin}/other")) == 401
        server.token_lifetime = 0
        assert get_status(server.issue_token()) == 401
