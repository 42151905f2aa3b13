"""The control API, and the Unix socket through which `mcp-audit fault` calls it."""
