"""Sends spans to an OpenTelemetry collector from a thread, so that a slow or unreachable collector blocks nothing."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, SpanKind, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mcp_audit import __version__
from mcp_audit.admin.telemetry.spans import Span, SpanQueue
from mcp_audit.audit.engine import Audit
from mcp_audit.config.otlp_endpoint import resolve_trace_urls

_MAX_BATCH_SPANS = 512
_POLL_INTERVAL_SECONDS = 0.5
_FAILURE_DELAY_SECONDS = 5.0  # after a failed export
_SHUTDOWN_TIMEOUT_SECONDS = 3.0


class _SpanSender:
    """The SDK's OTEL_ variables apply: service name, sampler, headers, certificates and timeout."""

    def __init__(self, urls: list[str]) -> None:
        self._exporters = [OTLPSpanExporter(url) for url in urls]
        resource = Resource.create({"service.name": "mcp-audit", "service.version": __version__})
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._memory_exporter = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._memory_exporter))
        self._tracer = provider.get_tracer("mcp-audit", __version__)
        self._propagator = TraceContextTextMapPropagator()

    async def send_batch(self, spans: list[Span]) -> bool:
        """Export `spans` in a daemon thread, and return True on success. asyncio.to_thread would block the exit."""
        future: Future[bool] = Future()
        future.set_running_or_notify_cancel()
        threading.Thread(
            target=lambda: future.set_result(self._export_batch(spans)), daemon=True, name="mcp-audit otlp"
        ).start()
        return await asyncio.wrap_future(future)

    def _export_batch(self, spans: list[Span]) -> bool:
        with suppress(Exception):
            self._memory_exporter.clear()
            for span in spans:
                self._record_span(span)
            finished = self._memory_exporter.get_finished_spans()
            return not finished or self._post_spans(finished)
        return False

    def _post_spans(self, spans: Sequence[ReadableSpan]) -> bool:
        """Try each URL in order. The first that accepts a batch is the only one used from then on."""
        for exporter in self._exporters:
            if exporter.export(spans) is SpanExportResult.SUCCESS:
                self._exporters = [exporter]
                return True
        return False

    def _record_span(self, span: Span) -> None:
        contexts = [self._propagator.extract(carrier) for carrier in span.trace_contexts]
        parent, *others = [context for context in contexts if context] or [Context()]  # an invalid one is empty
        parent_id = get_current_span(parent).get_span_context().span_id
        linked = (get_current_span(context).get_span_context() for context in others)
        links = [Link(span_context) for span_context in linked if span_context.span_id != parent_id]
        sdk_span = self._tracer.start_span(
            span.name, parent, SpanKind.SERVER, span.attributes, links, _to_nanoseconds(span.start)
        )
        for t, finding in span.findings:
            rule = finding.rule
            attributes = {
                "rule": rule.id,
                "severity": finding.severity,
                "party": finding.party,
                "summary": rule.summary,
            }
            sdk_span.add_event("mcp_audit.finding", attributes | {"spec": finding.spec}, _to_nanoseconds(t))
        if "error.type" in span.attributes:
            sdk_span.set_status(StatusCode.ERROR)
        sdk_span.end(_to_nanoseconds(span.end))


def _to_nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


@asynccontextmanager
async def export_spans(audit: Audit, setting: str, warn: Callable[[str], None]) -> AsyncIterator[None]:
    """`setting` is the value of the `otlp` setting. Raise UserError if it gives no URL."""
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # it would log the URL for every attempt
    sender = _SpanSender(resolve_trace_urls(setting, os.environ))
    spans, shutdown = SpanQueue(audit), asyncio.Event()

    async def wait_for_shutdown(seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(shutdown.wait(), seconds)

    async def report_dropped_spans() -> None:
        while not shutdown.is_set():
            if spans.dropped_count:
                spans.dropped_count = 0
                warn("spans were dropped, as they came faster than the OpenTelemetry collector took them")
            await wait_for_shutdown(_POLL_INTERVAL_SECONDS)

    async def send_batches() -> None:
        while (batch := spans.pop_batch(_MAX_BATCH_SPANS, shutdown.is_set())) or not shutdown.is_set():
            if batch and not await sender.send_batch(batch):
                warn("the OpenTelemetry collector does not take our spans, so they are dropped")
                await wait_for_shutdown(_FAILURE_DELAY_SECONDS)
            elif len(batch) < _MAX_BATCH_SPANS:
                await wait_for_shutdown(_POLL_INTERVAL_SECONDS)

    tasks = [asyncio.create_task(report_dropped_spans()), asyncio.create_task(send_batches())]
    try:
        yield
    finally:
        shutdown.set()
        for pending_task in (await asyncio.wait(tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS))[1]:
            pending_task.cancel()
