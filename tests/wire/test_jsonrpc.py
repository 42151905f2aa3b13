import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.wire.jsonrpc import Envelope, NotJsonError, TooDeepError, is_deeper_than, make_id_key, parse_json

NAMES = st.sampled_from(["jsonrpc", "id", "method", "params", "result", "error", "_meta"])
ATOMS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text("a\ud800é\0", max_size=3)
VALUES = st.recursive(ATOMS | TEXT, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=8)


@given(VALUES)
def test_arbitrary_json_value_is_parsed_into_envelope(value):
    assert parse_json(json.dumps(value).encode()) == value
    envelope = Envelope(value)
    assert {type(part) for part in (envelope.params, envelope.result, envelope.error, envelope.meta)} == {dict}


@pytest.mark.parametrize("raw", [b"", b"{", b"NaN", b"[Infinity]", b"{} {}", b'"\xff"', b"\xef\xbb\xbf{}", b'"\n"'])
def test_invalid_json_raises_not_json_error(raw):
    with pytest.raises(NotJsonError):
        parse_json(raw)


@pytest.mark.parametrize("raw", [b"1e999", b"9" * 5000])
def test_overflowing_number_is_parsed_as_infinity(raw):
    assert parse_json(raw) == math.inf


def test_deep_nesting_raises_too_deep_error():
    with pytest.raises(TooDeepError):
        parse_json(b"[" * 100_000 + b"]" * 100_000)
    assert [is_deeper_than([{"a": [1]}, 2], depth) for depth in (2, 3)] == [True, False]


@given(VALUES, st.integers(0, 5))
def test_depth_counts_arrays_and_objects_even_if_empty(value, limit):
    def get_depth(item):
        inner = list(item.values()) if isinstance(item, dict) else item
        return 1 + max(map(get_depth, inner), default=0) if isinstance(inner, list) else 0

    assert is_deeper_than(parse_json(json.dumps(value).encode()), limit) == (get_depth(value) > limit)


def test_ids_equal_in_python_have_distinct_keys():
    ids = [1, 1.0, "1", True, 0, 0.0, "", False, None, [1], {"a": 1}, "x" * 500, "x" * 501]
    assert len({make_id_key(id) for id in ids}) == len(ids)
    assert [make_id_key(id) for id in ids] == [make_id_key(id) for id in json.loads(json.dumps(ids))]
    assert len(repr(make_id_key("x" * 100_000))) < 50


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"id": 0, "method": "m"}, "request"),
        ({"id": None, "method": "m"}, "request"),
        ({"method": "m"}, "notification"),
        ({"id": 1, "result": None}, "result"),
        ({"id": 1, "result": {}, "error": None}, "result"),
        ({"error": {}}, "error"),
        ({"jsonrpc": "2.0", "error": "text"}, "error"),
        ({"error": "invalid_token"}, "invalid"),
        ({"method": 1}, "invalid"),
        ([], "invalid"),
    ],
)
def test_envelope_kind_is_derived_from_members(value, kind):
    assert Envelope(value).kind == kind
