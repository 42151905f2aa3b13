"""Causes of failure in traffic whose messages are well-formed."""
