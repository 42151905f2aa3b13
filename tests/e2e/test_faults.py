"""What the client receives under each fault kind, on every proxy path."""

import json

import httpx
import pytest

from support.origin import TEXT
from support.processes import wait_until

ALL_EVENTS = ["priming", 1, 2, 3, "result"]
http1_and_2 = pytest.mark.parametrize("proxy_path", ["fast", "fast-forward-tls", "flow", "http2"], indirect=True)


@pytest.mark.parametrize("how", ["abort", "reset", "end"])
def test_cut_after_events_is_resumable(proxy_path, how):
    proxy_path.arm_faults(f"cut:after=2,how={how}")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ["priming", 1]
        assert (response.error is None) == (how == "end")
        if how != "end" and proxy_path.name in ("fast", "fast-forward", "flow"):
            assert type(response.error) is (httpx.ReadError if how == "reset" else httpx.RemoteProtocolError)
        assert client.resume(response).received_events == [2, 3, "result"]
    assert proxy_path.get_last_outcome() == "recovered"


def test_cut_before_response_is_resumable(proxy_path):
    proxy_path.arm_faults("cut:at=before-response")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ALL_EVENTS[:-1] and response.error
        assert client.resume(response).received_events == ["result"]


def test_cut_mid_event_is_resumable(proxy_path):
    proxy_path.arm_faults("cut:at=mid-event")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ["priming"] and response.error
        assert b'data: {"jsonrpc"' in response.body and not response.body.endswith(b"\n")
        assert client.resume(response).received_events == ALL_EVENTS[1:]
    assert proxy_path.get_last_outcome() == "recovered"


def test_timed_cut_of_idle_stream_keeps_other_stream(proxy_path, origin):
    proxy_path.arm_faults("cut:tool=doomed,after=200ms")
    with proxy_path.create_client() as client, client.open_call(hold=True) as sibling:
        response = client.call("doomed", hold=True)
        assert response.received_events == ["priming"] and response.error
        origin.release.set()
        assert (sibling.read().received_events, sibling.error) == (["priming", "result"], None)
        assert client.resume(response).received_events == ["result"]


@http1_and_2
@pytest.mark.parametrize("form", ["gzip", "length"])
def test_cut_of_gzip_or_fixed_length_body_is_resumable(proxy_path, form):
    proxy_path.arm_faults("cut:after=2,how=end")
    with proxy_path.create_client() as client:
        response = client.call(steps=3, form=form)
        assert (response.received_events, response.error) == (["priming", 1], None)
        assert client.resume(response).received_events == [2, 3, "result"]


@http1_and_2
@pytest.mark.parametrize("at", ["before-headers", "mid-event"])
def test_retry_after_cut_json_response_is_executed_twice(proxy_path, at):
    proxy_path.arm_faults(f"cut:at={at}")
    with proxy_path.create_client() as client:
        response = client.call(form="json")
        assert response.error and response.status == (None if at == "before-headers" else 200)
        assert not response.body.endswith(b"}}")
        assert client.call(form="json").status == 200
    assert proxy_path.get_last_outcome() == "executed-twice"


@pytest.mark.parametrize("upstream", ["close", "keep"])
def test_cut_closes_upstream_unless_upstream_is_keep(proxy_path, origin, upstream):
    proxy_path.arm_faults(f"cut:after=1,upstream={upstream}")
    before = origin.disconnect_count
    with proxy_path.create_client() as client:
        response = client.call(steps=1, hold=True)
        if upstream == "close":
            wait_until(lambda: origin.disconnect_count > before)
        client.post({"id": "ping", "method": "ping"})
        origin.release.set()
        assert client.resume(response).received_events == [1, "result"]
    assert origin.disconnect_count == before + (upstream == "close")


@http1_and_2
@pytest.mark.breaks("last-event-id-wrong")
def test_stale_cursor_is_client_wrong_data(proxy_path):
    proxy_path.arm_faults("cut:after=1", "cut:stream=resume,after=1")
    with proxy_path.create_client() as client:
        first = client.call(steps=3)
        assert client.resume(first).received_events == [1]
        assert client.resume(first).received_events == ALL_EVENTS[1:]
    fault = proxy_path.proxy.send_command("report")["faults"][-1]
    assert (fault["outcome"], fault["party"], fault["failed"]) == ("wrong-data", "client", True)


@http1_and_2
def test_withheld_events_are_delivered_on_resume(proxy_path):
    proxy_path.arm_faults("cut:after=1,withhold=2")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ["priming"]
        assert client.resume(response).received_events == ALL_EVENTS[1:]
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_cut_cancels_stateless_call(proxy_path, origin):
    proxy_path.arm_faults("cut:after=1")
    before = origin.disconnect_count
    with proxy_path.create_client(is_stateless=True) as client:
        response = client.call(steps=1, hold=True)
    assert response.received_events == [1] and response.error
    assert wait_until(lambda: origin.disconnect_count > before)


