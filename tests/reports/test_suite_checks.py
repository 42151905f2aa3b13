"""Under the conformance suite's IDs, checks.json has the suite's statuses."""

import json

import pytest

from mcp_audit.audit.conformance.table import CHECKS_BY_RULE, SUITE_CHECKS
from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.formats.checks import render_report
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.model import Report
from mcp_audit.rules.registry import load_built_in_rules
from support.conversation import (
    PEER,
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    initialize,
    initialized,
    notification,
    prime,
    progress,
    request,
    result,
    to_stateless,
)

META = "io.modelcontextprotocol/"
CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
RESUME_CHECK = "server-sse-disconnect-resume"


class CheckedConversation(Conversation):
    def __init__(self, revision="2025-11-25", **options):
        super().__init__(revision, **options)
        self.reporter = Reporter(self.audit, Settings())

    def build_report(self):
        self.stop()
        report = self.reporter.build_report()
        assert self.reporter._suite_evaluator._results.by_id.keys() <= SUITE_CHECKS.keys()
        return report

    def get_statuses(self):
        return get_statuses(self.build_report())


def get_statuses(report):
    return {check["id"]: check["status"] for check in json.loads(render_report(report))}


def start_session(**options):
    return CheckedConversation(**options).handshake()


def start_polling(**options):
    conversation = start_session(**options)
    conversation.post(call(1)).stream(prime("a0", 500)).end()
    return conversation


def start_stateless():
    conversation = CheckedConversation(STATELESS_REVISION)
    discovery = {
        "supportedVersions": [STATELESS_REVISION],
        "capabilities": {"tools": {}, "resources": {}},
    } | CACHE_HINTS
    conversation.post(to_stateless(request(0, "server/discover"))).json(to_stateless(result(0, discovery)))
    return conversation


def make_tool(name="work", **properties):
    return {"name": name, "description": "d", "inputSchema": {"type": "object", "properties": properties}}


def list_stateless_tools(conversation, *tools):
    conversation.post(to_stateless(request(1, "tools/list"))).json(
        to_stateless(result(1, {"tools": list(tools)} | CACHE_HINTS))
    )
    return conversation


def test_table_names_only_existing_rules_and_no_id_collides_with_rule():
    assert CHECKS_BY_RULE.keys() <= load_built_in_rules().rules.keys()
    assert SUITE_CHECKS.keys().isdisjoint(load_built_in_rules().rules)
    assert all(check.observer or check.criteria for check in SUITE_CHECKS.values())


def test_without_traffic_every_check_is_skipped_and_has_required_fields():
    checks = json.loads(render_report(CheckedConversation().build_report()))
    assert {check["status"] for check in checks} == {"SKIPPED"}
    assert all(check.keys() >= {"id", "name", "description", "status", "timestamp"} for check in checks)


@pytest.mark.parametrize(
    ("send_response", "expected"),
    [
        (lambda response: response.stream(event(result(1), id="a1")).end(), "SUCCESS"),
        (lambda response: response.stream().end(), "WARNING"),
        (lambda response: response.stream().conversation.wait(6), "WARNING"),
        (
            lambda response: response.stream().conversation.wait(6) and response.send(event(result(1), id="a1")),
            "WARNING",
        ),
        (lambda response: response.stream(), "SKIPPED"),
        (lambda response: response.status(400), "WARNING"),
        (lambda response: response.status(405), "INFO"),
        (lambda response: response.injected(404), "SKIPPED"),
    ],
)
def test_resume_succeeds_only_if_it_delivers_result_in_time(send_response, expected):
    conversation = start_polling()
    send_response(conversation.wait(0.5).get("a0"))
    assert conversation.get_statuses()[RESUME_CHECK] == expected


@pytest.mark.parametrize(
    ("delay", "expected"), [(0.4, "FAILURE"), (0.46, "SUCCESS"), (0.69, "SUCCESS"), (0.72, "WARNING"), (1.1, "FAILURE")]
)
def test_reconnect_delay_is_compared_with_suite_thresholds(delay, expected):
    conversation = start_polling()
    conversation.wait(delay).get("a0").stream(event(result(1), id="a1")).end()
    statuses = conversation.get_statuses()
    assert statuses["client-sse-retry-timing"] == expected
    assert statuses["client-sse-graceful-reconnect"] == statuses["client-sse-last-event-id"] == "SUCCESS"


