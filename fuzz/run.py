"""Fuzz one target with atheris, starting from fuzz/cases/TARGET:

    uv run --with atheris fuzz/run.py sse|framing|files [-max_total_time=180] [other options of libFuzzer]

A failing input is written to that directory, where tests/e2e/test_fuzz_cases.py replays it. Name it after the defect.
"""

import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mcp_audit"], exclude=["mcp_audit.rules"]):
    from targets import TARGETS

_EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    1e308,
    10**30,
    "",
    "\ud800",
    "\0",
    "é",
    "http://[",
    "a" * 5000,
    [],
    {},
    [[]],
    [{}],
]


def _mutate_value(value, generator: random.Random):
    """Return `value` with one part replaced, repeated or removed."""
    if type(value) is str and value and generator.random() < 0.5:
        return atheris.Mutate(value.encode(errors="replace"), len(value) + 50).decode("latin-1")
    if type(value) not in (dict, list) or not value or generator.random() < 0.05:
        return generator.choice(_EDGE_CASE_VALUES)
    keys, sample = list(value) if type(value) is dict else range(len(value)), generator.random()
    key = generator.choice(keys)
    if sample < 0.1:
        del value[key]
    else:
        value[key] = (
            json.loads(json.dumps(value[generator.choice(keys)]))
            if sample < 0.2
            else _mutate_value(value[key], generator)
        )
    return value


def _mutate_input(data: bytes, max_bytes: int, seed: int) -> bytes:
    """Mutate the JSON values of `data` in most cases, because byte mutations rarely leave JSON valid."""
    generator = random.Random(seed)
    with suppress(ValueError, TypeError, RecursionError):
        if generator.random() < 0.85:
            rows = _mutate_value([json.loads(line) for line in data.splitlines()], generator)
            return "".join(f"{json.dumps(row)}\n" for row in rows).encode()[:max_bytes]
    return atheris.Mutate(data, max_bytes)


def main(name: str, *options: str) -> None:
    case_directory = Path(__file__).with_name("cases") / name
    with tempfile.TemporaryDirectory() as corpus:
        arguments = [
            name,
            corpus,
            str(case_directory),
            f"-artifact_prefix={case_directory}/",
            "-max_total_time=180",
            "-timeout=60",
            *options,
        ]
        atheris.Setup(arguments, TARGETS[name], **({"custom_mutator": _mutate_input} if name == "files" else {}))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:2] and sys.argv[1] in TARGETS else sys.exit(__doc__)
