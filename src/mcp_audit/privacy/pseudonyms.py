"""Pseudonyms for secrets. Equal secrets get equal pseudonyms, so rules can still compare them."""

import hashlib
import os
import re
from contextlib import suppress

# A session ID of at least this length is assumed to identify one session across all replicas.
MIN_LONG_SECRET_CHARS = 20

# A number gets a numeric pseudonym, so its JSON type is kept. Both forms distinguish long from short secrets.
# privacy/schema_failures.py adds the `-fails-` suffixes and the numbers that begin with 9092.
PSEUDONYM = re.compile(
    r"(masked-(?:[0-9a-f]{10}|long-[0-9a-f]{12})(?:-fails-[0-9]{4})*|9090[0-9]{11}|9091[0-9]{16}|9092[0-9]{15})"
)
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")


def is_masked(value: object) -> bool:
    """Return whether JSON `value` contains a pseudonym, whose length, pattern and range are not the secret's."""
    return PSEUDONYM.search(value if type(value) is str else repr(value)) is not None


class PseudonymGenerator:
    """Derives pseudonyms from `key`. Without `key`, a random key is used, so they are stable per instance only."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = hashlib.sha256(key).digest() if key else os.urandom(32)

    def get_pseudonym(self, secret: str, *, is_number: bool = False) -> str:
        if not secret or PSEUDONYM.fullmatch(secret):
            return secret
        with suppress(UnicodeError):  # the same bytes read as Latin-1 in a header, and as UTF-8 in a body
            secret = secret.encode("latin-1").decode()
        digest = hashlib.blake2s(secret.encode(errors="surrogatepass"), key=self._key).hexdigest()
        is_long = len(secret) >= MIN_LONG_SECRET_CHARS
        if is_number or (NUMBER.fullmatch(secret) and (len(secret) >= 8 or not secret.isdigit())):
            digits = f"{int(digest, 16):016}"
            return "9091" + digits[-16:] if is_long else "9090" + digits[-11:]
        return "masked-long-" + digest[:12] if is_long else "masked-" + digest[:10]
