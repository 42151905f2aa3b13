"""Severity levels."""

from typing import Final, Literal

type Severity = Literal["error", "warning", "advice"]
type FailOn = Literal["error", "warning", "advice", "never"]

SEVERITIES: Final[tuple[Severity, ...]] = ("error", "warning", "advice")  # most severe first