def test_manual_cut_is_resumable(proxy_path, origin):
    with proxy_path.create_client() as client, client.open_call(hold=True) as response:
        response.read(events=1)
        assert "tools/call" in proxy_path.proxy.send_command("cut")["what"]
        assert response.read().error
        origin.release.set()
        assert client.resume(response).received_events == ["result"]
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_poll_ends_stream_with_retry_field(proxy_path):
    proxy_path.arm_faults("poll:retry=0ms")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert (response.received_events, response.error) == (["priming"], None) and response.body.endswith(
            b"retry: 0\n\n"
        )
        assert client.resume(response).received_events == ALL_EVENTS[1:]
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_delay_does_not_block_other_calls(proxy_path):
    proxy_path.arm_faults("delay:after=1,for=400ms")
    with proxy_path.create_client() as client, client.open_call(steps=3) as response:
        assert response.read(events=1).received_events == ["priming"]
        assert client.call(steps=3).received_events == ALL_EVENTS
        assert (response.read().received_events, response.error) == (ALL_EVENTS, None)


@http1_and_2
def test_stall_withholds_response_until_resume(proxy_path):
    proxy_path.arm_faults("stall:for=200ms")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ALL_EVENTS[:-1] and response.error
        assert client.resume(response).received_events == ["result"]


@http1_and_2
def test_throttle_splits_response_into_chunks(proxy_path):
    proxy_path.arm_faults("throttle:bps=600")
    with proxy_path.create_client() as client:
        response = client.call()
    assert response.received_events == ["priming", "result"] and len(response.chunks) > 2


@http1_and_2
@pytest.mark.parametrize(
    ("spec", "expected_events"),
    [
        ("drop", ["priming", 2, 3, "result"]),
        ("drop:after=2", ["priming", 1, 3, "result"]),
        ("duplicate", ["priming", 1, 1, 2, 3, "result"]),
        ("reorder", ["priming", 2, 1, 3, "result"]),
        ("rewrite:path=params.progress,value=9", ["priming", 9, 2, 3, "result"]),
        ('inject:message={"method":"x","params":{"progress":7}}', ["priming", 7, 1, 2, 3, "result"]),
    ],
)
def test_event_faults_alter_events_without_findings(proxy_path, spec, expected_events):
    proxy_path.arm_faults(spec)
    with proxy_path.create_client() as client:
        assert client.call(steps=3, form="gzip").received_events == expected_events


@http1_and_2
def test_chained_faults_all_apply(proxy_path):
    proxy_path.arm_faults("drop", "duplicate", "reframe:as=crlf")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
    assert response.received_events == ["priming", 2, 2, 3, "result"] and response.body.endswith(b"\r\n\r\n")


@http1_and_2
@pytest.mark.parametrize("how", ["truncate", "utf8"])
def test_corrupt_makes_one_event_unparsable(proxy_path, how):
    proxy_path.arm_faults(f"corrupt:how={how}")
    with proxy_path.create_client() as client:
        lines = [line for line in client.call(steps=1).body.splitlines() if line.startswith(b"data: {")]
    with pytest.raises(json.JSONDecodeError if how == "truncate" else UnicodeDecodeError):
        json.loads(lines[0][6:].decode())
    assert "result" in json.loads(lines[1][6:])


@http1_and_2
def test_status_fault_responds_without_forwarding(proxy_path, origin):
    proxy_path.arm_faults("status:code=503,retry-after=0s,nth=2,times=2")
    before = origin.call_count
    with proxy_path.create_client() as client:
        responses = [client.call() for _ in range(4)]
    assert [response.status for response in responses] == [200, 503, 503, 200]
    assert responses[1].headers["retry-after"] == "0" and origin.call_count == before + 2
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_expire_session_returns_404_for_one_session(proxy_path):
    proxy_path.arm_faults("expire-session")
    with proxy_path.create_client() as other, proxy_path.create_client() as client:
        assert client.call().status == 404
        assert client.send("DELETE").status == 404
        assert other.call(steps=1).status == 200
    with proxy_path.create_client() as new_client:
        assert new_client.call().status == 200
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_outage_breaks_all_streams_until_cleared(proxy_path, origin):
    proxy_path.arm_faults("outage:tool=last,for=60m")
    with proxy_path.create_client() as client, client.open_call(hold=True) as sibling:
        sibling.read(events=1)
        response = client.call("last")
        assert response.error and sibling.read().error
        assert client.resume(response).status is None
        proxy_path.proxy.send_command("clear")
        origin.release.set()
        assert client.resume(response).received_events == client.resume(sibling).received_events == ["result"]
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_lost_response_without_retry_is_gave_up(proxy_path, origin):
    proxy_path.arm_faults("lose-response")
    before = origin.call_count
    with proxy_path.create_client() as client:
        response = client.call(steps=2)
        client.send("DELETE")
    assert (response.status, origin.call_count) == (None, before + 1)
    assert proxy_path.get_last_outcome() == "gave-up"


