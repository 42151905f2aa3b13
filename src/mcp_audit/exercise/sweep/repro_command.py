"""Builds a shell command line that reproduces a run and contains no credentials."""

import os
import re
import shlex
from collections.abc import Sequence

from mcp_audit.privacy.credentials import is_secret_header
from mcp_audit.privacy.masking import Masker
from mcp_audit.privacy.pseudonyms import PSEUDONYM
from mcp_audit.privacy.searchable_secrets import is_searchable_field_value
from mcp_audit.privacy.secret_patterns import SECRET_NAMES
from mcp_audit.reports.escaping import to_single_line

_SECRET_NAME = rf"(?i:[\w-]{{0,64}}(?:{SECRET_NAMES}|(?<![^\W_])(?:key|auth)))"
_SECRET_OPTION = re.compile(rf"-(?!-?no-){_SECRET_NAME}")
_SECRET_VARIABLE = re.compile(rf"(?!(?:OLD)?PWD$)(?=[A-Za-z_]\w*$){_SECRET_NAME}", re.ASCII)
# These match inside one argument, which may be a whole shell script.
_OPTION_AND_VALUE = re.compile(rf"""(?<![\w-]){_SECRET_OPTION.pattern}(?:=|\s+(?!-))["']?([^\s"'$][^\s"']*)""")
_ASSIGNMENT = re.compile(rf"""(?<!\S){_SECRET_NAME}=["']?([^\s"'$][^\s"']*)""")
_HEADER_NAME = r"[\w-]{1,64}(?=: )|\w{1,32}-[\w-]{1,32}|(?i:authorization|cookie)"
_HEADER = re.compile(rf"""(?:^|(?<=["'=]))({_HEADER_NAME}): *([^\s"'$][^"'\n]*)""")


class ShellQuoter:
    """Replaces each credential with the environment variable that has it, or with one of `missing_variables`."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        secrets = {name: value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
        self._names_by_secret = {value: name for name, value in secrets.items() if is_searchable_field_value(value)}
        self._variables = {masker.get_pseudonym(value): name for value, name in self._names_by_secret.items()}
        self.missing_variables: list[str] = []

    def quote_command(self, arguments: Sequence[str]) -> str:
        for argument in arguments:
            if "://" in argument:
                self._masker.learn_headers({}, argument)
        return " ".join(
            self._quote_argument(argument, previous)
            for previous, argument in zip(["", *arguments], arguments, strict=False)
        )

    def _quote_argument(self, argument: str, previous: str) -> str:
        masked = self._mask_argument(argument, previous)
        if masked == argument:
            return _quote_text(argument)
        parts = enumerate(PSEUDONYM.split(masked))
        return "".join(
            self._get_variable_reference(part) if index % 2 else _quote_text(part) for index, part in parts if part
        )

    def _mask_argument(self, argument: str, previous: str) -> str:
        masker = self._masker
        if _SECRET_OPTION.fullmatch(previous) and not argument.startswith("-") and "{url}" not in argument:
            return masker.get_pseudonym(argument)
        for secret in sorted(self._names_by_secret, key=len, reverse=True):
            argument = argument.replace(secret, masker.get_pseudonym(secret))

        def mask_header_match(match: re.Match[str]) -> str:
            name = match[1].lower()
            return (
                match[0].removesuffix(match[2]) + masker.mask_header(name, match[2])
                if is_secret_header(name)
                else match[0]
            )

        for pattern in (_OPTION_AND_VALUE, _ASSIGNMENT):
            argument = pattern.sub(
                lambda match: match[0].removesuffix(match[1]) + masker.get_pseudonym(match[1]), argument
            )
        return masker.mask_text(_HEADER.sub(mask_header_match, argument))

    def _get_variable_reference(self, pseudonym: str) -> str:
        if pseudonym not in self._variables:
            self.missing_variables.append(f"SECRET_{len(self.missing_variables) + 1}")
            self._variables[pseudonym] = self.missing_variables[-1]
        return f'"${{{self._variables[pseudonym]}:?}}"'


def _quote_text(text: str) -> str:
    """Quote `text` for a shell. Reports escape control characters, so text that has any uses $'...' quoting."""
    if to_single_line(text) == text:
        return shlex.quote(text)
    escaped = re.sub(rb"[^ -&(-\[\]-~]", lambda match: b"\\%03o" % match[0][0], os.fsencode(text))
    return "$'" + escaped.decode().replace("\\012", "\\n") + "'"
