"""Text escaping and formatting that all report formats share."""

import re

# Control characters, line separators, bidirectional controls, and code points that are invalid in UTF-8 or XML.
_UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Return `text` with each unsafe character replaced by its escape sequence. Newlines are preserved."""
    return _UNSAFE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def to_single_line(text: str) -> str:
    """Return `text` with control characters and newlines escaped, so that it cannot forge a line of output."""
    return text if text.isascii() and text.isprintable() else escape_control_characters(text).replace("\n", "\\n")


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
