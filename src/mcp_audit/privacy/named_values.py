"""Finding the value that follows a secret name: in JSON, YAML, TOML, INI, XML, source code, headers and commands."""

import re
from urllib.parse import unquote

from mcp_audit.privacy.escapes import STRING_CONTENT, Span, decode_json_string
from mcp_audit.privacy.field_classifier import (
    NameKind,
    classify_name,
    is_random_looking,
    is_secret_value,
)
from mcp_audit.privacy.secret_patterns import REVERSED_PAIR, SECRET_NAMES, SPACE, URL_PARAMETERS, VALUE_SEPARATORS

_MAX_NAME_LENGTH = 80
_REVERSED_NAME = re.compile(
    r"(?:(?:syek|yek|esarhp) (?=ipa|ssecca|etavirp|terces|esnecil|dees|yrevocer))?[\w.-]*", re.I | re.A
)
_URL_PARAMETER = re.compile(rf"{URL_PARAMETERS}|[\w-]*signature", re.IGNORECASE)
_ORDINARY_PARAMETER = re.compile(r"""(?:key=[a-z]{1,5}|code=[A-Z]{2,3})(?![^&#\s"'])""")  # a field or a country
_QUOTED = re.compile(
    rf'''(?:"""\n?((?:[^"]|"(?!"")){{1,4096}}+)"""|[br]?"({STRING_CONTENT})|[br]?'((?:[^'\\\r\n]++|\\.|'')*+)|`([^`\r\n]*+))'''
)
_UNQUOTED = re.compile(r"""(?:[^\s"'`\x00-\x1f\\]|\\(?![nrt"]))++""")
_UNQUOTED_END = re.compile(r"[;&,](?=[\w.-]{1,40}=|[A-Z]\w{1,20} \w{1,20}=|&)|</|&quot;(?<!=&quot;)")
_URL_VALUE = re.compile(r"""[^&#\s"'\\<>{}\x00-\x1f]++""")
_ELEMENT_TEXT = re.compile(r"((?:[^<\]\r\n]|\](?!\]>)){1,4096}+)(?:\]\]>)?\s{0,40}(?:</|\Z)")
_LINE = re.compile(r"[^\r\n]*+")
_BLOCK_SCALAR = re.compile(r"[|>][+-]?\r?\n( ++)([^\r\n]++(?:\r?\n\1[^\r\n]++)*+)")
_END_OF_LINE = re.compile(r"""[ \t]{0,40}(?:[\r\n#"'\x03]|\Z)""")
_INTEGER = re.compile(r"-?\d++(?![.\w])")
_JSON_LITERAL = re.compile(r"(?:true|false|null|-?\d[\d.eE+-]{0,400}+)(?!\w)")
_SCHEME = re.compile(r"(?i:bearer|basic|token|negotiate|ntlm|dpop|bot|apikey|api-key|ssws|splunk) +")
_PARAMETER_SCHEME = re.compile(r"(?i:digest|oauth|aws4-[\w-]{1,24}) +")
_COOKIE = re.compile(r""";? ?[\w.%-]{1,80}=("?)([^\s;"'\\]*+)\1""")
_COOKIE_ATTRIBUTE = re.compile(r"(?i); ?(?:path|domain|expires|max-age|samesite)=")
_EXPRESSION = re.compile(
    r"[A-Za-z_][\w.:]{0,80}[(\[<].*|[A-Za-z_]+(?:\??\.[A-Za-z_]+)+[0-9]?!?|[A-Za-z]*(?:_[A-Za-z]+)+|[(\[{!&*|>#-].{0,2}|[(\[{].*"
    r"|[a-z]+(?:[A-Z][a-z]{2,})+|(?:[A-Z][a-z]{2,}){2,}"
)
_BARE_NAME = re.compile(SECRET_NAMES, re.IGNORECASE)
_KEYWORD = re.compile(
    r"(?i)true|false|null|none|nil|undefined|yes|no|on|off|str|string|int|bool|boolean|number|bytes|any|text|await|new"
    r"|required|optional|missing|invalid|expired|incorrect|unset|empty|bearer|basic"
)
_COMMAND_BEFORE_NAME = re.compile(r"(?:\b(?:ENV|ARG|setx|setenv|set(?: -\w+)?|login \S+|(?i:with))|^|\n) *\Z")
_NAME_LABEL = re.compile(r"""(?i:name|key|id|header|variable|field|label)["']? ?[:=>]\s*["']?[\w/:]*\Z""")
_KEYWORD_ARGUMENT = re.compile(r"""[A-Za-z_][\w.(]{0,80}(?:[,(]\r?\n|\[["']|[\w.(]\),?\r?\n)""")
_SEQUENCE_ITEM = re.compile(r"""["']?([^\s"']++)["']?(?:\r?\n {0,40}- |(?=[\r\n])|\Z)""")
_LINE_START = re.compile(r"(?:^|\n)[ -]*\Z")
_YAML_SCALAR = re.compile(r": +(?!\w*(?:Str|Type|Token|Credentials?|Key)\b)[^\s\[(]{1,200}(?<![,;])(?: +#|\r?\n|\Z)")
_OPTION_HELP = re.compile(
    r"(?:[A-Z_]{1,30}|[a-z]{1,4}|options?|arguments?|flags|parameter|instead|value)(?![^\s\].,])|\["
)
_TUPLE_START = re.compile(r"""(?:\(|[\[,]\s*\[)\s*["']\Z""")  # not a member's list, such as `"required": [`
_TUPLE_END = re.compile(r"""["'][^"'\n]{1,4096}+["']\s{0,40}[\])]""")
_PROSE_SEPARATOR = re.compile(r"(?:is|was):? ")
_JSON_TOKEN = re.compile(
    rf'{SPACE}(?:"({STRING_CONTENT})(?:"({SPACE}:)?|\\?\Z)|([\[{{])|([\]}}])|,|{_JSON_LITERAL.pattern})'
)
# An object with one of these keys describes a secret, or asks for one.
_SCHEMA_KEY = re.compile(
    r"type|\$\w+|(?:any|one|all)Of|not|if|enum|const|description|title|method|action|role|format|pattern|default"
    r"|\w*[pP]roperties|\w*[iI]tems|required|examples|(?:min|max)(?:Length|imum)"
)
_METADATA_KEY = re.compile(
    r"(?i:name|id|domain|path|sameSite|scopes?|status|provider|region)|\w*(?:[tT]ype|_at|At|ur[li])"
)

