"""Helpers that record observations and compare audit results."""

import json
import os
from copy import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from mcp_audit.audit.factory import create_audit
from mcp_audit.capture.files import audit_files
from mcp_audit.capture.recording import Recorder
from mcp_audit.cli.main import main
from mcp_audit.config.settings import Settings
from mcp_audit.observations.types import ResponseChunk, StdioChunk, Stop

# Third-party traffic is optional. Set this to a directory with real/*.har, other */*.har and stdio/*.jsonl.
TRAFFIC_DIRECTORY = Path(os.environ.get("MCP_AUDIT_TEST_TRAFFIC", os.devnull))
LABELLED_HAR_FILES = sorted(TRAFFIC_DIRECTORY.glob("*/*.har"))
requires_traffic = pytest.mark.skipif(
    not LABELLED_HAR_FILES, reason="MCP_AUDIT_TEST_TRAFFIC names no directory of traffic"
)


def get_verdicts(audit):
    """Return the findings and fault outcomes, without their messages."""
    assert audit.internal_errors == {}
    findings = sorted((f.rule.id, f.party, f.severity, f.count) for f in audit.findings.get_active_findings())
    outcomes = [audit.recovery_tracker.get_outcome(record) for record in audit.recovery_tracker.faults.values()]
    return findings, [(outcome.result, outcome.party, outcome.failed) for outcome in outcomes]


def record_observations(observations, path, *, stop=True, **settings):
    """Audit `observations`, record them to `path`, and return the audit."""
    settings = Settings(record=path, **settings)
    audit = create_audit(settings)
    recorder = Recorder(audit, settings, pytest.fail)
    for observation in observations:
        audit.feed(observation)
    if stop:
        audit.feed(Stop(audit.context.now))
    recorder.close()
    return audit


def check_files(*paths, **settings):
    audit = create_audit(Settings(**settings))
    audit_files(audit, paths)
    return audit


def split_chunks(observations, size):
    for observation in observations:
        if isinstance(observation, ResponseChunk | StdioChunk):
            yield from (
                replace(observation, data=observation.data[offset : offset + size])
                for offset in range(0, len(observation.data), size)
            )
        else:
            yield observation


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()[1:]]


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
