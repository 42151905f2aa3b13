"""Deciding from a name and its value whether the value is a secret."""

import re
from enum import IntEnum
from functools import lru_cache

from mcp_audit.privacy.pseudonyms import PSEUDONYM
from mcp_audit.privacy.secret_patterns import AMBIGUOUS_NAMES, NAME_SUFFIX, SECRET_NAMES


class NameKind(IntEnum):
    PUBLIC = 0
    AMBIGUOUS = 1  # `STRIPE_KEY`: secret if the value looks random
    TOKEN = 2  # `token`: secret unless the value is a word, a ticker symbol or a contract address
    SECRET = 3  # `password`: any value is secret


_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[-. ]")
_PUBLIC_NAME = re.compile(
    r"(?:progress|page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|delta|resume|scroll"
    r"|idempotency|cancellation|max|min|num|total|input|output|prompt|completion|eos|bos|pad|unk|stop|per)_?tokens?$"
    r"|(?:^|_)(?:public|pub|publishable|primary|foreign|sort|partition|range|hash|row|cache|idempotency|object|s3|file"
    r"|issue|project|parent|routing|group|dedup|lookup|unique|index|map|item|record|entity|storage|translation|i18n"
    r"|message|flag|feature|short|hot|start|end|next|evaluated|host|site|web_?socket|query|config|field)_?keys?$"
    r"|^_*(?:no|has|is|use|allow|require|requires|show|enable|include|with)_"
    r"|(?:^|_)(?:git|commit|method|function|type|thought|email)_signature$"
)
_SECRET_NAME = re.compile(rf"(?:{SECRET_NAMES})(?:{NAME_SUFFIX})?$")
_AMBIGUOUS_NAME = re.compile(rf"(?:_keys?|(?:^|_)(?![a-z0-9]key)(?:{AMBIGUOUS_NAMES}))(?:{NAME_SUFFIX})?$")
_TOKEN_NAME = re.compile(rf"token(?:{NAME_SUFFIX})?$")
_CREDENTIAL_TOKEN = re.compile(r"(?:access|refresh|id|auth|api|bearer|session|secret|security|bot|git[a-z]{3})_?token")
_ORDINARY_TOKEN = re.compile(
    r"[a-z]{0,2}[A-Z]{2,6}[0-9]?(?:\.e)?|0x[0-9a-fA-F]{40}"  # a ticker symbol or a contract address
    r"| ?(?![a-z]*[^aeiouy]{4})[A-Za-z][a-z]{1,9}|\W+|\d{1,5}"  # a word, punctuation or an index
)
_PLACEHOLDER = re.compile(
    r"\$\{[^{}]*\}|\$\{?\{.*\}\}|\$\(.*|\$[A-Z_]+|\$[a-z_]+|\{\{.*\}\}|%s"
    r"|(?!.*[a-z]\d+[A-Za-z])(?:\{[\w.?*]*\}|<[\w .-]*>|%\w+%)|%\(\w+\)s"
    r"|\(?(?:\.[*+]|\[\^?\w-\w|\[\^|\\[wdS][*+{]).*"  # a regular expression
    r"|[*•.…]+|[xX]{3,}|\[?(?i:redacted|filtered|hidden)\]?|(?i:your[-_ ][a-z_ -]+)"
)
_NOT_RANDOM = re.compile(
    r"\s|^(?:[~.]{0,2}/[\w.-]+/[\w./-]*$|\w+://)|\.[a-z]{2,4}$|^\d{4}-\d\d-\d\d|\(.*\)$|^\w+\.[A-Z][a-z]+$"
)
_PIN_NAME = re.compile(r"(?:^|[-_.])(?i:pin)$|[a-z]Pin$")
_PIN = re.compile(r"[0-9]{4,12}")
_WORD = re.compile(r"[A-Z]?(?=[a-z]{0,3}[aeiouy])[a-z]{3,}|[AEIOU][a-z]{2,}")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{13,}")
_DIGIT = re.compile("[0-9]")
_CASE_CHANGE = re.compile("[a-z][A-Z]")
_DIRECTORY = re.compile(r"[~/]|[A-Za-z]:[\\/]")


@lru_cache(4096)
def classify_name(name: str) -> NameKind:
    """Classify a key, variable, option, element or header name, in any letter case."""
    words = _WORD_BOUNDARY.sub("_", name).lower()
    if _PUBLIC_NAME.search(words):
        return NameKind.PUBLIC
    if _SECRET_NAME.search(words) or _SECRET_NAME.search(name.lower()):
        is_generic_token = _TOKEN_NAME.search(words) and not _CREDENTIAL_TOKEN.search(words)
        return NameKind.TOKEN if is_generic_token else NameKind.SECRET
    if words.endswith(("_pass", "_pw")) and name.isupper():
        return NameKind.SECRET
    return (
        NameKind.AMBIGUOUS
        if name == "KEY" or _PIN_NAME.search(name) or _AMBIGUOUS_NAME.search(words)
        else NameKind.PUBLIC
    )


def is_random_looking(value: str) -> bool:
    if len(value) < 8 or _NOT_RANDOM.search(value):
        return False
    if _DIGIT.search(value):
        return value.lower() != value.upper()
    return len(_CASE_CHANGE.findall(value)) >= 4


def is_generated_key(value: str) -> bool:
    """Like `is_random_looking`, but return False for a UUID, a path, or an identifier made mostly of words."""
    return is_random_looking(value) and any(
        is_random_looking(run) and sum(map(len, _WORD.findall(run))) < 0.7 * len(run)
        for run in _ALPHANUMERIC_RUN.findall(value)
    )


def is_placeholder(value: str) -> bool:
    """Return whether `value` is empty, a variable reference, a template slot or already redacted."""
    return not value or (len(value) < 200 and _PLACEHOLDER.fullmatch(value) is not None)


def is_secret_value(name: str, kind: NameKind, value: str) -> bool:
    """Return whether `value` is a secret under `name`, which is of `kind`."""
    if is_placeholder(value) or (name.upper() in ("PWD", "OLDPWD") and _DIRECTORY.match(value)):
        return False
    if _PIN.fullmatch(value) and _PIN_NAME.search(name):
        return True
    if kind is NameKind.AMBIGUOUS:
        return is_random_looking(value) or PSEUDONYM.fullmatch(value) is not None
    if kind is NameKind.TOKEN:
        return not _ORDINARY_TOKEN.fullmatch(value)
    return kind is NameKind.SECRET
