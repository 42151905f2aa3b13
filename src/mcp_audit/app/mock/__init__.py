"""Serves a capture as an MCP server."""
