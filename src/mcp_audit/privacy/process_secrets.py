"""The secrets in the environment and the arguments of a stdio server, which it may write to stderr."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from mcp_audit.privacy.credentials import find_url_secrets, is_secret_header
from mcp_audit.privacy.masking import Masker, find_field_secrets
from mcp_audit.privacy.searchable_secrets import is_searchable_field_value

_MIN_NAMED_SECRET_CHARS = 4
_MAX_STDERR_CHARS = 4096  # less than is read, which excludes a multi-line secret whose start was evicted


def find_named_secrets(environment: Mapping[str, str], command: Sequence[str]) -> list[str]:
    """Return the values of the variables and options whose names indicate a secret."""
    assignments = (argument.partition("=")[::2] for argument in command)
    options = ((name, value) for name, value in pairwise(command) if name.startswith("-") and "=" not in name)
    return [
        value
        for name, value in (*environment.items(), *assignments, *options)
        if is_secret_header(name.lower().replace("_", "-"))
    ]


def mask_stderr(text: str, environment: Mapping[str, str], command: Sequence[str]) -> str:
    """Return the last lines of `text`, without the secrets of the process.

    The name of a variable need not indicate a secret, so every value is masked except paths and plain words.
    """
    values = [value for value in environment.values() if not value.startswith("/")]
    candidates = [*values, *(line.strip() for value in values for line in value.splitlines())]
    for value in (*values, *command):
        candidates += find_field_secrets(value.encode(errors="replace"))
        candidates += find_url_secrets(value) if "://" in value else []
    secrets = set(filter(is_searchable_field_value, candidates))
    secrets |= {value for value in find_named_secrets(environment, command) if len(value) >= _MIN_NAMED_SECRET_CHARS}
    masker = Masker()
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, masker.get_pseudonym(secret))
        masker.learn_headers({"authorization": secret})  # for its escaped and encoded forms
    text = masker.mask_text(text)
    return text if len(text) <= _MAX_STDERR_CHARS else text[-_MAX_STDERR_CHARS:].partition("\n")[2]
