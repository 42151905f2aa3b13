"""MCP state: revisions, sessions, streams, calls, and the index of SSE events."""
