"""Real SDK pairs through the live proxy. Each finding expected here was confirmed in the spec's text."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from subprocess import run

import pytest

from support.peers import get_peer_command
from support.processes import Proxy

# "The server SHOULD immediately send" a priming event, says 2025-11-25. Without an event store, the SDK sends none.
PRIMING_MISSING = {("priming-event-missing", "server")}
# The reference server asks a 2025-06-18 client to fill in an array, which forms allow only from 2025-11-25.
ARRAY_IN_FORM = {("params-schema-invalid", "server")}

# For each server, its concurrent clients and the revision that each should negotiate.
PAIRS = {
    "everything.mjs sse": {"client.mjs 1.4": "2024-11-05", "client.mjs 2": "2025-11-25"},
    "server.py sse": {"client.mjs 1.4": "2024-11-05"},
    "server.mjs 1.4 sse": {"client.py": "2024-11-05"},
    "server.mjs 1.12": {"client.mjs 1.32": "2025-03-26"},
    "server.mjs 1.17 stateless": {"client.mjs 2 --auto": "2025-06-18"},
    "everything.mjs": {
        "client.mjs 1.12": "2025-03-26",
        "client.mjs 1.32": "2025-11-25",
        "client.py --auto": "2025-11-25",
    },
    "server.py": {"client.mjs 1.17": "2025-06-18", "client.mjs 2": "2025-11-25", "client.mjs 2 --auto": "2026-07-28"},
    "server.mjs 2 modern": {"client.mjs 1.32": "2025-11-25", "client.py --auto": "2026-07-28"},
}
FINDINGS = {"server.mjs 2 modern": PRIMING_MISSING}
REVISION_PATTERN = re.compile(r'"result":\{.*?"protocolVersion":"([\d-]+)"|"(resultType)":')

both_paths = pytest.mark.parametrize("path", ["--fast", "--no-fast"])


def run_client(client, url):
    return run([*get_peer_command(client), url], capture_output=True, text=True, timeout=100)


def get_findings(report):
    assert report["unaudited"] == {}
    return {(finding["rule"], finding["party"]) for finding in report["findings"]}


def read_recorded_values(proxy, kind, field):
    lines = map(json.loads, proxy.recording.read_text().splitlines())
    return [line[field] for line in lines if line.get("type") == kind]


@both_paths
@pytest.mark.parametrize("server", PAIRS)
def test_sdk_pairs_have_no_false_positives(get_server_url, tmp_path, server, path):
    clients = PAIRS[server]
    with Proxy(tmp_path, get_server_url(server), path) as proxy, ThreadPoolExecutor() as threads:
        for completed in threads.map(lambda client: run_client(client, proxy.url), clients):
            assert completed.stdout == "done\n", completed.stderr
        report = proxy.finish()
    assert get_findings(report) == FINDINGS.get(server, set())
    assert report["calls"] == []
    assert report["totals"]["calls"] >= 8 * len(clients)
    matches = REVISION_PATTERN.findall("\n".join(map(str, read_recorded_values(proxy, "data", "data"))))
    assert {version or "2026-07-28" for version, _ in matches} == set(clients.values())
    if server.endswith(" sse"):
        posts = [url for url in read_recorded_values(proxy, "request", "url") if "?" in url]
        assert len(posts) >= 8 * len(clients)
        assert all(re.search(r"\?session_?[iI]d=masked-long-\w+$", url) for url in posts)
    elif "2026-07-28" not in clients.values():
        probed = "server/discover" in str(read_recorded_values(proxy, "request", "body"))
        assert probed == any("--auto" in client for client in clients)


def test_form_invalid_for_older_revision_is_server_finding(get_server_url, tmp_path):
    with Proxy(tmp_path, get_server_url("everything.mjs")) as proxy:
        assert run_client("client.mjs 1.17", proxy.url).returncode == 1
        assert get_findings(proxy.finish()) == ARRAY_IN_FORM
