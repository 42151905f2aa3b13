"""Audit MCP traffic against the spec, inject faults and judge the recovery. docs/architecture.md has the map."""

__version__ = "0.1.0"