@pytest.mark.parametrize(
    ("continue_traffic", "expected"),
    [
        (lambda conversation: conversation.wait(15).post(call(2)).json(result(2)), ("FAILURE", "SKIPPED")),
        (lambda conversation: conversation.delete().status(200), ("FAILURE", "SKIPPED")),
        (lambda conversation: conversation.wait(1), ("SKIPPED", "SKIPPED")),
        (lambda conversation: conversation.wait(30).get("a0"), ("SUCCESS", "SUCCESS")),
        (lambda conversation: conversation.wait(0.5).get(), ("SUCCESS", "WARNING")),
    ],
)
def test_reconnect_fails_only_after_deadline_or_session_end(continue_traffic, expected):
    conversation = start_polling()
    continue_traffic(conversation)
    statuses = conversation.get_statuses()
    assert (statuses["client-sse-graceful-reconnect"], statuses["client-sse-last-event-id"]) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"ignore": frozenset({"retry-ignored"})}, "SKIPPED"), ({"severities": {"retry-ignored": "advice"}}, "FAILURE")],
)
def test_rule_settings_do_not_turn_failure_into_success(options, expected):
    conversation = start_polling(**options)
    conversation.get("a0").stream(event(result(1), id="a1")).end()
    conversation.post(call(2)).stream(prime("b0", 500)).end()
    conversation.wait(0.5).get("b0").stream(event(result(2), id="b1")).end()
    assert conversation.get_statuses()["client-sse-retry-timing"] == expected


def test_retry_field_of_stream_closed_early_takes_precedence_in_merged_report():
    completed = start_session()
    completed.post(call(1)).stream(prime("a0"), event(result(1), id="a1")).end()
    reports = [completed.build_report(), start_polling().build_report()]
    assert get_statuses(reports[0])["server-sse-retry-field"] == "WARNING"
    assert get_statuses(merge_reports(reports))["server-sse-retry-field"] == "SUCCESS"


def test_aborted_stream_is_failure_alone_and_warning_beside_functional_stream():
    aborted = start_session()
    aborted.post(call(1)).stream().end(clean=False)
    report = aborted.build_report()
    assert get_statuses(report)["server-sse-streams-functional"] == "FAILURE"
    assert get_statuses(report)["server-sse-polling-error"] == "FAILURE"
    assert (
        get_statuses(merge_reports([report, start_polling().build_report()]))["server-sse-streams-functional"]
        == "WARNING"
    )


def test_injected_cut_is_not_server_failure():
    conversation = start_session()
    conversation.post(call(1)).stream().cut()
    assert "FAILURE" not in conversation.get_statuses().values()


def test_json_report_keeps_statuses_and_loads_without_them():
    report = start_polling().build_report()
    assert get_statuses(Report.model_validate_json(report.model_dump_json())) == get_statuses(report)
    older_report = Report.model_validate_json(report.model_dump_json(exclude={"suite_checks"}))
    assert get_statuses(older_report)["server-initialize"] == "SKIPPED"
    assert {rule.rule: rule.conformance for rule in report.rules}["resume-refused"] == [RESUME_CHECK]


def test_braces_count_as_priming_for_suite_but_not_for_rule():
    conversation = start_session()
    conversation.post(call(1)).stream(event({}, id="a0"), event(result(1), id="a1")).end()
    statuses = conversation.get_statuses()
    assert (statuses["server-sse-priming-event"], statuses["priming-event-missing"]) == ("SUCCESS", "WARNING")


@pytest.mark.parametrize(("status", "expected"), [(200, "SUCCESS"), (409, "FAILURE"), (401, "SKIPPED")])
def test_concurrent_post_succeeds_only_with_2xx(status, expected):
    conversation = start_session()
    conversation.post(call(1)).stream(prime("a0", 500))
    conversation.post(call(2)).json(result(2) if status == 200 else {}, status)
    assert conversation.get_statuses()["server-accepts-multiple-post-streams"] == expected


