"""Parsers of wire formats: HTTP headers, content encodings, SSE frames and JSON-RPC envelopes."""
