"""Conforming clients and a conforming server on an unreliable network: no partial capture causes a finding."""

import random
from copy import replace
from dataclasses import dataclass, field
from itertools import count

import pytest

from mcp_audit.config.limits import Limits
from mcp_audit.observations.types import Gap, Request, ResponseChunk, Stop
from support.conversation import Conversation, call, event, notification, prime, progress, request, result
from support.resuming import LOG, SplitViewConversation

SEEDS = [*range(30), 42, 62]  # in 42 and 62, two unrelated aborts follow equal idle times
RETRY_SECONDS = 0.2
TOLERATED_RULE_IDS = {"reconnect-late"}  # the model resumes its streams one after another


@dataclass(eq=False)
class SimulatedStream:
    call_id: int | None  # None for the standalone stream
    stored_events: list = field(default_factory=list)  # by the server: (event ID, message or None)
    response: object = None  # the open connection
    sent_count: int = 0
    read_count: int = 0  # sent events after this index are in flight
    server_request_id: int | None = None  # the server's request that blocks the call
    is_finished: bool = False
    is_cancelled: bool = False


class SimulatedSession:
    """Simulates one session. Each public method applies one action to a stream."""

    def __init__(self, conversation, rng):
        self.conversation, self.rng, self.request_ids, self.event_ids = (
            conversation.handshake(),
            rng,
            count(1),
            count(1),
        )
        self.supports_polling = conversation.revision == "2025-11-25"
        self.streams = [SimulatedStream(None, response=conversation.get().stream())]

    def start_call(self, _):
        stream = SimulatedStream(id := next(self.request_ids))
        stream.response = self.conversation.post(call(id, token=id, n=id)).stream()
        self.streams.append(stream)
        if self.supports_polling:
            self._store_event(stream, None)

    def emit_message(self, stream):
        if stream.is_finished or stream.server_request_id or stream.is_cancelled:
            return
        choice = self.rng.randrange(6) if stream.call_id else 0
        if choice == 1:
            stream.server_request_id = next(self.request_ids)
            self._store_event(stream, request(stream.server_request_id, "roots/list"))
        elif choice == 2:
            stream.is_finished = True
            self._store_event(stream, result(stream.call_id))
        else:
            self._store_event(stream, progress(stream.call_id, len(stream.stored_events)) if choice else LOG)

    def read_events(self, stream):
        while stream.read_count < stream.sent_count:
            message, stream.read_count = stream.stored_events[stream.read_count][1], stream.read_count + 1
            if message and "method" in message and "id" in message:
                self.conversation.post(result(message["id"], {"roots": []})).status(202)
                stream.server_request_id = None
        if stream.is_finished and stream.read_count == len(stream.stored_events):
            self._end_response(stream, "server")
            self.streams.remove(stream)

    def cancel_call(self, stream):
        if stream.call_id and self.rng.random() < 0.3:
            self._abandon_call(stream)

    def abort_connection(self, stream):
        """Simulate a network failure that drops the in-flight events."""
        stream.sent_count = stream.read_count
        self._end_response(stream, "server", clean=False)

    def cut_connection(self, stream):
        self.read_events(stream)
        if (response := stream.response) is not None:
            stream.response = None
            self.emit_message(stream)
            for unsent_event in stream.stored_events[stream.sent_count :]:
                response.send(self._render_event(*unsent_event), view="sent")
            response.fault().end("proxy", clean=self.rng.random() < 0.5)

    def close_for_polling(self, stream):
        self.read_events(stream)
        if self.supports_polling and stream.response and stream.stored_events:
            stream.response.send(b"retry: %d\n\n" % (RETRY_SECONDS * 1000))
            self._end_response(stream, "server")

    def reconnect_stream(self, stream, advance_clock):
        if not stream.read_count:
            if stream.call_id:
                self._abandon_call(stream)
            else:
                stream.stored_events, stream.sent_count, stream.response = [], 0, self.conversation.get().stream()
            return
        advance_clock(RETRY_SECONDS)
        if self.rng.random() < 0.1:
            self.conversation.get(stream.stored_events[stream.read_count - 1][0]).injected(503)
        stream.response = self.conversation.get(stream.stored_events[stream.read_count - 1][0]).stream()
        self._flush_events(stream)

    def _abandon_call(self, stream):
        self.conversation.post(notification("cancelled", requestId=stream.call_id)).status(202)
        self.emit_message(stream)  # races with the cancellation
        self._end_response(stream, "client", clean=False)
        self.streams.remove(stream)

    def _store_event(self, stream, message):
        stream.stored_events.append((str(next(self.event_ids)), message))
        self._flush_events(stream)

    def _flush_events(self, stream):
        if stream.response is not None:
            stream.response.send(
                *(self._render_event(*stored_event) for stored_event in stream.stored_events[stream.sent_count :])
            )
            stream.sent_count = len(stream.stored_events)

    def _end_response(self, stream, ended_by, clean=True):
        if stream.response is not None:
            stream.response.end(ended_by, clean)
        stream.response = None

    @staticmethod
    def _render_event(id, message):
        return event(message, id) if message else prime(id)