@http1_and_2
@pytest.mark.parametrize("fault", ["lose-response", "cut:after=1,withhold=2"])
def test_fault_withholding_server_request_cuts_immediately(proxy_path, origin, fault):
    origin.release.clear()
    proxy_path.arm_faults(fault)
    with proxy_path.create_client() as client:
        response = client.call(ask=True, hold=True)
    assert isinstance(response.error, httpx.RemoteProtocolError | httpx.ReadError)


@http1_and_2
def test_strip_removes_event_ids_and_headers(proxy_path, origin):
    proxy_path.arm_faults("strip:ids", "strip:header=Cache-Control", "strip:header=x-trace,from=request")
    with proxy_path.create_client() as client:
        response = client.send("POST", client.build_message(steps=3), **{"x-trace": "1"})
    assert response.received_events == ALL_EVENTS and b"id: " not in response.body
    assert "cache-control" not in response.headers and "x-trace" not in origin.requests[-1][1]


@http1_and_2
@pytest.mark.parametrize(
    ("form", "expected_bytes"),
    [
        ("crlf", b"}\r\n\r\n"),
        ("cr", b"}\r\r"),
        ("comments", b": a comment"),
        ("bom", b"\xef\xbb\xbfid"),
        ("multiline", b",\ndata: "),
    ],
)
def test_reframed_stream_has_same_events(proxy_path, form, expected_bytes):
    proxy_path.arm_faults(f"reframe:as={form}")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
    assert response.received_events == ALL_EVENTS and expected_bytes in response.body
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_split_character_keeps_body_intact(proxy_path):
    proxy_path.arm_faults("reframe:as=split-character")
    with proxy_path.create_client() as client:
        response = client.call(form="json")
    assert response.chunks[0].endswith("✓".encode()[:1]) or len(response.chunks) == 1  # a slow reader gets both at once
    assert json.loads(response.body)["result"]["content"][0]["text"] == TEXT
    assert proxy_path.get_last_outcome() == "recovered"


@http1_and_2
def test_reframe_converts_between_json_and_sse(proxy_path):
    with proxy_path.create_client() as client:
        proxy_path.arm_faults("reframe:as=sse", "reframe:as=priming")
        assert client.call(form="json").received_events == ["priming", "result"]
        proxy_path.arm_faults("reframe:as=json")
        response = client.call(steps=2)
    assert response.headers["content-type"] == "application/json" and "result" in json.loads(response.body)


@http1_and_2
def test_unreached_fault_is_not_triggered(proxy_path):
    proxy_path.arm_faults("cut:after=9")
    with proxy_path.create_client() as client:
        assert client.call(steps=3).received_events == ALL_EVENTS
    assert proxy_path.get_last_outcome() == "not-triggered"


@http1_and_2
def test_poll_applies_to_resumed_stream(proxy_path):
    proxy_path.arm_faults("poll:retry=0ms", "poll:stream=resume,retry=0ms")
    with proxy_path.create_client() as client:
        first = client.call(steps=3)
        second = client.resume(first)
        assert (second.status, second.body, second.error) == (200, b"retry: 0\n\n", None)
        assert client.resume(first).received_events == ALL_EVENTS[1:]


@http1_and_2
@pytest.mark.parametrize("first", ["throttle:bps=5000", "reframe:as=split-character"])
def test_cut_applies_to_fragmented_response(proxy_path, first):
    proxy_path.arm_faults(first, "cut:after=2")
    with proxy_path.create_client() as client:
        response = client.call(steps=3)
        assert response.received_events == ["priming", 1] and response.error
        assert client.resume(response).received_events == [2, 3, "result"]


# httpx sends no RST_STREAM on HTTP/2.
@pytest.mark.parametrize("proxy_path", ["fast", "fast-forward-tls", "flow"], indirect=True)
def test_disconnect_during_delay_keeps_later_fault_armed(proxy_path, origin):
    proxy_path.arm_faults("delay:after=1,for=60m", "cut:after=2")
    with proxy_path.create_client() as client:
        with client.open_call(steps=1, hold=True) as abandoned:
            abandoned.read(events=1)
            wait_until(lambda: any(stream["events"] == 2 for stream in proxy_path.proxy.send_command("streams")))
        wait_until(lambda: not proxy_path.proxy.send_command("streams"))
        origin.release.set()
        assert client.resume(abandoned).received_events == [1, "result"]
        response = client.call(steps=1)
        assert response.received_events == ["priming", 1] and client.resume(response).received_events == ["result"]