@pytest.mark.parametrize(
    ("delete_status", "next_status", "expected"),
    [
        (200, 404, ("SUCCESS", "SUCCESS")),
        (200, 400, ("SUCCESS", "FAILURE")),
        (404, 404, ("SUCCESS", "SUCCESS")),
        (404, 200, ("WARNING", "SKIPPED")),
        (405, 200, ("SKIPPED", "SKIPPED")),
        (500, 200, ("WARNING", "SKIPPED")),
    ],
)
def test_delete_and_next_request_decide_termination_checks(delete_status, next_status, expected):
    conversation = start_session()
    conversation.delete().status(delete_status)
    conversation.post(call(1)).json(result(1) if next_status == 200 else {}, next_status)
    statuses = conversation.get_statuses()
    assert (statuses["server-session-delete-accepted"], statuses["server-session-terminated-returns-404"]) == expected


@pytest.mark.parametrize(("status", "expected"), [(200, "SUCCESS"), (400, "FAILURE")])
def test_initialized_notification_succeeds_with_any_2xx(status, expected):
    conversation = CheckedConversation()
    conversation.post(initialize(), {"mcp-session-id": None}).json(
        initialized(), headers={"mcp-session-id": conversation.session}
    )
    conversation.post(notification("initialized")).status(status)
    statuses = conversation.get_statuses()
    assert statuses["server-session-initialized-accepted"] == expected
    assert statuses["server-initialize"] == statuses["mcp-client-initialization"] == "SUCCESS"


def test_missing_session_id_is_info_and_warning_for_polling():
    statuses = start_session(session=None).get_statuses()
    assert (statuses["server-session-id-visible-ascii"], statuses["server-sse-polling-session"]) == ("INFO", "WARNING")


@pytest.mark.parametrize(
    ("origin", "status", "check_id", "expected"),
    [
        ("http://evil.example.com", 400, "localhost-host-rebinding-rejected", "SUCCESS"),
        ("http://evil.example.com", 200, "localhost-host-rebinding-rejected", "FAILURE"),
        ("http://localhost:1", 200, "localhost-host-valid-accepted", "SUCCESS"),
        ("http://localhost:1", 403, "localhost-host-valid-accepted", "FAILURE"),
    ],
)
def test_origin_checks_follow_status_class(origin, status, check_id, expected):
    conversation = CheckedConversation(url="http://localhost:1/mcp", session=None)
    conversation.post(initialize(), {"origin": origin}).json(initialized() if status == 200 else {}, status)
    assert conversation.get_statuses()[check_id] == expected


@pytest.mark.parametrize(("attempt_count", "expected"), [(3, "SUCCESS"), (4, "FAILURE")])
def test_more_than_three_attempts_against_scope_challenge_fail(attempt_count, expected):
    conversation = start_session()
    for index in range(attempt_count):
        conversation.post(call(index + 1)).status(
            403, {"www-authenticate": 'Bearer error="insufficient_scope", scope="a"'}
        )
    assert conversation.get_statuses()["scope-retry-limit"] == expected


@pytest.mark.parametrize(
    ("method", "response", "check_id", "expected"),
    [
        ("ping", result(1, {}), "ping", "SUCCESS"),
        ("ping", result(1, {"ok": 1}), "ping", "FAILURE"),
        ("tools/list", result(1, {"tools": [make_tool()]}), "tools-list", "SUCCESS"),
        ("tools/list", result(1, {"tools": [make_tool()]}), "prompts-list", "SKIPPED"),
        ("tools/list", result(1, {"tools": [make_tool() | {"description": ""}]}), "tools-list", "FAILURE"),
        ("tools/list", result(1, {"tools": [make_tool("a b")]}), "tools-name-format", "WARNING"),
        ("tools/list", result(1, {"tools": [make_tool(), make_tool()]}), "tools-name-format", "SUCCESS"),
        ("tools/list", result(1, {"tools": []}), "tools-name-format", "INFO"),
        ("prompts/list", error(1, -32601), "prompts-list", "FAILURE"),
        ("resources/list", result(1, {"resources": [{"uri": "a:b"}]}), "wire-schema-valid", "FAILURE"),
        ("completion/complete", result(1, {"completion": {"values": []}}), "completion-complete", "SUCCESS"),
        ("tools/call", result(1, {"isError": True, "content": []}), "tools-call-error", "FAILURE"),
    ],
)
def test_response_decides_only_check_of_its_method(method, response, check_id, expected):
    conversation = start_session()
    conversation.post(request(1, method)).json(response)
    assert conversation.get_statuses()[check_id] == expected


