"""Pins every key of the JSON report. The keys are Python field names, so a rename would change the format."""

from mcp_audit.reports.model import Report

EXPECTED_KEYS = {
    "report": (
        "format_version tool_version fail_on started ended totals findings rules suite_checks faults calls "
        "calls_omitted skipped incomplete command_failure unaudited notes internal_errors verdict changes logins "
        "logins_omitted scenarios servers statistics"
    ),
    "report.totals": ("exchanges sessions calls messages"),
    "report.findings": (
        "rule severity party count message why fix spec server group revision first_at last_at known evidence "
        "older_revision_only scenarios"
    ),
    "report.findings.evidence": ("t party kind text session exchange offset"),
    "report.rules": ("rule status summary spec conformance"),
    "report.suite_checks": ("id status message provisional"),
    "report.faults": ("fault outcome detail party failed fired scenario target repeat"),
    "report.calls": ("method tool id session fate detail faulted"),
    "report.skipped": ("check reason"),
    "report.verdict": ("status summary"),
    "report.servers": ("name server verdict"),
    "report.servers.verdict": ("status summary"),
    "report.statistics": (
        "count error_count error_rate max_response_bytes max_seconds mean_response_bytes method p50_seconds "
        "p95_seconds p99_seconds server tool"
    ),
    "report.logins": ("detail issuer kind server status steps stopped_at"),
    "report.logins.steps": ("error exchange name status t url"),
    "report.scenarios": ("reason result revisions rules scenario"),
}


def collect_keys(schema, definitions, path):
    """Return the property names of each object in `schema`, by its path in the report."""
    if "$ref" in schema:
        return collect_keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    if "items" in schema:
        return collect_keys(schema["items"], definitions, path)
    keys = {path: set(schema["properties"])} if "properties" in schema else {}
    for name, child in schema.get("properties", {}).items():
        keys |= collect_keys(child, definitions, f"{path}.{name}")
    return keys


def test_json_report_has_exactly_pinned_keys():
    schema = Report.model_json_schema(mode="serialization", by_alias=False)  # as `model_dump()` writes them
    expected = {path: set(keys.split()) for path, keys in EXPECTED_KEYS.items()}
    assert collect_keys(schema, schema["$defs"], "report") == expected
