"""Compares two captures, for `diff` and `replay`."""
