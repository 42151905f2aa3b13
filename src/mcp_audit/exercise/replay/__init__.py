"""Sends the calls of a capture to a server, and compares the results."""
