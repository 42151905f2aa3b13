"""Merging streams of observations by time."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from mcp_audit.observations.types import (
    SENT,
    FaultArmed,
    FaultFired,
    Gap,
    Observation,
    ProcessEvent,
    Request,
    ResponseEnd,
    Stop,
)
from mcp_audit.wire.unaudited import UnauditedReason


def merge_observations(sources: Sequence[Iterable[Observation]]) -> Iterator[Observation]:
    """Merge `sources` by timestamp. A Stop ends the stream, and precedes each period that no source covers."""
    return _ensure_stop(sources[0]) if len(sources) == 1 else _merge_sources(sources)


def _ensure_stop(source: Iterable[Observation]) -> Iterator[Observation]:
    observation = None
    for observation in source:
        yield observation
    if observation is not None and type(observation) is not Stop:  # the recorder was killed, or the format has no Stop
        yield Stop(observation.t)


def _merge_sources(sources: Sequence[Iterable[Observation]]) -> Iterator[Observation]:
    active_sources: set[int] = set()
    for _, index, observation in heapq.merge(
        *(_isolate_source(source, source_index, len(sources)) for source_index, source in enumerate(sources))
    ):
        if type(observation) is Stop:
            active_sources.discard(index)
            if active_sources:
                continue
        else:
            active_sources.add(index)
        yield observation


def _isolate_source(
    source: Iterable[Observation], index: int, source_count: int
) -> Iterator[tuple[float, int, Observation]]:
    """Yield (timestamp, index, observation), with IDs that are unique among all sources.

    Exchanges that are open at the end of `source` are closed, so that other sources' timestamps cannot expire them.
    """
    open_exchange_ids: dict[int, None] = {}
    timestamp = None
    for observation in source:
        timestamp = observation.t if timestamp is None else max(timestamp, observation.t)
        if hasattr(observation, "exchange_id"):
            observation.exchange_id = observation.exchange_id * source_count + index
        if type(observation) is Request:
            open_exchange_ids[observation.exchange_id] = None
            observation.connection = observation.connection and f"{index}:{observation.connection}"
        elif type(observation) is ResponseEnd and observation.view != SENT:
            open_exchange_ids.pop(observation.exchange_id, None)
        elif type(observation) is ProcessEvent and observation.kind == "started":
            open_exchange_ids[observation.exchange_id] = None
        elif type(observation) is ProcessEvent and observation.kind in ("stdin-closed", "exited"):
            open_exchange_ids.pop(observation.exchange_id, None)
        elif type(observation) is FaultArmed or type(observation) is FaultFired:
            observation.fault_id = observation.fault_id * source_count + index
        if type(observation) is not Stop:
            yield timestamp, index, observation
    if timestamp is not None:
        for exchange_id in open_exchange_ids:
            yield timestamp, index, Gap(timestamp, exchange_id, UnauditedReason.FILE_TRUNCATED)
            yield timestamp, index, ResponseEnd(timestamp, exchange_id, "proxy", False)
        yield timestamp, index, Stop(timestamp)
