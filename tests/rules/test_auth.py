import pytest

from mcp_audit.wire.challenge import parse_bearer_challenge
from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    URL,
    Conversation,
    call,
    initialize,
    initialized,
    notification,
    result,
    to_stateless,
)

NO_SESSION_HEADERS = {"mcp-session-id": None, "mcp-protocol-version": None}
TOKEN = "c2VjcmV0+dG9rZW4/0123456789"
BEARER = {"authorization": f"Bearer {TOKEN}"}
WELL_KNOWN_URL = "http://mcp.test/.well-known/oauth-protected-resource"
METADATA_PARAMETER = f'resource_metadata="{WELL_KNOWN_URL}/mcp"'
DOCUMENT = {"resource": URL, "authorization_servers": ["https://login.test"]}
STEP_UP_CHALLENGE = f'Bearer error="insufficient_scope", scope="write", {METADATA_PARAMETER}'


def log_in(conversation, revision=None):
    if conversation.revision == STATELESS_REVISION:
        conversation.post(to_stateless(call(0)), BEARER).json(to_stateless(result(0)))
        return conversation
    handshake_response = conversation.post(initialize(conversation.revision), NO_SESSION_HEADERS | BEARER)
    conversation.revision = revision or conversation.revision
    handshake_response.json(initialized(conversation.revision), headers={"mcp-session-id": SESSION})
    conversation.post(notification("initialized"), BEARER).status(202)
    return conversation


def start_rejected_conversation(challenge, documents, revision="2025-11-25"):
    """Reject the first request with `challenge`, then fetch the metadata. A None in `documents` gets 404."""
    conversation = Conversation(revision)
    first_response = (
        conversation.post(to_stateless(call(0)))
        if revision == STATELESS_REVISION
        else conversation.post(initialize(revision), NO_SESSION_HEADERS)
    )
    first_response.status(401, {"www-authenticate": challenge})
    for url, document in zip((f"{WELL_KNOWN_URL}/mcp", WELL_KNOWN_URL), documents, strict=False):
        conversation.http("GET", url=url, headers={"mcp-session-id": None}).json(
            document or {}, 200 if document else 404
        )
    return conversation.wait(30)


def get_severities(conversation):
    return {finding.rule.id: finding.severity for finding in conversation.stop()}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Bearer", {}),
        ('bearer Scope = "a, b", error=x', {"scope": "a, b", "error": "x"}),
        ('Basic realm="Bearer", Bearer scope="a", DPoP algs="ES256"', {"scope": "a"}),
        ('Negotiate abc==, Bearer error_description="a \\" scope=b"', {"error_description": 'a \\" scope=b'}),
        ('ApiKey realm="x"', None),
    ],
)
def test_bearer_challenge_is_parsed_into_parameters(header, expected):
    assert parse_bearer_challenge({"www-authenticate": header}) == expected


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-06-18", "2025-11-25", STATELESS_REVISION])
def test_valid_login_has_no_findings(revision):
    conversation = start_rejected_conversation(
        f'Bearer {METADATA_PARAMETER}, scope="read"', [DOCUMENT | {"scopes_supported": ["read"]}], revision
    )
    assert log_in(conversation).get_findings() == {}


def test_token_refresh_has_no_findings():
    conversation = log_in(Conversation())
    conversation.post(call(1), BEARER).status(
        401, {"www-authenticate": f'Bearer error="invalid_token", {METADATA_PARAMETER}'}
    )
    conversation.post(call(1)).status(401, {"www-authenticate": f"Bearer {METADATA_PARAMETER}"})
    conversation.post(call(1), {"authorization": "Bearer another-token-value"}).json(result(1))
    conversation.add_client().handshake().get().stream()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("query", "is_violation"), [("access_token=x", True), (f"t={TOKEN}", True), ("api_key=x", False)]
)
def test_access_token_in_query_is_reported(query, is_violation):
    conversation = log_in(Conversation(url=f"{URL}?{query}"))
    assert conversation.get_findings() == ({"token-in-query": "client"} if is_violation else {})


@pytest.mark.parametrize("http_method", ["get", "delete"])
def test_request_without_token_after_login_is_reported(http_method):
    conversation = log_in(Conversation())
    getattr(conversation, http_method)().status(401, {"www-authenticate": f"Bearer {METADATA_PARAMETER}"})
    assert conversation.get_findings() == {"authorization-header-dropped": "client"}


def test_request_racing_first_token_use_is_legal():
    conversation = Conversation().handshake()
    conversation.post(call(1), BEARER).json(result(1))
    conversation.get().stream()
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("challenge", "documents", "severity"),
    [
        (f"Bearer {METADATA_PARAMETER}", [None], "error"),
        (f"Bearer {METADATA_PARAMETER}", [{"resource": URL}], "error"),
        ("Bearer", [None, None], "advice"),
        ("Bearer", [None, DOCUMENT], None),
        ("Bearer", [None], None),
        (f"Bearer {METADATA_PARAMETER}", [], None),
        ("Basic", [None, None], None),
    ],
)
def test_401_without_usable_metadata_is_reported(challenge, documents, severity):
    assert get_severities(start_rejected_conversation(challenge, documents)) == (
        {"resource-metadata-unavailable": severity} if severity else {}
    )


