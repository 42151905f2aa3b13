import pytest

from mcp_audit.observations.types import DELIVERED, SENT
from support.conversation import (
    SESSION,
    STATELESS_REVISION,
    Conversation,
    call,
    encode,
    error,
    event,
    initialize,
    initialized,
    notification,
    request,
    result,
    to_stateless,
)

INITIALIZE_HEADERS = {"mcp-session-id": None, "mcp-protocol-version": None}
SESSION_HEADERS = {"mcp-session-id": SESSION}
INITIALIZED_NOTIFICATION = notification("initialized")
PING, PING_RESULT = request(1, "ping"), result(1, {})
ROOTS_REQUEST = request(1, "roots/list")
LOG = notification("message", level="info", data="hello")
TEXT = {"content": [{"type": "text", "text": "done"}]}
FORM = request(1, "elicitation/create", message="?", requestedSchema={"type": "object", "properties": {}})
CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}


@pytest.fixture
def stdio_conversation():
    return Conversation().process("started", "server")


def get_severities(conversation):
    return {finding.rule.id: finding.severity for finding in conversation.stop()}


def start_discovered_conversation(**capabilities):
    conversation = Conversation(STATELESS_REVISION)
    response = result(0, {"supportedVersions": [STATELESS_REVISION], "capabilities": capabilities, **CACHE_FIELDS})
    conversation.post(to_stateless(request(0, "server/discover"))).json(to_stateless(response))
    return conversation


def test_call_before_initialize_is_reported(stdio_conversation):
    stdio_conversation.stdin(call(1)).stdout(error(1, -32600))
    assert stdio_conversation.get_findings() == {"initialize-not-first": "client"}


def test_ping_stateless_and_http_requests_may_precede_initialize(stdio_conversation):
    stdio_conversation.stdin(PING).stdout(PING_RESULT).stdin(to_stateless(call(2))).stdout(error(2, -32600))
    stdio_conversation.stdin(initialize()).stdout(initialized()).stdin(INITIALIZED_NOTIFICATION)
    stdio_conversation.add_client(None).post(call(1)).json(result(1))
    assert "initialize-not-first" not in stdio_conversation.get_findings()


def test_request_before_initialize_result_is_reported(stdio_conversation):
    stdio_conversation.stdin(initialize(), call(1)).stdout(initialized()).stdin(INITIALIZED_NOTIFICATION).stdout(
        result(1)
    )
    assert stdio_conversation.get_findings() == {"request-before-initialize-result": "client"}


def test_request_during_sessionless_handshake_is_not_reported():
    conversation = Conversation(session=None)
    initialize_response = conversation.post(initialize(), INITIALIZE_HEADERS)
    conversation.post(call(7), connection="other").json(result(7))
    conversation.wait(0.1)
    initialize_response.json(initialized())
    conversation.post(INITIALIZED_NOTIFICATION).status(202)
    assert conversation.get_findings() == {}


def test_initialized_before_end_of_json_body_is_legal():
    conversation = Conversation()
    initialize_response = conversation.post(initialize(), INITIALIZE_HEADERS).head(
        200, SESSION_HEADERS | {"content-type": "application/json"}
    )
    initialize_response.send(encode(initialized()))
    conversation.post(INITIALIZED_NOTIFICATION).status(202)
    conversation.wait(0.1)
    initialize_response.end()
    assert conversation.get_findings() == {}


def test_initialized_before_initialize_result_is_reported(stdio_conversation):
    stdio_conversation.stdin(initialize(), INITIALIZED_NOTIFICATION).stdout(initialized())
    assert stdio_conversation.get_findings() == {"initialized-missing": "client"}


