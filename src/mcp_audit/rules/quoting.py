"""Quotes values from the traffic in finding messages."""

import json
import re

_MAX_QUOTE_CHARS = 80
_MAX_MASKED_CHARS = 20_000
_QUOTE_PATTERN = re.compile("\x02([^\x02\x03]*)\x03")


def show(value: object) -> str:
    """Return `value` as JSON, delimited for truncation after masking: a truncated secret would not be masked."""
    return f"\x02{json.dumps(value, ensure_ascii=False, default=repr)[:_MAX_MASKED_CHARS]}\x03"


def shorten_quotes(text: str) -> str:
    """Truncate each value that `show` delimited in the masked `text`, and remove the delimiters."""
    return _QUOTE_PATTERN.sub(lambda quote: truncate_text(quote[1], _MAX_QUOTE_CHARS), text)


def truncate_text(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