def simulate_traffic(seed):
    rng = random.Random(seed)
    first_conversation = rng.choice([Conversation, SplitViewConversation])(
        rng.choice(["2025-03-26", "2025-06-18", "2025-11-25", "2025-11-25"])
    )
    sessions = [
        SimulatedSession(first_conversation, rng),
        SimulatedSession(first_conversation.add_client(agent="one"), rng),
    ]

    def apply_to_streams(step):
        for session in sessions:
            for stream in list(session.streams):
                step(session, stream)

    def advance_clock(seconds):
        apply_to_streams(SimulatedSession.read_events)
        first_conversation.wait(seconds)

    def reconnect_if_closed(session, stream):
        if stream.response is None and stream in session.streams:
            session.reconnect_stream(stream, advance_clock)

    steps = [
        SimulatedSession.start_call,
        SimulatedSession.read_events,
        SimulatedSession.cancel_call,
        SimulatedSession.abort_connection,
        SimulatedSession.cut_connection,
        SimulatedSession.close_for_polling,
        *[SimulatedSession.emit_message] * 6,
    ]
    for _ in range(12):
        for _ in range(8):
            session = rng.choice(sessions)
            rng.choice(steps)(session, rng.choice(session.streams))
        apply_to_streams(reconnect_if_closed)
        advance_clock(rng.choice([0, 0, 0.3, 4]))
    while any(len(session.streams) > 1 for session in sessions):
        apply_to_streams(SimulatedSession.emit_message)
        apply_to_streams(SimulatedSession.read_events)
    return first_conversation.observations


def drop_earlier_exchanges(observations, start_index):
    """Return the observations of a proxy that starts at `start_index`, omitting exchanges that began earlier."""
    earlier_ids = {
        observation.exchange_id for observation in observations[:start_index] if isinstance(observation, Request)
    }
    return [
        observation
        for observation in observations[start_index:]
        if getattr(observation, "exchange_id", None) not in earlier_ids
    ]


def insert_random_gaps(observations, rng, probability=0.05):
    """Yield `observations` with random request bodies and response remainders unaudited, as at a memory limit."""
    for observation in observations:
        is_dropped = rng.random() < probability
        if is_dropped and isinstance(observation, ResponseChunk):
            yield Gap(observation.t, observation.exchange_id, "memory limit")
        yield (
            replace(observation, body=None)
            if is_dropped and isinstance(observation, Request) and observation.body
            else observation
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_valid_traffic_on_unreliable_network_has_no_false_positive(seed):
    all_observations, rng = simulate_traffic(seed), random.Random(seed)
    early_index, late_index = sorted(rng.sample(range(10, len(all_observations)), 2))
    variants = {
        "complete": (all_observations, Limits()),
        "a late start": (drop_earlier_exchanges(all_observations, early_index), Limits()),
        "an early stop": (all_observations[:late_index], Limits()),
        "a gap": (
            [
                *all_observations[:early_index],
                Stop(all_observations[early_index].t),
                *drop_earlier_exchanges(all_observations, late_index),
            ],
            Limits(),
        ),
        "memory limit": (insert_random_gaps(all_observations, rng), Limits()),
        "small limits": (all_observations, Limits(remembered=16, open_calls=4)),
    }
    false_positives = []
    for name, (observations, limits) in variants.items():
        replayed = Conversation(limits=limits)
        for observation in observations:
            replayed.audit.feed(observation)
        replayed.clock[0] = replayed.audit.context.now
        false_positives += [
            (name, finding.rule.id, finding.message)
            for finding in replayed.stop()
            if finding.rule.id not in TOLERATED_RULE_IDS
        ]
        false_positives += [
            (name, outcome.party, outcome.detail) for outcome in replayed.get_outcomes() if outcome.failed
        ]
    assert false_positives == []
