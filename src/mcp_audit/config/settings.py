"""The settings of the command line, the addon and mcp-audit.toml. Field names are TOML keys and `mcp_*` options."""

import importlib
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from mcp_audit.config.limits import Deadlines, Limits
from mcp_audit.config.otlp_endpoint import FROM_ENVIRONMENT, is_http_url
from mcp_audit.config.severity import FailOn, Severity

DEFAULT_FILE = Path("mcp-audit.toml")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    report: list[Path] = Field(default=[], description="Reports to write. The format follows from each file's name.")
    record: Path | None = Field(default=None, description="Record the traffic to this new file.")
    rotate_bytes: int | None = Field(default=None, gt=0, description="Start a new recording file at this size.")
    fail_on: FailOn = Field(default="error", description="The lowest severity that makes the exit status 1.")
    require_recovery: bool = Field(default=False, description="A fault that the client gave up on fails the run too.")
    baseline: Path | None = Field(
        default=None, description="An earlier JSON report, whose findings do not fail the run."
    )
    ignore: list[str] = Field(default=[], description="Rules that are not reported.")
    severity: dict[str, Severity] = Field(default={}, description="Severities by rule, instead of the spec's.")
    rules: list[Path] = Field(default=[], description="Python files with rules of your own.")
    mask: list[str] = Field(default=[], description="Regular expressions for further secrets to mask.")
    deadlines: Deadlines = Field(default=Deadlines(), description="How long to wait for a party, in seconds.")
    limits: Limits = Field(default=Limits(), description="How much is audited and remembered.")
    full_queue: Literal["wait", "skip"] = Field(
        default="wait", description="When the audit lags by limits.queue_bytes: slow the traffic, or skip and count it."
    )
    fault: list[str | dict[str, Any]] = Field(
        default=[], description="Faults to arm, as KIND:key=value,... or as tables."
    )
    seed: int | None = Field(default=None, description="Makes faults with a rate repeatable.")
    fast: bool | None = Field(default=None, description="Relay HTTP/1.1 without making mitmproxy flows.")
    oauth: bool = Field(default=False, description="Let a client on this machine log in through the reverse proxy.")
    ui: bool = Field(default=False, description="Serve the live dashboard.")
    ui_port: int = Field(default=0, ge=0, le=65535, description="The dashboard's port; 0 takes a free one.")
    metrics: str | None = Field(default=None, description="[HOST:]PORT for /health and /metrics.")
    otlp: str | None = Field(
        default=None,
        description="Send spans to this OpenTelemetry collector: a URL, or `env` for OTEL_EXPORTER_OTLP_ENDPOINT.",
    )
    log: Literal["text", "json"] = Field(default="text", description="The format of the log lines.")
    log_calls: bool = Field(default=False, description="Log one JSON line for each call, with no payload.")
    drain: float = Field(default=5, ge=0, description="Seconds that calls in flight get to finish after SIGTERM.")

    @field_validator("deadlines", "limits")
    @classmethod
    def _validate_positive(cls, table: Deadlines | Limits) -> Deadlines | Limits:
        for name, value in asdict(table).items():
            if not 0 <= value < math.inf or (value == 0 and isinstance(table, Limits)):
                raise ValueError(f"{name} should be a positive number, not {value}")
        return table

    @field_validator("mask")
    @classmethod
    def _validate_patterns(cls, patterns: list[str]) -> list[str]:
        for number, pattern in enumerate(patterns, 1):  # by number, since a pattern may spell out a secret
            try:
                if re.fullmatch(pattern, ""):
                    raise ValueError(f"pattern {number} matches empty text")
            except (re.error, OverflowError) as error:
                raise ValueError(f"pattern {number} is not a regular expression: {error}") from None
        return patterns

    @field_validator("metrics")
    @classmethod
    def _validate_address(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @field_validator("otlp")
    @classmethod
    def _validate_collector_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if url != FROM_ENVIRONMENT and not is_http_url(url):
            raise ValueError("give the URL of a collector's OTLP/HTTP port, such as http://127.0.0.1:4318, or `env`")
        try:
            for module in ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.http.trace_exporter"):
                importlib.import_module(module)
        except ImportError:
            raise ValueError('it needs the extra `otel`; in a clone, run: pip install ".[otel]"') from None
        return url


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of [HOST:]PORT. The default host is loopback."""
    host, _, port = address.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535 or "/" in host:
        raise ValueError("give a port, or a host and a port, such as 9464 or 0.0.0.0:9464")
    return host.strip("[]") or "127.0.0.1", int(port)
