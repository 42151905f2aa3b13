"""Integers beyond 64 bits that round to the same float are still different values."""

import pytest

from mcp_audit.wire.jsonrpc import TooDeepError, parse_json, parse_with_depth_limit
from support.conversation import Conversation, call, request, result

LARGE_INTEGER = 123456789012345678901234


@pytest.mark.parametrize(
    "number", [2**64 + 1, -(2**63) - 1, LARGE_INTEGER, 10**400 + 1], ids=lambda number: str(number)[:9]
)
@pytest.mark.parametrize("sibling", [b"0", b"1e400", rb'"\ud800"'])
def test_large_integer_is_parsed_exactly_beside_any_value(number, sibling):
    parsed = parse_json(b"[%d,%b]" % (number, sibling))[0]
    assert (type(parsed), parsed) == (int, number)


def test_nesting_beyond_depth_limit_raises():
    assert parse_with_depth_limit(b"[" * 1024 + b"1" + b"]" * 1024)
    with pytest.raises(TooDeepError):
        parse_with_depth_limit(b"[" * 1025 + b"]" * 1025)


def test_adjacent_large_request_ids_give_no_finding():
    conversation = Conversation().handshake()
    first, second = conversation.post(call(LARGE_INTEGER)), conversation.post(call(LARGE_INTEGER + 1))
    second.json(result(LARGE_INTEGER + 1))
    first.json(result(LARGE_INTEGER))
    assert conversation.get_findings() == {}


def test_repeated_large_request_id_is_reported():
    conversation = Conversation().handshake()
    for _ in range(2):
        conversation.post(call(LARGE_INTEGER)).json(result(LARGE_INTEGER))
    assert conversation.get_findings() == {"request-id-reused": "client"}


def test_response_with_rounded_id_is_attributed_to_server():
    conversation = Conversation().handshake()
    conversation.post(call(LARGE_INTEGER)).json(result(int(float(LARGE_INTEGER))))
    assert set(conversation.get_findings().values()) == {"server"}


@pytest.mark.parametrize(
    ("schema", "value", "is_valid"),
    [
        ({"uniqueItems": True}, [LARGE_INTEGER, LARGE_INTEGER + 1], True),
        ({"exclusiveMaximum": LARGE_INTEGER + 1}, LARGE_INTEGER, True),
        ({"maximum": LARGE_INTEGER}, LARGE_INTEGER + 1, False),
        ({"const": LARGE_INTEGER}, LARGE_INTEGER + 1, False),
    ],
)
def test_output_schema_compares_large_integers_exactly(schema, value, is_valid):
    output_schema = {"type": "object", "properties": {"n": schema}}
    tool = {"name": "work", "inputSchema": {"type": "object"}, "outputSchema": output_schema}
    content = {"content": [{"type": "text", "text": f'{{"n": {value}}}'}], "structuredContent": {"n": value}}
    conversation = Conversation().handshake()
    conversation.post(request(1, "tools/list")).json(result(1, {"tools": [tool]}))
    conversation.post(call(2)).json(result(2, content))
    assert list(conversation.get_findings().values()) == ([] if is_valid else ["server"])


def test_unmatched_response_id_beyond_float_range_is_attributed_to_server():
    conversation = Conversation().handshake()
    conversation.post(call(1)).json(result(10**400))
    assert set(conversation.get_findings().values()) == {"server"}
