"""Proxy behavior with no fault armed, on every proxy path."""

import gzip
import json
from contextlib import ExitStack

import pytest

from support.origin import TEXT
from support.processes import wait_until


@pytest.mark.parametrize("form", ["sse", "gzip", "length"])
def test_stream_is_forwarded_and_audited(proxy_path, form):
    before = proxy_path.proxy.send_command("report")["totals"]["messages"]
    with proxy_path.create_client() as client:
        response = client.call(steps=2, form=form)
    assert (response.received_events, response.error) == (["priming", 1, 2, "result"], None)
    assert response.response.http_version == ("HTTP/2" if proxy_path.name == "http2" else "HTTP/1.1")
    assert response.headers.get("content-encoding") == ("gzip" if form == "gzip" else None)
    assert ("content-length" in response.headers) == (form == "length")
    assert proxy_path.proxy.send_command("report")["totals"]["messages"] == before + 7


def test_events_are_forwarded_before_stream_ends(proxy_path, origin):
    with proxy_path.create_client() as client, client.open_call(steps=1, hold=True) as response:
        assert response.read(events=2).received_events == ["priming", 1]
        origin.release.set()
        assert response.read().received_events == ["priming", 1, "result"]


@pytest.mark.breaks("tool-result-oversized")
def test_large_result_is_delivered_complete(proxy_path):
    with proxy_path.create_client() as client:
        response = client.call(form="json", size=3_000_000)
    assert json.loads(response.body)["result"]["content"][0]["text"] == TEXT + "." * 3_000_000


def test_concurrent_streams_all_complete(proxy_path, origin):
    with proxy_path.create_client() as client, ExitStack() as stack:
        responses = [stack.enter_context(client.open_call(hold=True)).read(events=1) for _ in range(8)]
        origin.release.set()
        assert [response.read().received_events for response in responses] == [["priming", "result"]] * 8


def test_client_disconnect_closes_upstream(proxy_path, origin):
    """In 2026-07-28, closing the stream cancels the call."""
    before = origin.disconnect_count
    with proxy_path.create_client(is_stateless=True) as client, client.open_call(steps=1, hold=True) as response:
        assert response.read(events=1).received_events == [1]
    assert wait_until(lambda: origin.disconnect_count > before)


def test_non_mcp_traffic_is_forwarded_unaudited(proxy_path):
    before, body = proxy_path.proxy.send_command("report")["totals"], gzip.compress(bytes(range(256)))
    with proxy_path.create_client(is_stateless=True) as client:
        assert client.http.post(proxy_path.url.replace("/mcp", "/echo"), content=body).content == body
    assert proxy_path.proxy.send_command("report")["totals"] == before


@pytest.mark.breaks("session-id-missing")
def test_repeated_finding_is_printed_once_and_masked(proxy_path):
    with proxy_path.create_client() as client:
        del client.headers["mcp-session-id"]
        client.headers["authorization"] = "Bearer s3cr3t-t0ken-of-the-user"
        assert [client.call().status for _ in range(2)] == [400, 400]
    proxy_path.proxy.expect(r"error\[session-id-missing\] the client")
    assert proxy_path.proxy.output.count("error[session-id-missing]") <= 3  # once per upstream server
    for text in proxy_path.proxy.output, json.dumps(proxy_path.proxy.send_command("report")):
        assert client.session not in text and "s3cr3t" not in text


def test_redirect_location_points_to_proxy(proxy_path, origin):
    with proxy_path.create_client(is_stateless=True) as client:
        location = client.http.get(proxy_path.url.replace("/mcp", "/old")).headers["location"]
    assert location == (proxy_path.url if proxy_path.name in ("fast", "flow") else origin.url)


@pytest.mark.parametrize("proxy_path", ["fast", "flow"], indirect=True)
def test_host_header_is_rewritten_unless_rebound(proxy_path, origin):
    with proxy_path.create_client() as client:
        assert origin.requests[-1][1]["host"] == origin.origin.removeprefix("http://")
        client.http.get(proxy_path.url.replace("/mcp", "/echo"), headers={"host": "rebound.example"})
    assert origin.requests[-1][1]["host"] == "rebound.example"
