"""On stdio, the exchange count is the number of lines from the client."""

import pytest

from mcp_audit.observations.types import StdioChunk
from support.conversation import Conversation, call, encode, result


@pytest.mark.parametrize("chunk_bytes", [1, 50, 10_000])
def test_exchange_count_is_independent_of_chunk_size(chunk_bytes):
    conversation = Conversation().process("started", "server").stdout(b"banner")
    data = b"".join(encode(call(id)) + b"\n" for id in range(3))
    for offset in range(0, len(data), chunk_bytes):
        conversation.feed(StdioChunk, 0, "client", data[offset : offset + chunk_bytes])
    assert conversation.stdout(*map(result, range(3))).audit.tracker.exchange_count == 3


@pytest.mark.parametrize(("lines", "expected"), [((), 0), ((b"not JSON", b"not JSON"), 1)])
def test_server_output_without_client_lines_counts_as_one_exchange(lines, expected):
    assert Conversation().process("started", "server").stdout(*lines).audit.tracker.exchange_count == expected
