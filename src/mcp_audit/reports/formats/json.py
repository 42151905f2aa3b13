"""The report as JSON, which docs/report.schema.json describes."""

import json

from mcp_audit.reports.model import Report

SUFFIXES = (".json",)


def render_report(report: Report) -> str:
    return json.dumps(report.model_dump(), indent=2) + "\n"


def render_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Report.model_json_schema(mode="serialization"), indent=2) + "\n"
