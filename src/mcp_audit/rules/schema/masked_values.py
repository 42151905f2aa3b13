"""Preserves the verdict on a value that a recording masks. privacy/schema_failures.py describes the tags."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from mcp_audit.privacy.credentials import find_header_secrets
from mcp_audit.privacy.masking import Masker
from mcp_audit.privacy.schema_failures import has_failure_tag, record_failure
from mcp_audit.protocol.model import Exchange

type Path = Sequence[str | int]

_MAX_RECORDED_LEAVES = 64


def record_failures(value: Any, path: Path, schema_id: str, exchange: Exchange) -> None:
    """Record that `value`, at `path`, fails the schema `schema_id`."""
    leaves = list(_iterate_leaves(value, tuple(path)))
    if len(leaves) > _MAX_RECORDED_LEAVES:  # one tag is enough, so select leaves that masking changes
        masked_leaves = dict(_iterate_leaves(json.loads(_mask_value(value, exchange)), tuple(path)))
        changed = (leaf for leaf in leaves if masked_leaves.get(leaf[0]) != leaf[1])
        leaves = list(islice(changed, _MAX_RECORDED_LEAVES))
    for leaf_path, leaf in leaves:
        record_failure(leaf, f"{schema_id}{leaf_path}")


def find_tagged_path(value: Any, schema_id: str) -> Path | None:
    """Return the path of a pseudonym in `value` whose original failed the schema `schema_id` at that path."""
    return next(
        (path for path, leaf in _iterate_leaves(value, ()) if has_failure_tag(leaf, f"{schema_id}{path}")), None
    )


def _mask_value(value: Any, exchange: Exchange) -> str:
    exchange_secrets = [*find_header_secrets(exchange.request.headers, exchange.request.url), exchange.session.id or ""]
    return Masker().mask_payload(json.dumps(value), exchange_secrets)


def _iterate_leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[Path, str | int]]:
    stack = [(path, value)]
    while stack:
        path, value = stack.pop()
        if type(value) is dict or type(value) is list:
            stack += (
                ((*path, step), item) for step, item in (value.items() if type(value) is dict else enumerate(value))
            )
        elif type(value) is str or type(value) is int:
            yield path, value
