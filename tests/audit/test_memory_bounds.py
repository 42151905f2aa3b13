"""An audit's memory is bounded for any traffic. Small limits are reached within a few thousand exchanges."""

import gc
import secrets
import sys
from itertools import count
from types import FunctionType, ModuleType
from weakref import WeakSet

import orjson
import pytest

from mcp_audit.audit.factory import create_audit
from mcp_audit.config.limits import Limits
from mcp_audit.config.settings import Settings
from mcp_audit.observations.types import FaultArmed, FaultFired, Request, ResponseChunk, ResponseEnd, ResponseHead
from mcp_audit.protocol.model import Message, Stream
from mcp_audit.rules import on
from support.origin import REVISION

SSE_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
PEER_INFO = {"name": "a", "version": "1"}


class TrafficGenerator:
    def __init__(self, **limits):
        self.audit = create_audit(
            Settings(limits=Limits(**{"sessions": 40, "remembered": 200, "open_calls": 40} | limits))
        )
        self.exchange_ids, self.streams = count(1), []

    def send_exchange(
        self,
        session,
        message,
        status=200,
        body=b"",
        should_end=True,
        url="http://a/mcp",
        fault_id=None,
        **response_headers,
    ):
        """Feed one exchange on a new connection, one second after the previous exchange. Return its ID."""
        exchange_id, feed = next(self.exchange_ids), self.audit.feed
        headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        headers |= {"mcp-session-id": session, "mcp-protocol-version": REVISION} if session else {}
        raw = orjson.dumps({"jsonrpc": "2.0", **message}) if message else b""
        feed(
            Request(
                exchange_id, exchange_id, "POST" if message else "GET", url, headers, raw, "127.0.0.1", str(exchange_id)
            )
        )
        if fault_id:
            feed(FaultFired(exchange_id, exchange_id, fault_id, "slows"))
        feed(ResponseHead(exchange_id, exchange_id, status, (SSE_HEADERS if status == 200 else {}) | response_headers))
        feed(ResponseChunk(exchange_id, exchange_id, body))
        if should_end:
            feed(ResponseEnd(exchange_id, exchange_id, "server", True))
        return exchange_id

    def open_session(self):
        session_id, handshake_fields = (
            secrets.token_hex(16),
            {"protocolVersion": REVISION, "capabilities": {"tools": {}}},
        )
        message = {"id": 0, "method": "initialize", "params": handshake_fields | {"clientInfo": PEER_INFO}}
        self.send_exchange(
            None,
            message,
            body=make_event() + make_event(0, handshake_fields | {"serverInfo": PEER_INFO}),
            **{"mcp-session-id": session_id},
        )
        self.send_exchange(session_id, {"method": "notifications/initialized"}, 202)
        return session_id

    def call_tool(self, session, status=200, has_response=True, text="", **options):
        id = secrets.token_hex(8)
        body = make_event() + make_event(id, {"content": [{"type": "text", "text": text}]}) * has_response
        message = {"id": id, "method": "tools/call", "params": {"name": id, "arguments": {"text": text}}}
        self.send_exchange(session, message, status, body * (status == 200), **options)

    def get_retained_bytes(self):
        """Return the bytes reachable from the audit, excluding the masker, whose byte limit is not configurable."""
        visited_ids, pending, total_bytes = {id(self.audit.masker)}, [self.audit], 0
        while pending:
            item = pending.pop()
            if id(item) not in visited_ids and not isinstance(item, type | ModuleType | FunctionType):
                visited_ids.add(id(item))
                total_bytes += sys.getsizeof(item)
                pending += [*gc.get_referents(item), *(item if type(item) is dict else ())]
        return total_bytes


def make_event(id=None, result=None):
    data = orjson.dumps({"jsonrpc": "2.0", "id": id, "result": result}) if result else b""
    return b"id: %b\ndata: %b\n\n" % (secrets.token_hex(8).encode(), data)


def add_undeleted_session(traffic):
    traffic.call_tool(traffic.open_session())


def call_unknown_session(traffic):
    traffic.call_tool(secrets.token_hex(16), 404)


def add_unanswered_call(traffic):
    traffic.call_tool(traffic.open_session(), has_response=False)


def call_with_long_session_id(traffic):
    traffic.call_tool(secrets.token_hex(5000), url=f"http://a/{secrets.token_hex(4)}")