@pytest.mark.parametrize(("values", "expected"), [((1, 1, 2), "SUCCESS"), ((2, 1, 3), "FAILURE"), ((1,), "SKIPPED")])
def test_progress_needs_three_values_that_do_not_decrease(values, expected):
    conversation = start_session()
    conversation.post(call(1, token="t")).stream(
        *(event(progress("t", value)) for value in values), event(result(1))
    ).end()
    assert conversation.get_statuses()["tools-call-with-progress"] == expected


def test_valid_stateless_traffic_has_no_failure_and_skips_handshake_checks():
    conversation = list_stateless_tools(start_stateless(), make_tool())
    conversation.post(to_stateless(call(2))).json(to_stateless(result(2)))
    statuses = conversation.get_statuses()
    assert set(statuses.values()) == {"SUCCESS", "SKIPPED", "INFO"}
    assert statuses["sep-2549-tools-list-caching-hints"] == statuses["sep-2575-server-implements-discover"] == "SUCCESS"
    assert statuses["sep-2243-client-includes-standard-headers"] == "SUCCESS"
    assert statuses["sep-2549-prompts-list-caching-hints"] == statuses["server-initialize"] == "SKIPPED"


def test_negative_ttl_fails_only_ttl_check():
    conversation = start_stateless()
    conversation.post(to_stateless(request(1, "tools/list"))).json(
        to_stateless(result(1, CACHE_HINTS | {"tools": [], "ttlMs": -1}))
    )
    statuses = conversation.get_statuses()
    assert statuses["sep-2549-ttl-non-negative"] == "FAILURE"
    assert statuses["sep-2549-tools-list-caching-hints"] == statuses["sep-2549-cache-scope-valid"] == "SUCCESS"


@pytest.mark.parametrize(
    ("message", "headers", "status", "response", "expected"),
    [
        (
            request(1, "tools/list"),
            {},
            200,
            error(1, -32602),
            {
                "sep-2575-request-meta-invalid-missing-meta": "SUCCESS",
                "sep-2575-request-meta-invalid-missing-protocol-version": "SKIPPED",
                "sep-2575-http-server-meta-invalid-400": "FAILURE",
                "sep-2575-client-populates-meta": "FAILURE",
            },
        ),
        (
            to_stateless(request(1, "tools/list")),
            {"mcp-method": "prompts/list"},
            400,
            error(1, -32600),
            {"sep-2243-server-reject-invalid-headers": "SUCCESS", "sep-2243-server-reject-error-code": "WARNING"},
        ),
        (
            to_stateless(request(1, "ping")),
            {},
            200,
            error(1, -32601),
            {
                "sep-2575-http-server-method-not-found-404-ping": "FAILURE",
                "sep-2575-http-server-method-not-found-404": "SKIPPED",
            },
        ),
        (
            to_stateless(request(1, "initialize")),
            {},
            404,
            error(1, -32601),
            {"sep-2575-http-server-method-not-found-404-initialize": "SUCCESS"},
        ),
        (
            to_stateless(request(1, "tools/list", _meta={META + "protocolVersion": "v9"})),
            {"mcp-protocol-version": "v9"},
            200,
            error(1, -32022, data={"supported": [STATELESS_REVISION], "requested": "v9"}),
            {
                "sep-2575-server-unsupported-version-error": "SUCCESS",
                "sep-2575-http-server-unsupported-version-400": "FAILURE",
                "sep-2575-client-retry-supported-version": "WARNING",
            },
        ),
        (
            to_stateless(request(1, "tools/list", _meta={META + "protocolVersion": "v9"})),
            {},
            400,
            error(None, -32020),
            {"sep-2575-http-server-header-mismatch-400": "SUCCESS", "sep-2575-http-server-error-jsonrpc-id": "FAILURE"},
        ),
        (
            to_stateless(call(1), {}),
            {},
            200,
            error(1, -32021, data={"requiredCapabilities": {"sampling": {}}}),
            {
                "sep-2575-server-rejects-undeclared-capability": "SUCCESS",
                "sep-2575-missing-capability-http-400": "FAILURE",
            },
        ),
        (
            to_stateless(request(1, "resources/read", uri="a:b")),
            {},
            200,
            error(1, -32002),
            {"sep-2164-error-code": "WARNING", "sep-2164-data-uri": "WARNING", "sep-2164-no-empty-contents": "SUCCESS"},
        ),
        (
            to_stateless(request(1, "prompts/list")),
            {},
            200,
            to_stateless(result(1, {"prompts": []})),
            {
                "sep-2575-server-declares-prompts-in-discover": "FAILURE",
                "sep-2549-prompts-list-caching-hints": "FAILURE",
            },
        ),
        (
            to_stateless(request(1, "tools/call", name="work", inputResponses={"a": 1})),
            {},
            200,
            to_stateless(result(1)),
            {"sep-2322-validate-input-responses": "WARNING", "sep-2322-error-on-protocol-error": "SKIPPED"},
        ),
    ],
)
def test_checks_that_share_rule_get_separate_statuses(message, headers, status, response, expected):
    conversation = start_stateless()
    conversation.post(message, headers).json(response, status)
    statuses = conversation.get_statuses()
    assert {check_id: statuses[check_id] for check_id in expected} == expected


