import pytest

from mcp_audit.transports.stdio.unreturned_output import UnreturnedOutput


@pytest.mark.parametrize(
    ("returned", "is_resumed", "expected"),
    [
        (b"", False, b"one\ntwo\nthr"),
        (b"one\n", False, b"two\nthr"),
        (b"two\n", False, b"one\nthr"),
        (b"one\ntwo\nthr", False, b""),
        (b"two\n", True, b"thr"),
        (b"on", True, b"\nthr"),
    ],
)
def test_remainder_has_each_undelivered_byte_once(returned, is_resumed, expected):
    output = UnreturnedOutput()
    output.add_submitted(b"one\ntwo\nthr")
    output.remove_returned(returned)
    if is_resumed:
        output.remove_complete_lines()
    assert output.take_remainder() == expected
