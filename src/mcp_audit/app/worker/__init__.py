"""The audit process. `python -m mcp_audit.app.worker` runs it."""
