"""Traffic past every default limit: the bytes pass, memory stays under its cap, and the report names the gap."""

import json
import socket
import ssl
import time
import zlib

import pytest
from h2.connection import H2Connection
from h2.events import StreamEnded

from support.http_client import HttpClient
from support.ops_helpers import PATH_OPTIONS, UnrecordedProxy, get_violated_rule_ids, linux_only
from support.oversized_responses import MEGABYTE, OversizedOrigin, make_compression_bomb
from support.processes import TIMEOUT_SECONDS, wait_until

pytestmark = linux_only
MAX_GROWTH_MEGABYTES = 250  # under four times the size limit


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with OversizedOrigin(tmp_path_factory.mktemp("origin")) as running:
        yield running


@pytest.fixture(scope="module", params=PATH_OPTIONS)
def shared_proxy(request, origin):
    with UnrecordedProxy(origin.url, *PATH_OPTIONS[request.param]) as running:
        yield running


@pytest.fixture
def proxy(shared_proxy):
    """Yield the proxy, then assert that it still serves, within its memory limit and without violations."""
    shared_proxy.before = shared_proxy.send_command("report")["unaudited"]
    shared_proxy.get_rss_megabytes(peak=True)
    before = shared_proxy.get_rss_megabytes()
    yield shared_proxy
    with HttpClient(shared_proxy.url) as http_client:
        assert http_client.call().received_events == ["priming", "result"]
    report = shared_proxy.send_command("report")
    assert shared_proxy.get_rss_megabytes(peak=True) < before + MAX_GROWTH_MEGABYTES
    assert get_violated_rule_ids(report) == []
    assert report["internal_errors"] == []


def get_new_unaudited_reasons(proxy):
    now = proxy.send_command("report")["unaudited"]
    return " ".join(reason for reason in now if now[reason] != proxy.before.get(reason))


def open_oversized_call(http_client, generator_name):
    return http_client.open("POST", http_client.build_message(), **{"x-generator": generator_name})


def compute_checksum(response):
    value = 0
    for chunk in response.response.iter_raw():
        value = zlib.crc32(chunk, value)
    return value


@pytest.mark.parametrize(
    ("generator_name", "reason"),
    [
        ("endless_line", "message-size-limit"),
        ("compression_bomb", "decompression-limit"),
        ("deep_json", "message-depth-limit"),
        ("wide_json", "message-value-limit"),
        ("distinct_event_ids", ""),
    ],
)
def test_oversized_response_is_forwarded_unchanged(proxy, origin, generator_name, reason):
    with HttpClient(proxy.url) as http_client, open_oversized_call(http_client, generator_name) as response:
        assert compute_checksum(response) == origin.checksum
    assert reason in get_new_unaudited_reasons(proxy)


def test_request_compression_bomb_is_forwarded(proxy):
    with HttpClient(proxy.url) as http_client:
        headers = http_client.headers | {"content-encoding": "gzip"}
        assert (
            http_client.http.post(
                proxy.url.replace("/mcp", "/echo"), content=make_compression_bomb(), headers=headers
            ).content
            == make_compression_bomb()
        )
    assert "request-body-missing" in get_new_unaudited_reasons(proxy)


def test_chunked_upload_is_not_fully_buffered(proxy, origin):
    with HttpClient(proxy.url) as http_client:
        sink = proxy.url.replace("/mcp", "/sink")
        assert http_client.http.post(sink, content=iter([MEGABYTE] * 750)).text == str(750 << 20)


def wait_until_stalled(origin):
    def is_stalled():
        sent = origin.sent_bytes
        time.sleep(0.5)
        return origin.sent_bytes == sent > 0

    wait_until(is_stalled)
    assert origin.sent_bytes < 50 << 20


def test_slow_reader_blocks_only_own_stream(proxy, origin):
    with (
        HttpClient(proxy.url) as slow,
        HttpClient(proxy.url) as other,
        open_oversized_call(slow, "long_stream") as response,
    ):
        wait_until_stalled(origin)
        assert other.call().received_events == ["priming", "result"]
        assert compute_checksum(response) == origin.checksum


def test_exhausted_http2_window_applies_backpressure(tmp_path, origin):
    tls_context = ssl.create_default_context()
    tls_context.check_hostname, tls_context.verify_mode = False, ssl.CERT_NONE
    tls_context.set_alpn_protocols(["h2"])
    client, origin.sent_bytes, value, has_ended = H2Connection(), 0, 0, False
    with (
        HttpClient(origin.url) as http_client,
        UnrecordedProxy(origin.tls_url, "--ca", origin.ca, env={"HOME": str(tmp_path)}) as proxy,
        tls_context.wrap_socket(socket.create_connection(("127.0.0.1", proxy.port), TIMEOUT_SECONDS)) as connection,
    ):
        line = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/mcp"}
        client.initiate_connection()
        client.send_headers(1, [*(line | http_client.headers | {"x-generator": "long_stream"}).items()])
        client.send_data(1, json.dumps({"jsonrpc": "2.0", **http_client.build_message()}).encode(), end_stream=True)
        connection.sendall(client.data_to_send())
        wait_until_stalled(origin)
        for stream in None, 1:
            client.increment_flow_control_window(1 << 30, stream)
        while not has_ended:
            connection.sendall(client.data_to_send())
            data = connection.recv(1 << 20)
            assert data
            for event in client.receive_data(data):
                value, has_ended = (
                    zlib.crc32(getattr(event, "data", b""), value),
                    has_ended or type(event) is StreamEnded,
                )
    assert value == origin.checksum