@pytest.mark.parametrize(
    ("value", "header", "suffix", "expected"),
    [
        ("a", "a", "mirrors-designated-params", "SUCCESS"),
        ("a", None, "supports-custom-headers", "FAILURE"),
        (" a", "=?base64?IGE=?=", "base64-unsafe", "SUCCESS"),
        ("é", "é", "base64-unsafe", "FAILURE"),
        (None, "null", "omit-null", "FAILURE"),
        (1, "2", "encode-values", "FAILURE"),
    ],
)
def test_argument_type_selects_param_header_check(value, header, suffix, expected):
    conversation = list_stateless_tools(start_stateless(), make_tool(zone={"type": "string", "x-mcp-header": "Zone"}))
    conversation.post(to_stateless(call(2, zone=value)), {"mcp-param-zone": header}).json(to_stateless(result(2)))
    assert conversation.get_statuses()[f"sep-2243-client-{suffix}"] == expected


@pytest.mark.parametrize(("tool_name", "expected"), [("work", "SUCCESS"), ("invalid", "FAILURE")])
def test_invalid_annotation_decides_only_check_of_its_constraint(tool_name, expected):
    conversation = list_stateless_tools(
        start_stateless(), make_tool(), make_tool("invalid", a={"type": "string", "x-mcp-header": ""})
    )
    conversation.post(to_stateless(call(2, tool_name))).json(to_stateless(result(2)))
    statuses = conversation.get_statuses()
    assert statuses["sep-2243-x-mcp-header-not-empty"] == expected
    assert statuses["sep-2243-x-mcp-header-unique"] == "SKIPPED"


@pytest.mark.parametrize(("state", "expected"), [("s1", "SUCCESS"), ("s2", "FAILURE")])
def test_retry_must_echo_request_state(state, expected):
    conversation = start_stateless()
    interim = {"resultType": "input_required", "requestState": "s1", "inputRequests": {"a": {"method": "roots/list"}}}
    conversation.post(to_stateless(call(1))).json(to_stateless(result(1, interim)))
    retry = request(2, "tools/call", name="work", arguments={}, requestState=state, inputResponses={"a": {"roots": []}})
    conversation.post(to_stateless(retry)).json(to_stateless(result(2)))
    statuses = conversation.get_statuses()
    assert statuses["sep-2322-client-request-state-echoed"] == expected
    assert statuses["sep-2322-list-roots-incomplete"] == "SUCCESS"
    assert statuses["sep-2322-client-no-state-omitted"] == statuses["sep-2322-sampling-incomplete"] == "SKIPPED"


def test_missing_client_info_does_not_affect_server_info_check():
    conversation = start_stateless()
    message = to_stateless(call(1))
    assert message["params"]["_meta"].pop(META + "clientInfo") == PEER
    conversation.post(message).json(to_stateless(result(1)))
    statuses = conversation.get_statuses()
    assert statuses["sep-2575-client-sends-client-info"] == "WARNING"
    assert statuses["sep-2575-server-identifies-in-result-meta"] == "SUCCESS"
    assert statuses["sep-2575-request-meta-client-info-optional"] == "SUCCESS"


@pytest.mark.parametrize(("is_stateless_server", "expected"), [(True, "SUCCESS"), (False, "SKIPPED")])
def test_rejected_meta_counts_only_for_known_stateless_server(is_stateless_server, expected):
    conversation = CheckedConversation(STATELESS_REVISION)
    conversation.post(request(0, "server/discover")).json(error(0, -32602), 400)
    if is_stateless_server:
        list_stateless_tools(conversation)
    assert conversation.get_statuses()["sep-2575-request-meta-invalid-missing-meta"] == expected
