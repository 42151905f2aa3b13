"""The SDK clients log in, refresh and step up through the proxy, in forward mode and with --oauth."""

import os
import subprocess

import pytest

from support.oauth_server import OAuthServer, get_proxy_environment
from support.peers import get_peer_command
from support.processes import Mitmdump, Proxy

CLIENTS = ["oauth_client.py", "oauth_client.mjs 1.32", "oauth_client.mjs 2 --auto"]


def run_client(client, url, server, environment=None):
    server.tool_calls.clear()
    server.grants.clear()
    command, environment = [*get_peer_command(client), url], os.environ | (environment or {})
    completed = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert completed.stdout == "done\n", completed.stderr
    assert server.tool_calls == ["echo", "expire-token", "echo", "write"]
    assert server.grants[:2] == [("authorization_code", 200), ("refresh_token", 200)]
    assert server.grants[-1] == ("authorization_code", 200)


@pytest.mark.parametrize(("mode", "is_same_origin"), [("forward", False), ("--fast", False), ("--no-fast", True)])
def test_sdk_clients_log_in_without_false_alarm_or_leaked_secret(tmp_path, mode, is_same_origin):
    with OAuthServer(is_same_origin) as server:
        is_forward = mode == "forward"
        with Mitmdump(tmp_path) if is_forward else Proxy(tmp_path, server.url, "--oauth", mode) as proxy:
            for client in CLIENTS:
                if is_forward:
                    run_client(client, server.url, server, get_proxy_environment(proxy.port))
                else:
                    run_client(client, proxy.url, server)
            report = proxy.finish()
    assert {(login["server"], login["issuer"], login["status"]) for login in report["logins"]} == {
        (server.url, server.issuer, "completed")
    }
    assert {login["kind"] for login in report["logins"]} == {"login", "refresh", "step-up"}
    assert [(finding["rule"], finding["party"]) for finding in report["findings"]] == []
    assert server.find_secrets(proxy.output + proxy.report_path.read_text() + proxy.recording.read_text()) == []
