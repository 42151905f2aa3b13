"""Prometheus metrics. Each call updates three counters; all other values come from a snapshot at scrape time."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from mcp_audit.admin.telemetry.tool_labels import ToolLabels
from mcp_audit.audit.engine import Audit
from mcp_audit.audit.snapshot import take_snapshot
from mcp_audit.capture.recording import Recorder
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Exchange, Message

_BUCKET_BOUNDS_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0)
_KNOWN_HTTP_STATUSES = frozenset(HTTPStatus)

type _Labels = tuple[str, ...]


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BUCKET_BOUNDS_SECONDS) + 1))
    total_seconds: float = 0.0


def create_audit_registry(audit: Audit, recorder: Recorder | None) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(AuditCollector(audit, recorder))
    ProcessCollector(namespace="mcp_audit_audit", registry=registry)
    return registry


class AuditCollector(Collector):
    """Every label value comes from mcp-audit, the spec or ToolLabels, so the number of series is bounded."""

    def __init__(self, audit: Audit, recorder: Recorder | None) -> None:
        self._audit, self._recorder = audit, recorder
        self._call_counts: Counter[_Labels] = Counter()
        self._finished_counts: Counter[_Labels] = Counter()
        self._tool_labels = ToolLabels(audit)
        self._histograms: defaultdict[_Labels, _Histogram] = defaultdict(_Histogram)
        self._http_error_counts: Counter[_Labels] = Counter({("502",): 0})
        self._resume_counts: Counter[_Labels] = Counter({("accepted",): 0, ("refused",): 0})
        audit.add_listener(on.message(kind="request"), self._on_request)
        audit.add_listener(on.call_finished(), self._on_call_finished)
        audit.add_listener(on.close(status=on.ERROR_STATUSES), self._on_http_error)
        audit.add_listener(on.head(role="resume"), self._on_resume)

    def _on_request(self, message: Message) -> None:
        self._call_counts[
            on.get_method_label(message.method), message.sender, self._tool_labels.get_label(message)
        ] += 1

    def _on_call_finished(self, record: CallRecord) -> None:
        method, tool = on.get_method_label(record.method), self._tool_labels.get_label(record.call.request)
        self._finished_counts[method, record.status, tool] += 1
        if (outcome := record.response_status) is None:
            return
        seconds, histogram = record.duration_seconds, self._histograms[method, outcome, tool]
        histogram.counts[bisect_left(_BUCKET_BOUNDS_SECONDS, seconds)] += 1
        histogram.total_seconds += seconds

    def _on_http_error(self, exchange: Exchange) -> None:
        status = exchange.delivered_head and exchange.delivered_head.status
        self._http_error_counts[(str(status) if status in _KNOWN_HTTP_STATUSES else on.OTHER,)] += 1

    def _on_resume(self, exchange: Exchange) -> None:
        self._resume_counts[("accepted" if exchange.status < 300 else "refused",)] += 1

    def collect(self) -> Iterator[Metric]:
        snapshot = take_snapshot(self._audit)
        findings: Counter[_Labels] = Counter()
        for finding in snapshot.findings:
            findings[finding.rule.id, finding.severity, finding.party] += finding.count
        fired_counts: Counter[_Labels] = Counter()
        for fault in snapshot.faults:
            fired_counts[(fault.kind,)] += fault.fired_count
        unaudited: dict[_Labels, int] = {(reason,): count for reason, count in snapshot.unaudited_counts.items()}

        yield _build_counter("findings", "Violations of rules.", ("rule", "severity", "party"), findings)
        yield _build_counter("calls", "JSON-RPC requests.", ("method", "sender", "tool"), self._call_counts)
        yield _build_counter(
            "calls_finished",
            "Calls that have ended, with or without a response.",
            ("method", "status", "tool"),
            self._finished_counts,
        )
        yield self._build_duration_histogram()
        yield _build_counter(
            "messages", "JSON-RPC messages that were audited.", (), {(): snapshot.totals.message_count}
        )
        yield _build_counter("sessions", "Sessions that were observed.", (), {(): snapshot.totals.session_count})
        yield _build_counter(
            "http_errors", "Error statuses delivered to clients.", ("status",), self._http_error_counts
        )
        yield _build_counter(
            "resumes", "Requests with Last-Event-ID, by the server's response.", ("outcome",), self._resume_counts
        )
        yield _build_counter("faults_fired", "Faults that acted on traffic.", ("kind",), fired_counts)
        yield _build_counter("unaudited", "Traffic that was forwarded without being audited.", ("reason",), unaudited)
        yield _build_gauge("open_streams", "Event streams that clients have open.", snapshot.open_stream_count)
        yield _build_gauge("waiting_calls", "Calls that wait for a response.", snapshot.waiting_call_count)
        yield _build_gauge(
            "faults_armed", "Faults that may still fire.", sum(fault.is_armed for fault in snapshot.faults)
        )
        yield _build_gauge(
            "internal_errors", "Rules, or other components, that raised an exception.", len(snapshot.internal_errors)
        )
        if self._recorder is not None:
            yield _build_gauge(
                "recording", "1 while traffic is being recorded, 0 once that has failed.", self._recorder.is_recording
            )

    def _build_duration_histogram(self) -> Metric:
        family = HistogramMetricFamily(
            "mcp_audit_call_duration_seconds", "From a request to its response.", labels=("method", "outcome", "tool")
        )
        for labels, histogram in self._histograms.items():
            buckets = zip([*map(str, _BUCKET_BOUNDS_SECONDS), "+Inf"], accumulate(histogram.counts), strict=True)
            family.add_metric(labels, list(buckets), histogram.total_seconds)
        return family


def _build_counter(name: str, help_text: str, labels: Sequence[str], counts: Mapping[_Labels, int]) -> Metric:
    family = CounterMetricFamily(f"mcp_audit_{name}", help_text, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _build_gauge(name: str, help_text: str, value: int) -> Metric:
    return GaugeMetricFamily(f"mcp_audit_{name}", help_text, value)