@pytest.mark.parametrize(("is_initialized_late", "expected"), [(False, {"initialized-missing": "client"}), (True, {})])
def test_call_is_reported_only_if_initialized_never_arrives(is_initialized_late, expected):
    conversation = Conversation()
    conversation.post(initialize(), INITIALIZE_HEADERS).json(initialized(), headers=SESSION_HEADERS)
    conversation.post(call(1)).json(result(1))
    if is_initialized_late:
        conversation.post(INITIALIZED_NOTIFICATION).status(202)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("message", "expected"), [(ROOTS_REQUEST, {"server-request-before-initialized": "server"}), (PING, {}), (LOG, {})]
)
def test_server_request_other_than_ping_before_initialized_is_reported(stdio_conversation, message, expected):
    conversation = Conversation()
    conversation.post(initialize(), INITIALIZE_HEADERS).json(initialized(), headers=SESSION_HEADERS)
    conversation.get().stream(event(message))
    conversation.wait(0.1).post(INITIALIZED_NOTIFICATION).status(202)
    stdio_conversation.stdin(initialize()).stdout(initialized(), message).stdin(INITIALIZED_NOTIFICATION)
    assert conversation.get_findings() == stdio_conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("status", "response", "severity"),
    [
        (200, error(0, -32603, "database is down"), "error"),
        (400, error(None, -32600, "Server already initialized"), "error"),
        (500, b"oops", "error"),
        (200, error(0, -32602, "Unsupported protocol version", data={"supported": ["2024-11-05"]}), "advice"),
        (400, error(0, -32022, data={"supported": [STATELESS_REVISION], "requested": "2025-11-25"}), None),
        (400, b"not here", None),
        (405, b"", None),
        (403, error(0, -32000), None),
    ],
)
def test_severity_of_initialize_rejection_depends_on_cause(status, response, severity):
    conversation = Conversation()
    conversation.post(initialize(), INITIALIZE_HEADERS).json(response, status)
    assert get_severities(conversation) == ({"initialize-rejected": severity} if severity else {})


def test_rejection_of_second_initialize_is_legal(stdio_conversation):
    stdio_conversation.stdin(initialize()).stdout(initialized()).stdin(
        INITIALIZED_NOTIFICATION, initialize(id=1)
    ).stdout(error(1, -32600))
    assert stdio_conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("version", "should_continue", "expected"),
    [
        ("2099-01-01", True, {"unsupported-version-continued": "client"}),
        ("2099-01-01", False, {}),
        ("2025-06-18", True, {}),
    ],
)
def test_continuing_with_unknown_rewritten_version_is_reported(version, should_continue, expected):
    conversation = Conversation()
    initialize_response = conversation.post(initialize(), INITIALIZE_HEADERS).fault("rewrite", "alters")
    for view, response in ((SENT, initialized()), (DELIVERED, initialized(version))):
        initialize_response.head(200, SESSION_HEADERS | {"content-type": "application/json"}, view).send(
            encode(response), view=view
        ).end(view=view)
    if should_continue:
        conversation.post(INITIALIZED_NOTIFICATION, {"mcp-protocol-version": version}).status(
            400 if version > "2030" else 202
        )
    conversation.delete({"mcp-protocol-version": version}).status(400 if version > "2030" else 200)
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("version", "expected"), [("1.0", {"unsupported-version-continued": "client"}), ("2027-06-01", {})]
)
def test_continuing_with_server_version_that_is_not_date_is_reported(stdio_conversation, version, expected):
    stdio_conversation.stdin(initialize()).stdout(initialized(version)).stdin(INITIALIZED_NOTIFICATION)
    assert {rule: party for rule, party in stdio_conversation.get_findings().items() if party == "client"} == expected


@pytest.mark.parametrize(("revision", "severity"), [("2025-11-25", "error"), ("2025-03-26", "warning")])
@pytest.mark.parametrize("message", [request(1, "prompts/list"), request(1, "resources/subscribe", uri="a:b")])
def test_request_for_undeclared_capability_has_severity_of_revision(revision, severity, message):
    conversation = Conversation(revision).handshake(server={"resources": {"subscribe": False}})
    conversation.post(message).json(error(1, -32601))
    assert get_severities(conversation) == {"capability-not-negotiated": severity}


@pytest.mark.parametrize("message", [ROOTS_REQUEST, notification("tools/list_changed")])
def test_server_use_of_undeclared_capability_is_reported(message):
    conversation = Conversation().handshake(client={})
    conversation.get().stream(event(message))
    assert conversation.get_findings() == {"capability-not-negotiated": "server"}


def test_completion_in_2024_declared_flag_and_unobserved_handshake_are_legal():
    conversation = Conversation("2024-11-05").handshake(server={"tools": {"listChanged": True}})
    completion_request = request(
        1, "completion/complete", ref={"type": "ref/prompt", "name": "p"}, argument={"name": "a", "value": ""}
    )
    conversation.post(completion_request).json(result(1, {"completion": {"values": ["x"]}}))
    conversation.get().stream(event(notification("tools/list_changed")))
    conversation.add_client().post(request(1, "prompts/list")).json(result(1, {"prompts": [{"name": "p"}]}))
    assert conversation.get_findings() == {}


