"""Mask credentials and session IDs in all output."""