def send_to_open_streams(traffic):
    if len(traffic.streams) < 10:
        traffic.streams.append(traffic.send_exchange(traffic.open_session(), None, should_end=False))
    for exchange_id in traffic.streams:
        traffic.audit.feed(ResponseChunk(traffic.audit.context.now, exchange_id, make_event()))


@pytest.mark.parametrize(
    "step",
    [add_undeleted_session, call_unknown_session, add_unanswered_call, call_with_long_session_id, send_to_open_streams],
)
def test_memory_is_bounded_under_sustained_traffic(step):
    traffic, sizes = TrafficGenerator(), []
    for index in range(1, 901):
        step(traffic)
        if index % 75 == 0:
            sizes.append(traffic.get_retained_bytes())
    assert max(sizes[6:]) < max(sizes[:6]) * 1.05, sizes
    assert traffic.audit.internal_errors == {}


def test_session_with_open_stream_is_not_evicted():
    traffic = TrafficGenerator()
    stream_id = traffic.send_exchange(session := traffic.open_session(), None, should_end=False)
    for _ in range(100):
        traffic.open_session()
    ping = b'id: p\ndata: {"jsonrpc":"2.0","id":1,"method":"ping"}\n\n'
    traffic.audit.feed(ResponseChunk(traffic.audit.context.now, stream_id, ping))
    traffic.send_exchange(session, {"id": 1, "result": {}}, 202)
    assert (traffic.audit.tracker.calls.open_calls, traffic.audit.findings.get_active_findings()) == ({}, [])


def test_abandoned_calls_are_evicted_with_their_sessions():
    traffic = TrafficGenerator(open_calls=10_000)
    for _ in range(600):
        traffic.call_tool(traffic.open_session(), has_response=False)
    assert 0 < len(traffic.audit.tracker.calls.open_calls) < 100
    assert traffic.audit.context.unaudited == {}


def test_event_index_does_not_retain_state_of_evicted_sessions():
    class RuleState:
        pass

    traffic, states, sessions = TrafficGenerator(sessions=40, remembered=4000), WeakSet(), WeakSet()

    def store_state(message):
        sessions.add(message.session)
        states.add(message.session.state(RuleState))

    traffic.audit.add_listener(on.message(method="tools/call"), store_state)
    for _ in range(400):
        traffic.call_tool(traffic.open_session())
    gc.collect()
    assert len(sessions) == 400  # the event index references each
    assert 20 <= len(states) <= 40
    assert sum(bool(session.capabilities or session.peer_names) for session in sessions) == len(states)


@pytest.mark.parametrize(("status", "outcome"), [(200, "recovered"), (503, "gave-up")])
def test_tracked_firings_with_large_messages_have_bounded_memory(status, outcome):
    traffic = TrafficGenerator(open_call_bytes=10_000_000)
    traffic.audit.feed(FaultArmed(0, 1, "delay:for=1s,times=all"))
    session = traffic.open_session()
    for _ in range(100):
        traffic.call_tool(session, status, text="." * 1_000_000, fault_id=1)
    assert traffic.get_retained_bytes() < 100_000_000
    recoveries = traffic.audit.recovery_tracker
    assert (recoveries.faults[1].fired_count, recoveries.faults[1].final_outcome.result) == (100, outcome)


@pytest.fixture
def disabled_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def count_instances(object_type):
    return sum(type(item) is object_type for item in gc.get_objects())


def test_evicted_streams_are_freed_without_full_collection(disabled_gc):
    traffic, initial_count = TrafficGenerator(), count_instances(Stream)
    session = traffic.open_session()
    for _ in range(1000):
        traffic.call_tool(session)
        gc.collect(0)
    assert count_instances(Stream) - initial_count <= 200


def test_large_messages_are_freed_with_gc_disabled(disabled_gc):
    traffic, initial_count = TrafficGenerator(), count_instances(Message)
    session = traffic.open_session()
    for _ in range(60):
        traffic.call_tool(session, text="." * 1_000_000)
    assert count_instances(Message) - initial_count < 40


def test_very_large_message_is_freed_within_two_calls(disabled_gc):
    traffic, initial_count = TrafficGenerator(), count_instances(Message)
    session = traffic.open_session()
    for _ in range(6):
        traffic.call_tool(session, text="." * 33_000_000)
        assert count_instances(Message) - initial_count <= 4