def test_challenge_without_metadata_url_is_error_in_2025_06():
    conversation = log_in(start_rejected_conversation("Bearer", [DOCUMENT], "2025-06-18"))
    assert get_severities(conversation) == {"resource-metadata-unavailable": "error"}


@pytest.mark.parametrize("requested_revision", ["2025-06-18", "2025-11-25"])
def test_missing_metadata_is_legal_in_2025_03(requested_revision):
    assert (
        log_in(start_rejected_conversation("Bearer", [None, None], requested_revision), "2025-03-26").get_findings()
        == {}
    )


@pytest.mark.parametrize(
    ("scopes", "server_revision", "expected"),
    [(["read"], None, {"challenge-incomplete": "server"}), ([], None, {}), (["read"], "2025-06-18", {})],
)
def test_401_without_scope_is_reported_if_metadata_lists_scopes(scopes, server_revision, expected):
    conversation = start_rejected_conversation(
        f"Bearer {METADATA_PARAMETER}", [DOCUMENT | {"scopes_supported": scopes}]
    )
    assert log_in(conversation, server_revision).get_findings() == expected


@pytest.mark.parametrize(
    ("status", "challenge", "is_violation"),
    [
        (403, 'Bearer error="insufficient_scope"', True),
        (401, STEP_UP_CHALLENGE, True),
        (403, STEP_UP_CHALLENGE, False),
        (403, None, False),
    ],
)
def test_insufficient_scope_requires_403_with_complete_challenge(status, challenge, is_violation):
    conversation = log_in(Conversation())
    conversation.post(call(1), BEARER).status(status, {"www-authenticate": challenge})
    assert conversation.get_findings() == ({"challenge-incomplete": "server"} if is_violation else {})


@pytest.mark.parametrize(("scope", "listed_scope"), [("read offline_access", "read"), ("read", "offline_access")])
@pytest.mark.parametrize("revision", [STATELESS_REVISION, "2025-11-25"])
def test_offline_access_scope_is_reported_only_in_2026(scope, listed_scope, revision):
    conversation = start_rejected_conversation(
        f'Bearer {METADATA_PARAMETER}, scope="{scope}"', [DOCUMENT | {"scopes_supported": [listed_scope]}], revision
    )
    assert log_in(conversation).get_findings() == (
        {"offline-access-demanded": "server"} if revision == STATELESS_REVISION else {}
    )


@pytest.mark.parametrize(
    ("attempt_count", "delay_seconds", "is_same_operation", "is_violation"),
    [(10, 0.1, True, True), (4, 0.1, True, False), (10, 20, True, False), (10, 0.1, False, False)],
)
def test_rapid_retries_of_same_operation_are_reported(attempt_count, delay_seconds, is_same_operation, is_violation):
    conversation = log_in(Conversation())
    for index in range(1, attempt_count + 1):
        response = conversation.wait(delay_seconds).post(
            call(index, "work" if is_same_operation else f"tool{index}"), BEARER
        )
        response.fault("status").head(403, {"www-authenticate": STEP_UP_CHALLENGE}, "handed").end("proxy")
    assert conversation.get_findings() == ({"auth-retry-unbounded": "client"} if is_violation else {})


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS_REVISION])
@pytest.mark.parametrize(
    ("request_id", "connection", "status", "expected"),
    [
        (6, "one", 200, "client"),
        (9, "one", 401, "client"),
        (9, "one", 200, None),
        (1, "one", 401, None),
        (6, "two", 401, None),
    ],
)
def test_sessionless_call_without_token_counts_only_for_same_client(revision, request_id, connection, status, expected):
    conversation = (
        log_in(Conversation(revision, session=None)) if revision == STATELESS_REVISION else Conversation(session=None)
    )
    convert_message = to_stateless if revision == STATELESS_REVISION else dict
    conversation.post(convert_message(call(5)), BEARER).json(convert_message(result(5)))
    conversation.post(convert_message(call(request_id)), connection=connection).json(
        convert_message(result(request_id)), status
    )
    assert conversation.get_findings().get("authorization-header-dropped") == expected


def test_sessionless_call_without_token_is_legal_after_token_was_rejected():
    conversation = log_in(Conversation(STATELESS_REVISION))
    conversation.post(to_stateless(call(1)), BEARER).status(401)
    conversation.post(to_stateless(call(2))).status(401)
    assert "authorization-header-dropped" not in conversation.get_findings()


@pytest.mark.parametrize(("attempt_count", "expected"), [(7, None), (8, "client")])
def test_get_retries_against_same_scope_challenge_are_bounded(attempt_count, expected):
    conversation = log_in(Conversation())
    for _ in range(attempt_count):
        conversation.get(headers=BEARER).status(403, {"www-authenticate": STEP_UP_CHALLENGE})
    assert conversation.get_findings().get("auth-retry-unbounded") == expected


@pytest.mark.parametrize(("scope", "expected"), [("offline_access", "server"), ("read", None)])
def test_offline_access_in_well_known_metadata_is_reported_without_challenge(scope, expected):
    conversation = log_in(
        start_rejected_conversation(None, [DOCUMENT | {"scopes_supported": [scope]}], STATELESS_REVISION)
    )
    assert conversation.get_findings().get("offline-access-demanded") == expected