# Options of fetch() and of GitHub Actions.
_SETTING_VALUES = {
    "credentials": ("include", "omit", "same-origin"),
    "id-token": ("read", "write"),
    "secrets": ("inherit",),
}


class NamedValueFinder:
    """Appends the secret values in `text` to `spans`. Names must be visited from left to right."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        self._text = text
        self._spans = spans
        self._value_end = 0  # text before this index was read as a value, and is not read again
        self._container_end = 0

    def visit_name(self, end: int) -> None:
        """Read the value of the name that ends at index `end`."""
        text = self._text
        reversed_name = _REVERSED_NAME.match(text[max(0, end - _MAX_NAME_LENGTH) : end][::-1])
        name = reversed_name[0][::-1] if reversed_name else ""
        start = end - len(name)
        kind = classify_name(name)
        if text[start - 1 : start] in ("?", "&") and text.startswith("=", end):
            if not _ORDINARY_PARAMETER.match(text, start):
                self._read_url_parameter(name, NameKind.SECRET if _URL_PARAMETER.fullmatch(name) else kind, end + 1)
        elif kind or name == "--key":
            span_count = len(self._spans)
            for form, separator in VALUE_SEPARATORS.items():
                if match := separator.match(text, end):
                    self._read_form(form, name, kind or NameKind.AMBIGUOUS, start, match)
                    if len(self._spans) > span_count or form == "member":
                        return
            if text.startswith('"', end) and (match := REVERSED_PAIR.search(text, max(0, start - 400), start)):
                self._add_value(name, kind, *match.span(1), decode_json_string(match[1]))

    def _read_form(self, form: str, name: str, kind: NameKind, name_start: int, separator: re.Match[str]) -> None:
        text, start = self._text, separator.end()
        prefix = text[max(0, name_start - _MAX_NAME_LENGTH) : name_start]
        if form == "member":
            self._read_member(name, kind, start)
        elif (form == "pair" or (form == "element" and separator[0][0] in "\"'")) and not _NAME_LABEL.search(prefix):
            return
        elif form == "element" or (form == "pair" and separator[0].rstrip().endswith(">")):
            if not prefix.endswith("/") and (match := _ELEMENT_TEXT.match(text, start)):
                self._add_value(name, kind, start, start + len(match[1].rstrip()))
        elif form == "pair":
            self._read_member(name, kind, start)
        elif form == "markup":
            self._read_value(name, NameKind.AMBIGUOUS, start, is_literal=False)
        elif form == "sequence":
            while (item := _SEQUENCE_ITEM.match(text, start)) and start >= self._value_end:
                self._add_value(name, NameKind.AMBIGUOUS, *item.span(1))
                start = self._value_end = item.end()
        elif form == "assignment" and text.startswith('["', start):
            self._read_member(name, kind, start)
        elif form == "assignment":
            if separator[0] == "=":
                is_literal = not prefix.endswith(("(", ", ")) and not _KEYWORD_ARGUMENT.match(text, start)
            else:
                is_literal = bool(_LINE_START.search(prefix) and _YAML_SCALAR.match(text, separator.start()))
            self._read_value(name, kind, start, is_literal=is_literal)
        elif name.startswith("-"):
            if not text.startswith(("-", '"-', "'-"), start) and not _OPTION_HELP.match(text, start):
                self._read_value(name, kind, start, is_literal=True)
        elif form == "list":
            if _TUPLE_START.search(prefix) and _TUPLE_END.match(text, start):
                self._read_value(name, NameKind.AMBIGUOUS, start, is_literal=True)
        elif prose := _PROSE_SEPARATOR.match(text, start):
            if kind > NameKind.AMBIGUOUS:
                self._read_value(name, NameKind.AMBIGUOUS, prose.end(), is_literal=False)
        elif (command := _COMMAND_BEFORE_NAME.search(prefix)) and command[0].strip():
            is_prose = command[0].strip().lower() == "with" and not text.startswith("'", start)
            self._read_value(name, NameKind.AMBIGUOUS if is_prose else kind, start, is_literal=False)
        elif kind > NameKind.AMBIGUOUS and not name.lower().endswith(("id", "bearer")):
            self._read_value(name, NameKind.AMBIGUOUS, start, is_literal=False)

    def _read_url_parameter(self, name: str, kind: NameKind, start: int) -> None:
        if kind and start >= self._value_end and (match := _URL_VALUE.match(self._text, start)):
            self._value_end = match.end()
            value = match[0].rstrip(".,;)")
            self._add_value(name, kind, start, start + len(value), unquote(value))

    def _read_member(self, name: str, kind: NameKind, start: int) -> None:
        text = self._text
        if text.startswith(("[", "{"), start):
            if start >= self._container_end and "dependen" not in text[max(0, start - 200) : start]:
                self._read_container(name, kind, start)
        elif match := _INTEGER.match(text, start):
            if is_secret_value(name, kind, match[0]):
                self._spans.append(Span(*match.span(), match[0], is_number=True))
        elif not _JSON_LITERAL.match(text, start):
            self._read_value(name, kind, start, is_literal=False)

    def _read_container(self, name: str, kind: NameKind, start: int) -> None:
        """Add the strings of a JSON array or object, which may be truncated, unless it is a schema."""
        leaves: list[tuple[str, re.Match[str]]] = []
        depth, position, key, is_schema = 0, start, "", False
        while token := _JSON_TOKEN.match(self._text, position):
            position = token.end()
            if token[2]:
                key = token[1]
                is_schema |= depth == 1 and _SCHEMA_KEY.fullmatch(key) is not None
            elif token[1] and not _METADATA_KEY.fullmatch(key[:_MAX_NAME_LENGTH]):
                leaves.append((key if depth == 1 else "", token))
            depth += bool(token[3]) - bool(token[4])
            if not depth:
                break
        self._container_end = position
        if kind is NameKind.AMBIGUOUS and self._text[start] == "{":
            return
        for key, leaf in leaves:
            if not is_schema or key == "value":
                self._add_value(name, kind, *leaf.span(1), decode_json_string(leaf[1]))

    def _read_value(self, name: str, kind: NameKind, start: int, *, is_literal: bool) -> None:
        """Add the value at index `start`. `is_literal` is False where an unquoted value may be source code or prose."""
        text = self._text
        if start < self._value_end:
            return
        if match := _QUOTED.match(text, start):
            group = match.lastindex or 0
            self._value_end = match.end()
            value = decode_json_string(match[2]) if group == 2 else match[group]
            self._add_value(name, kind, *match.span(group), value)
        elif match := _BLOCK_SCALAR.match(text, start):
            self._value_end = match.end()
            self._add_value(name, kind, *match.span(2))
        elif name.lower().endswith("cookie") and _COOKIE.match(text, start):
            while not _COOKIE_ATTRIBUTE.match(text, start) and (match := _COOKIE.match(text, start)):
                self._add_value(name, kind, *match.span(2))
                start = self._value_end = match.end()
        elif (scheme := _PARAMETER_SCHEME.match(text, start)) and (match := _LINE.match(text, scheme.end())):
            self._value_end = match.end()
            self._add_value(name, kind, *match.span())
        else:
            self._read_unquoted(name, kind, start, is_literal=is_literal)

    def _read_unquoted(self, name: str, kind: NameKind, start: int, *, is_literal: bool) -> None:
        text = self._text
        if scheme := _SCHEME.match(text, start):
            start = scheme.end()
        if text.startswith(("${", "$(", "{{", "<"), start):
            return
        is_phrase = name.lower().endswith(("phrase", "mnemonic")) and kind is NameKind.SECRET
        if not (match := _UNQUOTED.match(text, start, start + 512)):
            return
        if delimiter := _UNQUOTED_END.search(text, start, match.end() + 24):
            end = min(delimiter.start(), match.end())
        else:
            end = (_UNQUOTED.match(text, start) or match).end()
        value = text[start:end].rstrip(".,;)}]")
        is_word = value.isalpha() and (value.islower() or value.istitle())
        if _KEYWORD.fullmatch(value.rstrip("):")) or (not is_literal and _BARE_NAME.fullmatch(value)):
            return
        if len(value) > 512:
            self._value_end = end
        if is_phrase and is_word and (line := _LINE.match(text, start)):
            value = line[0].rstrip()
        elif not is_literal and (
            (_EXPRESSION.fullmatch(text[start:end].rstrip(".,;)}")) and not _is_random_word(text[start:end]))
            or (is_word and not _END_OF_LINE.match(text, end))
        ):
            return
        if self._add_value(name, kind, start, start + len(value)):
            self._value_end = start + len(value)

    def _add_value(self, name: str, kind: NameKind, start: int, end: int, value: str | None = None) -> bool:
        value = self._text[start:end] if value is None else value
        if (scheme := _SCHEME.match(value)) and self._text.startswith(scheme[0], start):
            start, value = start + scheme.end(), value[scheme.end() :]
        if value in _SETTING_VALUES.get(name, ()) or not is_secret_value(name, kind, value):
            return False
        self._spans.append(Span(start, end, value))
        return True


def _is_random_word(value: str) -> bool:
    """Distinguish a password that contains a bracket from a call or a subscript."""
    return is_random_looking(value) and not re.search(r"[._]|[,;:()\[\]]$", value)
