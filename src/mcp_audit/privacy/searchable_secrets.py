"""Deciding which secrets are specific enough to be searched for in other text."""

import re

from mcp_audit.privacy.pseudonyms import PSEUDONYM

MIN_SEARCHABLE_CHARS = 8  # a shorter secret would match ordinary text by chance

_MAX_SECRET_CHARS = 16 << 10

# A placeholder such as "password" must not rewrite the protocol's own words.
_PROTOCOL_WORDS = """
    additionalProperties access_token annotations application/json arguments authorization cancelled capabilities
    clientInfo completed completions description elicitation experimental initialized inputSchema instructions
    io.modelcontextprotocol/ keep-alive listChanged localhost 127.0.0.1 messages notifications/ outputSchema password
    progressToken properties protocolVersion requestId required resources sampling serverInfo structuredContent
    subscriptions/ text/event-stream undefined unsubscribe
"""
_PROTOCOL_VALUE = re.compile(r"(?:notifications|tools|resources|prompts|tasks)/[a-z_/]+|20\d\d-\d\d-\d\d")
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z_./ -]{0,15}|[\d.]{0,11}")


def strip_quotes(secret: str) -> str:
    """Remove leading and trailing characters that could match JSON syntax."""
    return secret.strip('"\\')


def is_searchable_secret(secret: str) -> bool:
    """Return whether a credential can be distinguished from ordinary traffic by its value alone."""
    return (
        MIN_SEARCHABLE_CHARS <= len(secret) <= _MAX_SECRET_CHARS
        and secret == strip_quotes(secret)
        and secret not in _PROTOCOL_WORDS
        and not _PROTOCOL_VALUE.fullmatch(secret)
        and not PSEUDONYM.fullmatch(secret)
    )


def is_searchable_field_value(secret: str) -> bool:
    """Return whether a cookie or field value is searchable. Plain words and short numbers are not."""
    if 6 <= len(secret) < MIN_SEARCHABLE_CHARS:
        return secret.isalnum() and not secret.isalpha() and not secret.isdigit()
    return is_searchable_secret(secret) and not _PLAIN_WORDS.fullmatch(secret)
