import pytest

from support.conversation import Conversation


def audit_handshakes(first_id, second_id):
    conversation = Conversation(session=first_id).handshake()
    conversation.add_client(second_id).handshake()
    return conversation.get_findings()


@pytest.mark.parametrize(
    ("first_id", "second_id"),
    [
        ("s-1800000000", "s-1800000600"),
        ("mcp_1800000000123", "mcp_1800000004567"),
        ("1800000000.123456", "1800000300.654321"),
        ("1800000000123456789", "1800000009987654321"),
        (f"{1_800_000_000_123:x}", f"{1_800_000_060_000:x}"),
        ("id-mywpiww0", "id-mywpk3a7"),
        ("3f1c2a10-9b7e-11f1-8a3c-0242ac110002", "7d90e4b6-9b7e-11f1-8a3c-0242ac110002"),
    ],
)
def test_ids_derived_from_clock_are_predictable(first_id, second_id):
    assert audit_handshakes(first_id, second_id) == {"session-id-predictable": "server"}


@pytest.mark.parametrize(
    ("first_id", "second_id"),
    [
        ("1800000000123-9f3ac27be1d04c58", "1800000004567-41d7e09a6cb2f385"),
        ("1834920175503918264", "3920571846602739115"),
        ("01a3185c-507b-7c41-9d2e-6f80b3a7c519", "01a3185c-61d7-7e08-b4f3-2a9c51d06e87"),
    ],
)
def test_ids_with_random_component_are_legal(first_id, second_id):
    assert audit_handshakes(first_id, second_id) == {}
