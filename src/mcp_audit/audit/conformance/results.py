"""The status of each suite check, aggregated over all the traffic."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final, Literal

type CheckStatus = Literal["SKIPPED", "INFO", "SUCCESS", "WARNING", "FAILURE"]
SKIPPED: Final = "SKIPPED"
INFO: Final = "INFO"
SUCCESS: Final = "SUCCESS"
WARNING: Final = "WARNING"
FAILURE: Final = "FAILURE"

_MAX_DEFERRED_RESULTS = 256
_PRECEDENCE = {status: index for index, status in enumerate((SKIPPED, INFO, SUCCESS, WARNING, FAILURE))}
# The suite gives these FAILURE only if every sample fails, and WARNING if some do.
_PARTIAL_FAILURE_CHECKS = frozenset({"server-sse-streams-functional"})


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The status of one check of the official conformance suite.

    `provisional` marks a result from traffic that only approximates the suite's scenario; any other result replaces it.
    """

    id: str
    status: CheckStatus
    message: str = ""
    provisional: bool = False


class Results:
    """Holds one result for each check ID. It does not mask messages, so observers must not quote the traffic."""

    def __init__(self) -> None:
        self.by_id: dict[str, CheckResult] = {}
        # Recording is idempotent, so a status that was recorded before needs no aggregation.
        self._succeeded_ids: set[str] = set()
        self._recorded_keys: set[tuple[str, CheckStatus, bool]] = set()
        self._deferred: deque[Callable[[], CheckResult | None]] = deque()

    def defer_result(self, compute_result: Callable[[], CheckResult | None]) -> None:
        """Call `compute_result` for each report. Past `_MAX_DEFERRED_RESULTS`, finalize the oldest result."""
        self._deferred.append(compute_result)
        if len(self._deferred) > _MAX_DEFERRED_RESULTS and (result := self._deferred.popleft()()):
            self.add_result(result)

    def list_results(self) -> list[CheckResult]:
        """Return the recorded and deferred results. An ID may occur more than once."""
        return [*self.by_id.values(), *(result for compute_result in self._deferred if (result := compute_result()))]

    def record_status(
        self, check_id: str, status: CheckStatus, message: str = "", *, provisional: bool = False
    ) -> None:
        key = check_id, status, provisional
        if key not in self._recorded_keys:
            self._recorded_keys.add(key)
            if status == SUCCESS and not provisional:
                self._succeeded_ids.add(check_id)
            self.add_result(CheckResult(check_id, status, message, provisional))

    def record_condition(
        self, check_id: str, condition: object, message: str, failure_status: CheckStatus = FAILURE
    ) -> None:
        """Record SUCCESS if `condition` is true, and otherwise `failure_status` with `message`."""
        if not condition:
            self.record_status(check_id, failure_status, message)
        elif check_id not in self._succeeded_ids:
            self.record_status(check_id, SUCCESS)

    def add_result(self, result: CheckResult) -> None:
        """Merge `result`. The most severe status takes precedence, as when the suite emits an ID more than once."""
        current = self.by_id.setdefault(result.id, result)
        lower, higher = sorted((result, current), key=lambda item: (not item.provisional, _PRECEDENCE[item.status]))
        if result.id in _PARTIAL_FAILURE_CHECKS and higher.status == FAILURE and lower.status in (SUCCESS, WARNING):
            higher = CheckResult(result.id, WARNING, higher.message)
        self.by_id[result.id] = higher


def merge_results(results: Iterable[CheckResult]) -> list[CheckResult]:
    merged = Results()
    for result in results:
        merged.add_result(result)
    return list(merged.by_id.values())
