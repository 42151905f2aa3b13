"""Secrets that the surrounding structure identifies, where the name alone is too common to be a trigger."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mcp_audit.privacy.escapes import STRING_CONTENT, Span, decode_json_string
from mcp_audit.privacy.field_classifier import is_generated_key, is_placeholder

_MAX_DISTANCE = 400  # from a trigger's end to the start of its pattern


class Structure(NamedTuple):
    """`pattern` is searched for around each match of `trigger`. Its first group holds the secret."""

    trigger: str  # a case-insensitive Hyperscan expression, which must also match JSON-escaped text
    pattern: str
    is_secret: Callable[[str], bool] = lambda value: not is_placeholder(value)
    item_pattern: str = ""  # if set, the group is a collection, and the first group of each item is a secret


_VALUE = rf'"\s*:\s*"({STRING_CONTENT})'
_SIBLINGS = r"[^{}]{0,200}?"
_MAPPING_VALUE = r""":[ ]*+["']?((?:[\w+/=-]|\\/){4,}+)"""

STRUCTURES = (
    Structure(
        r"key[\\\"']*[:=] ?[\\\"']*[\w+/\\-]*(?-i:[A-Z0-9][A-Za-z0-9]{12}|[A-Za-z0-9]{12}[A-Z0-9])",
        r"""(?:(?<![\w.-])|(?<=primary)|(?<=primary_))[kK]ey["']?[:=] ?["']?((?:[\w+/-]|\\/){16,}+=*+)(?![.:@(\w])""",
        is_generated_key,
    ),
    Structure(r"securestring\\*\"", rf'"SecureString"{_SIBLINGS}"[vV]alue{_VALUE}'),
    Structure(r"keyname\\*\"", rf'"keyName"{_SIBLINGS}"value{_VALUE}', is_generated_key),
    Structure(r"kty\\*\"", r'"kty"([^{}]{1,8192}+)', item_pattern=rf'"(?:[kdpq]|d[pq]|qi){_VALUE}'),
    Structure(
        r"kind[\\\"]*: ?[\\\"]*secret",
        r'"kind": ?"Secret",[^{}]{0,200}?(?:"metadata": ?\{[^{}]{0,800}+\},\s*)?"(?:stringD|d)ata": ?\{([^{}]*+)',
        item_pattern=_VALUE,
    ),
    Structure(
        r"kind: secret",
        r"kind: Secret\r?\n(?:(?!---|kind:)[^\n]{0,200}+\n){0,20}?(?:stringD|d)ata:((?:\r?\n [^\r\n]*+)++)",
        item_pattern=_MAPPING_VALUE,
    ),
    # kubectl sorts the members of a Secret, so `data`, which may be long, precedes `kind`.
    Structure(
        r"v1\\*\",(?:\s|\\+[rn])*\\*\"data\\*\"",
        r'"v1",\s*+"data": ?\{([^{}]*+)\},[^{}]{0,200}?"kind": ?"Secret"',
        item_pattern=_VALUE,
    ),
    Structure(
        r"apiversion: v1(?:\s|\\+[rn])+data:",
        r"apiVersion: v1\r?\n {0,40}+data:((?:\r?\n {1,42}+(?!kind: Secret|immutable: |apiVersion: )[^\r\n]*+)++)"
        r"(?:\r?\n *+immutable: \w++)?\r?\n *+kind: Secret\b",
        item_pattern=_MAPPING_VALUE,
    ),
    Structure(
        r"(?:recovery|backup)_?codes",
        r'(?i:(?:recovery|backup)_?codes)"\s*:\s*\[([^\[\]{}]*+)',
        item_pattern=rf'"({STRING_CONTENT})"',
    ),
    Structure(r"@(?:tcp[46]?|unix)\(", r"""(?<![\w.-])[\w.-]{1,64}+:([^\s"'\\]{1,256}?)@(?:tcp[46]?|unix)\("""),
    Structure(r":[56]432:", r"(?m:^)[\w.*-]{1,200}+:[56]432:[\w*-]{1,64}:[\w.@*-]{1,64}:(\S++)"),
    Structure(
        r"--password-stdin|--with-token|chpasswd",
        r"""\b(?:echo|printf)(?: -n)? ["']?(?:\w{1,32}:)?([^\s"'|]{1,256}+)["']? ?\|"""
        r"[^\n|;]{0,200}?(?:--password-stdin|--with-token|chpasswd)",
    ),
)


class StructureFinder:
    """Finds the structures in `text`. Triggers must be visited from left to right."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._search_ends: dict[Structure, int] = {}

    def find_spans(self, structure: Structure, trigger_end: int) -> Iterator[Span]:
        text, pattern = self._text, re.compile(rf"[\s\S]{{0,{_MAX_DISTANCE}}}?{structure.pattern}")
        start = max(self._search_ends.get(structure, 0), trigger_end - _MAX_DISTANCE)
        while start < trigger_end:
            if not (match := pattern.match(text, start)):
                start += _MAX_DISTANCE
                continue
            start = match.end()
            items = (
                re.compile(structure.item_pattern).finditer(text, *match.span(1)) if structure.item_pattern else [match]
            )
            for item in items:
                if structure.is_secret(value := decode_json_string(item[1])):
                    yield Span(*item.span(1), value)
        self._search_ends[structure] = start
