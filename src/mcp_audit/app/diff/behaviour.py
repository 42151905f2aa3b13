"""Compares error rates and latency. A difference counts only if chance does not explain it."""

import math
from collections.abc import Iterator
from statistics import quantiles

from mcp_audit.app.diff.summary import CallOutcomes, ServerSummary
from mcp_audit.reports.model import Change
from mcp_audit.rules.quoting import show

_MAX_P_VALUE = 0.001
_MIN_RATE_DIFFERENCE = 0.05
_MIN_LATENCY_SAMPLES = 20
_MIN_LATENCY_RATIO = 2.0
_MIN_LATENCY_DIFFERENCE_SECONDS = 0.05


def compare_behaviour(old: ServerSummary, new: ServerSummary) -> Iterator[Change]:
    for (method, tool), before in old.outcomes.items():
        if (after := new.outcomes.get((method, tool))) is None:
            continue
        subject = f"the tool {show(tool)}" if tool else show(method)
        has_risen = _is_error_rate_higher(after, before)
        if has_risen or _is_error_rate_higher(before, after):
            rates = [f"{outcomes.error_count:,} of {outcomes.count:,}" for outcomes in (after, before)]
            message = f"{subject} failed in {rates[0]} calls, and before in {rates[1]}"
            kind = "error-rate-rose" if has_risen else "error-rate-fell"
            yield Change(name=tool or method, kind=kind, breaking=has_risen, message=message)
        if min(len(before.durations), len(after.durations)) >= _MIN_LATENCY_SAMPLES:
            old_quartiles, new_quartiles = quantiles(before.durations), quantiles(after.durations)
            if (is_slower := _is_slower(new_quartiles, old_quartiles)) or _is_slower(old_quartiles, new_quartiles):
                message = (
                    f"the median duration of {subject} is {new_quartiles[1]:.3f} s, and was {old_quartiles[1]:.3f} s"
                )
                yield Change(
                    name=tool or method, kind="slower" if is_slower else "faster", breaking=False, message=message
                )


def _is_slower(quartiles: list[float], other: list[float]) -> bool:
    threshold = max(other[1] * _MIN_LATENCY_RATIO, other[1] + _MIN_LATENCY_DIFFERENCE_SECONDS)
    return quartiles[1] >= threshold and quartiles[0] > other[2]


def _is_error_rate_higher(outcomes: CallOutcomes, other: CallOutcomes) -> bool:
    """Fisher's exact test, one-sided."""
    if outcomes.error_count / outcomes.count - other.error_count / other.count < _MIN_RATE_DIFFERENCE:
        return False
    error_count = outcomes.error_count + other.error_count
    log_total = _compute_log_binomial(outcomes.count + other.count, error_count)
    log_terms = (
        _compute_log_binomial(outcomes.count, count) + _compute_log_binomial(other.count, error_count - count)
        for count in range(outcomes.error_count, min(outcomes.count, error_count) + 1)
    )
    return sum(math.exp(term - log_total) for term in log_terms) < _MAX_P_VALUE


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
