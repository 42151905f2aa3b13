"""Reads and edits URL-encoded parameters. Those that do not change keep their bytes."""

from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl, quote, unquote_plus


def parse_form(form: str) -> dict[str, str]:
    return dict(parse_qsl(form, keep_blank_values=True))


def rewrite_form(form: str, rewriters: Mapping[str, Callable[[str], str]]) -> str:
    """Return `form` with the function in `rewriters` applied to each value of that parameter."""
    fields = form.split("&")
    for index, field in enumerate(fields):
        name, _, encoded_value = field.partition("=")
        if (rewrite := rewriters.get(unquote_plus(name))) is not None:
            value = unquote_plus(encoded_value)
            if (new_value := rewrite(value)) != value:
                fields[index] = f"{name}={quote(new_value, safe='')}"
    return "&".join(fields)
