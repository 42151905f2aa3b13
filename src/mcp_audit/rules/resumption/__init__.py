"""Resuming a stream after its connection has ended."""
