import json

import pytest

from mcp_audit.observations import codec
from mcp_audit.observations.types import FaultFired, Request, ResponseChunk, ResponseHead, StdioChunk


@pytest.mark.parametrize(
    "observation",
    [
        Request(1.5, 1, "POST", "http://host/mcp", {"a": "b"}, None),
        Request(1.5, 1, "POST", "http://host/\ud800", {}, 'é"\n'.encode() * 1000),
        Request(1.5, 1, "POST", "http://host/\ud800", {}, b"\xff"),
        ResponseHead(1.5, 1, 200, {}, session_id_flags=("short",)),
        ResponseChunk(1.5, 1, 'é"\n'.encode() * 1000),
        StdioChunk(1.5, 1, "server", b"\xff\n"),
        FaultFired(1.5, 1, 2, "breaks", "id"),
    ],
)
def test_encoded_observation_decodes_to_equal_observation(observation):
    line = codec.encode_observation(observation, 7).decode()
    assert codec.decode_observation(json.loads(line)) == observation
    assert codec.decode_line(line) == (None if "\\ud800" in line else observation)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"type": "tick", "t": -1}, "t: it should be in seconds since 1970"),
        ({"type": "tick", "t": 1, "color": "red"}, "color: extra inputs are not permitted"),
        ({"type": "exit", "t": 1, "status": 1 << 63}, "status: it should fit in a signed 64-bit integer"),
        ({"type": "data", "t": 1, "exchange": 1, "data": 5}, "data: input should be a valid string"),
        ({"type": "data", "t": 1, "exchange": 1, "data": "?", "base64": True}, "base64"),
        ({"type": ["tick"]}, 'its "type" is none of'),
    ],
)
def test_invalid_row_error_names_key_and_cause(row, cause):
    assert codec.decode_line(json.dumps(row)) is None
    with pytest.raises(ValueError, match=cause):
        codec.decode_observation(row)