def test_log_message_without_logging_capability_is_reported():
    conversation = Conversation().handshake(server={})
    conversation.get().stream(event(LOG))
    assert conversation.get_findings() == {"capability-undeclared": "server"}


@pytest.mark.parametrize(("declared", "expected"), [("prompts", {"capability-undeclared": "server"}), ("tools", {})])
def test_stateless_server_must_declare_served_tools(declared, expected):
    conversation = start_discovered_conversation(**{declared: {}})
    conversation.post(to_stateless(call(1))).json(to_stateless(result(1, TEXT)))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(("action", "expected"), [("accept", {"capability-undeclared": "client"}), ("decline", {})])
def test_stateless_client_input_without_capability_is_reported(action, expected):
    conversation = Conversation(STATELESS_REVISION)
    retry = request(1, "tools/call", name="work", inputResponses={"q": {"action": action}})
    conversation.post(to_stateless(retry, {})).json(to_stateless(result(1)))
    assert conversation.get_findings() == expected


def test_method_not_found_for_declared_capability_is_reported():
    handshake_conversation, stateless_conversation = (
        Conversation().handshake(),
        start_discovered_conversation(prompts={}),
    )
    handshake_conversation.post(request(1, "prompts/list")).json(error(1, -32601))
    stateless_conversation.post(to_stateless(request(1, "prompts/list"))).json(error(1, -32601), 404)
    assert get_severities(handshake_conversation) == {"declared-capability-unimplemented": "advice"}
    assert get_severities(stateless_conversation) == {"declared-capability-unimplemented": "error"}


def test_missing_templates_method_and_internal_error_are_legal():
    conversation = Conversation().handshake()
    conversation.post(request(1, "resources/templates/list")).json(error(1, -32601))
    conversation.post(request(2, "prompts/list")).json(error(2, -32603))
    assert conversation.get_findings() == {}


@pytest.mark.parametrize(
    ("revision", "expected"), [("2025-03-26", {"method-not-in-revision": "server"}), ("2025-06-18", {})]
)
def test_method_from_later_revision_is_reported(revision, expected):
    conversation = Conversation(revision).handshake()
    conversation.get().stream(event(FORM))
    assert conversation.get_findings() == expected


@pytest.mark.parametrize(
    ("response", "is_violation"),
    [(error(1, -32601), True), (result(1, {"pong": True}), True), (None, True), (result(1, {"_meta": {}}), False)],
)
def test_ping_without_empty_result_is_reported(stdio_conversation, response, is_violation):
    stdio_conversation.stdin(initialize()).stdout(initialized()).stdin(INITIALIZED_NOTIFICATION).stdout(PING)
    if response:
        stdio_conversation.stdin(response)
    assert stdio_conversation.wait(200).get_findings() == ({"ping-reply-wrong": "client"} if is_violation else {})


def test_ping_rejected_with_404_is_legal():
    conversation = Conversation().handshake()
    conversation.post(PING).json(error(1, -32001), 404)
    assert conversation.wait(200).get_findings() == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The sampling capability is required", {}),
        ("Client must support elicitation", {}),
        ("Capability negotiation failed", {}),
        ('Unrecognized field "form" in ClientCapabilities', {"initialize-rejected": "server"}),
        ("A database connection is required", {"initialize-rejected": "server"}),
    ],
)
def test_initialize_error_is_legal_only_for_missing_capability(stdio_conversation, text, expected):
    assert (
        stdio_conversation.stdin(initialize(capabilities={})).stdout(error(0, -32602, text)).get_findings() == expected
    )


def test_late_initialized_notification_withdraws_finding(stdio_conversation):
    stdio_conversation.stdin(initialize()).stdout(initialized()).stdin(call(1)).stdout(result(1)).wait(5)
    assert [finding.rule.id for finding in stdio_conversation.audit.findings.get_active_findings()] == [
        "initialized-missing"
    ]
    assert stdio_conversation.stdin(INITIALIZED_NOTIFICATION).get_findings() == {}


def test_undeclared_capability_links_to_feature_page(stdio_conversation):
    stdio_conversation.stdin(initialize()).stdout(initialized(capabilities={})).stdin(INITIALIZED_NOTIFICATION).stdout(
        LOG
    )
    [finding] = stdio_conversation.stop()
    assert finding.spec.endswith("/2025-11-25/server/utilities/logging#capabilities")
