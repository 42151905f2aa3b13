import pytest

from mcp_audit.privacy.schema_failures import may_hold_failure_tag


@pytest.mark.parametrize("marker", [b"-fails-", b"9092"])
def test_marker_is_found_at_any_offset_around_a_block_boundary(marker):
    for offset in (0, *range((64 << 10) - 8, (64 << 10) + 2), 200_000):
        assert may_hold_failure_tag(b"x" * offset + marker), offset


@pytest.mark.parametrize("repeat_count", [0, 1, 20_000])
def test_payload_without_marker_holds_no_failure_tag(repeat_count):
    assert not may_hold_failure_tag(b"-fails 909 " * repeat_count)
