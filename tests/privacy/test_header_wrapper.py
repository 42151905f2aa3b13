"""A secret in an Mcp-Param header gets the same wrapper verdict live and from a recording."""

import base64

import pytest

from support.capturing import check_files, get_verdicts, record_observations
from support.conversation import STATELESS_REVISION, Conversation, call, request, result, to_stateless

SECRET_MARKER = "Zq7Xw4f9a"
UNSAFE = f"é{SECRET_MARKER}"
WRAPPED = f"=?base64?{base64.b64encode(UNSAFE.encode()).decode()}?="


@pytest.mark.parametrize(
    ("value", "header", "is_violation"),
    [
        (UNSAFE, UNSAFE, True),
        (UNSAFE, UNSAFE.encode().decode("latin-1"), True),
        (f" {SECRET_MARKER}", SECRET_MARKER, True),
        (SECRET_MARKER, "=?base64?!?=", True),
        (UNSAFE, WRAPPED, False),
        (SECRET_MARKER, SECRET_MARKER, False),
    ],
)
def test_secret_header_has_same_wrapper_verdict_live_and_recorded(value, header, is_violation, tmp_path):
    conversation, recording = Conversation(STATELESS_REVISION), tmp_path / "r.jsonl"
    schema = {"type": "object", "properties": {"password": {"type": "string", "x-mcp-header": "Password"}}}
    conversation.post(to_stateless(request(1, "tools/list"))).json(
        to_stateless(result(1, {"tools": [{"name": "work", "inputSchema": schema}]}))
    )
    headers = {"mcp-param-password": header}
    conversation.post(to_stateless(call(2, password=value)), headers).json(to_stateless(result(2, {"content": []})))
    assert ("header-value-unencoded" in conversation.get_findings()) == is_violation
    live = record_observations(conversation.observations, recording)
    assert get_verdicts(check_files(recording)) == get_verdicts(live)
    assert SECRET_MARKER not in recording.read_text()
