"""The checks of the official conformance suite that traffic can decide, and what decides each.

The criteria are those of https://github.com/modelcontextprotocol/conformance, version 0.2.0. The upper limits of
client-sse-retry-timing are those of its earlier versions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from mcp_audit.audit.conformance.results import FAILURE, SKIPPED, SUCCESS, WARNING, CheckStatus
from mcp_audit.protocol.model import Call
from mcp_audit.protocol.revisions import META_PREFIX


@dataclass(frozen=True, slots=True)
class RuleCriterion:
    """A violation of `rule` gives `status`, if `condition` is None or true of its subject."""

    rule: str
    status: CheckStatus = FAILURE
    condition: Callable[[Any], object] | None = None
    success_on_pass: bool = False  # a pass of `rule` also meets the suite's criterion for SUCCESS


@dataclass(frozen=True, slots=True)
class SuiteCheck:
    """`observer` names the module whose observers record statuses for it. `related_rules` do not affect its status."""

    id: str
    description: str
    observer: str | None
    related_rules: tuple[str, ...]
    criteria: tuple[RuleCriterion, ...]

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys([*(criterion.rule for criterion in self.criteria), *self.related_rules]))


def _define_checks(observer: str | None, *sources: str | RuleCriterion, checks: dict[str, str]) -> list[SuiteCheck]:
    """Build a SuiteCheck for each ID and description in `checks`. A string in `sources` is a related rule ID."""
    related_rules = tuple(source for source in sources if isinstance(source, str))
    criteria = tuple(source for source in sources if isinstance(source, RuleCriterion))
    return [SuiteCheck(check_id, text, observer, related_rules, criteria) for check_id, text in checks.items()]


def _mirror_rule(rule: str, status: CheckStatus = FAILURE) -> RuleCriterion:
    """Return the criterion for a `rule` that is equivalent to the suite's check."""
    return RuleCriterion(rule, status, success_on_pass=True)


def _has_subscription_id(message: Any) -> bool:
    return message.meta.get(META_PREFIX + "subscriptionId") is not None


def _match_stateless_method(method: str) -> Callable[[Any], bool]:
    return lambda message: message.exchange.is_stateless and message.method == method


OPTIONAL_CAPABILITIES: Final = {
    name: f"sep-2575-client-declares-{name}-capability" for name in ("roots", "sampling", "elicitation")
}
REMOVED_METHOD_CHECKS: Final = {
    method: f"sep-2575-http-server-method-not-found-404-{method.lower().replace('/', '-')}"
    for method in ("initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
}

_CHECKS = [
    *_define_checks(
        "streams",
        "priming-event-missing",
        checks={"server-sse-priming-event": "A POST stream begins with an event ID and empty data."},
    ),
    *_define_checks(
        "streams", "retry-field-missing", checks={"server-sse-retry-field": "A tools/call stream has a `retry` field."}
    ),
    *_define_checks(
        "streams",
        "resume-refused",
        "resumed-response-missing",
        checks={"server-sse-disconnect-resume": "A resume delivers the call's result within 5 s."},
    ),
    *_define_checks(
        "streams",
        "valid-request-rejected",
        checks={
            "server-sse-post-request": "tools/call gets no HTTP error.",
            "server-sse-test-reconnection-tool": "The server implements the tool test_reconnection.",
        },
    ),
    *_define_checks(
        "streams",
        "request-reply-wrong-type",
        checks={
            "server-sse-content-type": "tools/call gets an event stream.",
            "server-sse-polling-stream": "An event stream has a body.",
        },
    ),
    *_define_checks(
        "streams",
        "sse-stream-broken",
        checks={
            "server-sse-streams-functional": "POST streams are readable up to their first event.",
            "server-sse-polling-error": "The server does not abort the connection of a tools/call.",
        },
    ),
    *_define_checks(
        "streams",
        "concurrent-posts-rejected",
        checks={
            "server-accepts-multiple-post-streams": "Concurrent POSTs get 2xx.",
            "server-sse-multiple-streams-error": "The server does not abort a concurrent POST.",
        },
    ),
    *_define_checks(
        "reconnects",
        RuleCriterion("retry-ignored"),
        "reconnect-late",
        checks={"client-sse-retry-timing": "The client reconnects from 50 ms before to 200 ms after `retry`."},
    ),
    *_define_checks(
        "reconnects",
        "reconnect-missing",
        checks={"client-sse-graceful-reconnect": "The client sends a GET after the server closes a stream."},
    ),
    *_define_checks(
        "reconnects",
        RuleCriterion("last-event-id-missing", WARNING),
        checks={"client-sse-last-event-id": "A reconnect has Last-Event-ID."},
    ),
    *_define_checks(
        "sessions",
        "params-schema-invalid",
        checks={"mcp-client-initialization": "initialize has a supported version and a complete clientInfo."},
    ),
    *_define_checks(
        "sessions",
        RuleCriterion("initialize-rejected"),
        RuleCriterion("result-schema-invalid", FAILURE, lambda message: message.method == "initialize"),
        checks={"server-initialize": "initialize gets a valid result."},
    ),
    *_define_checks(
        "sessions",
        _mirror_rule("session-id-invalid-chars"),
        checks={"server-session-id-visible-ascii": "A session ID has only visible ASCII characters."},
    ),
    *_define_checks(
        "sessions",
        "session-id-not-issued",
        checks={
            "server-sse-polling-session": "The server issues a session ID for polling.",
            "server-sse-multiple-streams-session": "The server issues a session ID for concurrent streams.",
        },
    ),
    *_define_checks(
        "sessions",
        "notification-status-not-202",
        "valid-request-rejected",
        checks={"server-session-initialized-accepted": "notifications/initialized gets 2xx."},
    ),
    *_define_checks(
        "sessions",
        "delete-status-unexpected",
        checks={"server-session-delete-accepted": "DELETE terminates the session."},
    ),
    *_define_checks(
        "sessions",
        "terminated-session-served",
        "terminated-session-wrong-status",
        checks={"server-session-terminated-returns-404": "A request in a terminated session gets 404."},
    ),
    *_define_checks(
        "sessions",
        RuleCriterion("origin-not-validated"),
        RuleCriterion("origin-rejection-not-403", FAILURE, lambda exchange: exchange.status >= 500),
        checks={"localhost-host-rebinding-rejected": "A local server rejects a foreign Origin with 4xx."},
    ),
    *_define_checks(
        "sessions",
        "valid-request-rejected",
        checks={"localhost-host-valid-accepted": "A local server accepts its own Origin."},
    ),
    *_define_checks(
        "sessions",
        "auth-retry-unbounded",
        checks={"scope-retry-limit": "The client makes at most 3 attempts against one scope challenge."},
    ),
    *_define_checks(
        None,
        RuleCriterion("message-not-json"),
        RuleCriterion("envelope-invalid"),
        RuleCriterion("request-id-invalid"),
        RuleCriterion("batch-not-allowed"),
        RuleCriterion("request-meta-missing"),
        RuleCriterion("result-type-invalid", FAILURE, lambda message: "resultType" not in message.result),
        RuleCriterion(
            "cache-hints-invalid", FAILURE, lambda message: not {"ttlMs", "cacheScope"} <= message.result.keys()
        ),
        _mirror_rule("params-schema-invalid"),
        _mirror_rule("result-schema-invalid"),
        checks={"wire-schema-valid": "Every message is valid against the schema of its revision."},
    ),
    *_define_checks(
        "methods",
        RuleCriterion(
            "ping-reply-wrong", FAILURE, lambda subject: isinstance(subject, Call) and subject.sender == "client"
        ),
        checks={"ping": "ping gets an empty result."},
    ),
    *_define_checks(
        "methods",
        "declared-capability-unimplemented",
        "result-schema-invalid",
        checks={
            "tools-list": "Each listed tool has a name, a description and an inputSchema.",
            "prompts-list": "Each listed prompt has a name and a description.",
            "resources-list": "Each listed resource has a URI and a name.",
            "resources-subscribe": "resources/subscribe gets a result.",
            "resources-unsubscribe": "resources/unsubscribe gets a result.",
            "logging-set-level": "logging/setLevel gets an empty result.",
            "completion-complete": "completion/complete gets an array of values.",
        },
    ),
    *_define_checks(
        "methods", "tool-name-invalid", checks={"tools-name-format": "Tool names have 1 to 128 permitted characters."}
    ),
    *_define_checks(
        "methods",
        RuleCriterion("tool-error-as-protocol-error"),
        checks={"tools-call-error": "A tool error is a result with isError and text."},
    ),
    *_define_checks(
        "methods",
        "progress-not-increasing",
        checks={"tools-call-with-progress": "A tool sends 3 progress values that do not decrease."},
    ),
    *_define_checks(
        "methods",
        "resource-not-found-wrong-error",
        checks={
            "sep-2164-error-code": "A missing resource gets error -32602.",
            "sep-2164-no-empty-contents": "A missing resource does not get empty contents.",
        },
    ),
    *_define_checks(
        "methods",
        "resource-not-found-uri-missing",
        checks={"sep-2164-data-uri": "The error for a missing resource has data.uri."},
    ),
    *_define_checks(
        "methods",
        "cache-hints-invalid",
        checks={
            "sep-2549-tools-list-caching-hints": "tools/list has ttlMs and cacheScope.",
            "sep-2549-prompts-list-caching-hints": "prompts/list has ttlMs and cacheScope.",
            "sep-2549-resources-list-caching-hints": "resources/list has ttlMs and cacheScope.",
            "sep-2549-resources-templates-list-caching-hints": "resources/templates/list has ttlMs and cacheScope.",
            "sep-2549-resources-read-caching-hints": "resources/read has ttlMs and cacheScope.",
            "sep-2549-ttl-non-negative": "ttlMs is a non-negative integer.",
            "sep-2549-cache-scope-valid": "cacheScope is public or private.",
        },
    ),
    *_define_checks(
        "stateless",
        "request-meta-missing",
        checks={"sep-2575-client-populates-meta": "_meta has protocolVersion and clientCapabilities."},
    ),
    *_define_checks(
        "stateless",
        "peer-info-missing",
        checks={
            "sep-2575-client-sends-client-info": "A request has clientInfo in _meta.",
            "sep-2575-server-identifies-in-result-meta": "The server/discover result has serverInfo in _meta.",
        },
    ),
    *_define_checks(
        "stateless",
        "version-header-missing",
        checks={"sep-2575-http-client-sends-version-header": "A request has MCP-Protocol-Version."},
    ),
    *_define_checks(
        "stateless",
        "version-header-mismatch",
        checks={"sep-2575-http-version-header-matches-meta": "MCP-Protocol-Version equals the version in _meta."},
    ),
    *_define_checks(
        "stateless",
        "params-schema-invalid",
        checks={check_id: f"The {name} capability is an object." for name, check_id in OPTIONAL_CAPABILITIES.items()},
    ),
    *_define_checks(
        "stateless",
        _mirror_rule("version-retry-wrong", WARNING),
        checks={
            "sep-2575-client-retry-supported-version": "After error -32022 the client retries with a supported version."
        },
    ),
    *_define_checks(
        "stateless",
        "invalid-meta-not-rejected",
        checks={
            "sep-2575-request-meta-invalid-missing-meta": "A request without _meta gets error -32602.",
            "sep-2575-request-meta-invalid-missing-protocol-version": (
                "A request without protocolVersion gets error -32602."
            ),
            "sep-2575-request-meta-invalid-missing-client-capabilities": (
                "A request without clientCapabilities gets error -32602."
            ),
            "sep-2575-http-server-meta-invalid-400": "A request with incomplete _meta gets HTTP 400.",
        },
    ),
    *_define_checks(
        "stateless",
        "valid-request-rejected",
        checks={"sep-2575-request-meta-client-info-optional": "A request without clientInfo gets a result."},
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("discover-unimplemented"),
        checks={"sep-2575-server-implements-discover": "server/discover returns versions and capabilities."},
    ),
    *_define_checks(
        "stateless",
        "capability-undeclared",
        checks={"sep-2575-server-declares-prompts-in-discover": "A server that handles prompts/list declares prompts."},
    ),
    *_define_checks(
        "stateless",
        "capability-undeclared",
        "declared-capability-unimplemented",
        checks={
            "sep-2575-discover-capabilities-match-handlers": (
                "tools/list is implemented if and only if tools is declared."
            ),
        },
    ),
    *_define_checks(
        "stateless",
        "unsupported-version-error-wrong",
        checks={
            "sep-2575-server-unsupported-version-error": (
                "A version error has the supported and the requested versions."
            ),
            "sep-2575-http-server-unsupported-version-400": "An unsupported version gets HTTP 400.",
        },
    ),
    *_define_checks(
        "stateless",
        RuleCriterion(
            "missing-capability-error-wrong",
            FAILURE,
            lambda subject: (
                subject.exchange.error.get("code") != -32021 and getattr(subject, "error", {}).get("code") != -32021
            ),
        ),
        checks={
            "sep-2575-server-rejects-undeclared-capability": "A missing capability gets error -32021 that names it.",
            "sep-2575-missing-capability-http-400": "Error -32021 comes with HTTP 400.",
        },
    ),
    *_define_checks(
        "stateless",
        "unknown-method-not-404",
        checks={"sep-2575-http-server-method-not-found-404": "An unknown method gets HTTP 404 and error -32601."}
        | {check_id: f"{method} gets HTTP 404 and error -32601." for method, check_id in REMOVED_METHOD_CHECKS.items()},
    ),
    *_define_checks(
        "stateless",
        RuleCriterion(
            "error-id-missing", FAILURE, lambda message: message.exchange.is_stateless and message.sender == "server"
        ),
        checks={"sep-2575-http-server-error-jsonrpc-id": "An error response has the request's id."},
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("server-sent-request"),
        checks={"sep-2575-http-server-no-independent-requests-on-stream": "A response stream carries no requests."},
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("log-not-requested"),
        checks={"sep-2575-server-no-log-without-loglevel": "A request without logLevel gets no log messages."},
    ),
    *_define_checks(
        None,
        _mirror_rule("subscription-ack-not-first"),
        checks={"sep-2575-server-sends-subscription-ack": "A subscription begins with its acknowledgement."},
    ),
    *_define_checks(
        None,
        RuleCriterion("subscription-id-wrong", SUCCESS, _has_subscription_id, success_on_pass=True),
        RuleCriterion(
            "subscription-id-wrong",
            FAILURE,
            lambda message: message.kind == "notification" and not _has_subscription_id(message),
        ),
        checks={"sep-2575-server-tags-subscription-id": "A subscription's notifications have a subscriptionId."},
    ),
    *_define_checks(
        None,
        _mirror_rule("subscription-filter-violated"),
        checks={
            "sep-2575-server-honors-notification-filter": "A subscription carries only the requested notifications."
        },
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("list-change-unannounced", WARNING, _match_stateless_method("tools/list")),
        checks={
            "sep-2575-server-sends-tools-list-changed-on-subscription": (
                "A change of the tool list is sent to subscribers."
            ),
        },
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("list-change-unannounced", WARNING, _match_stateless_method("prompts/list")),
        checks={
            "sep-2575-server-sends-prompts-list-changed-on-subscription": (
                "A change of the prompt list is sent to subscribers."
            ),
        },
    ),
    *_define_checks(
        "stateless",
        RuleCriterion("input-required-on-wrong-method"),
        checks={"sep-2322-not-on-unsupported-requests": "List methods do not get input_required."},
    ),
    *_define_checks(
        None,
        _mirror_rule("routing-header-wrong"),
        checks={"sep-2243-client-includes-standard-headers": "Mcp-Method and Mcp-Name match the body."},
    ),
    *_define_checks(
        "headers",
        "header-mismatch-not-rejected",
        checks={
            "sep-2575-http-server-header-mismatch-400": "A mismatched version header gets HTTP 400 and error -32020.",
            "sep-2243-server-reject-invalid-headers": "An invalid Mcp-Method or Mcp-Name gets HTTP 400.",
            "sep-2243-server-reject-error-code": "An invalid Mcp-Method or Mcp-Name gets error -32020.",
            "sep-2243-server-validate-param-match": "A missing or mismatched Mcp-Param gets HTTP 400.",
            "sep-2243-server-reject-invalid-param-chars": "Invalid Base64 in Mcp-Param gets HTTP 400.",
            "sep-2243-server-reject-param-mismatch": "An invalid Mcp-Param gets error -32020.",
        },
    ),
    *_define_checks(
        "headers",
        "valid-header-rejected",
        checks={
            "sep-2243-header-name-case-insensitive": "Header names are accepted in any case.",
            "sep-2243-server-decode-base64": "Valid Base64 in Mcp-Param is accepted.",
        },
    ),
    *_define_checks(
        "headers",
        "param-header-wrong",
        checks={
            "sep-2243-client-supports-custom-headers": "The client sends Mcp-Param headers.",
            "sep-2243-client-mirrors-designated-params": "Only annotated parameters are mirrored, with their values.",
            "sep-2243-client-encode-values": "Integers and booleans are mirrored correctly.",
            "sep-2243-client-omit-null": "A null argument has no Mcp-Param header.",
        },
    ),
    *_define_checks(
        "headers",
        "header-value-unencoded",
        checks={"sep-2243-client-base64-unsafe": "Unsafe header values are encoded in Base64."},
    ),
    *_define_checks(
        None,
        RuleCriterion("invalid-header-tool-called", SKIPPED, success_on_pass=True),
        checks={"sep-2243-client-reject-invalid-tool": "An invalid tool does not prevent calls to valid tools."},
    ),
    *_define_checks(
        "headers",
        "invalid-header-tool-called",
        checks={
            "sep-2243-x-mcp-header-not-empty": "A tool with an empty x-mcp-header is not called.",
            "sep-2243-x-mcp-header-charset": "A tool whose x-mcp-header is not an HTTP token is not called.",
            "sep-2243-x-mcp-header-unique": "A tool with a duplicate x-mcp-header is not called.",
            "sep-2243-x-mcp-header-primitive-only": "A tool with x-mcp-header on an unsupported type is not called.",
        },
    ),
    *_define_checks(
        "input_requests",
        "input-required-malformed",
        checks={
            "sep-2322-elicitation-incomplete": "An input_required result requests elicitation.",
            "sep-2322-sampling-incomplete": "An input_required result requests sampling.",
            "sep-2322-list-roots-incomplete": "An input_required result requests roots.",
            "sep-2322-request-state-incomplete": (
                "An input_required result has inputRequests and a string requestState."
            ),
        },
    ),
    *_define_checks(
        "input_requests",
        "tampered-state-accepted",
        checks={"sep-2322-reject-tampered-state": "A modified requestState gets a JSON-RPC error."},
    ),
    *_define_checks(
        "input_requests",
        "input-responses-mishandled",
        checks={
            "sep-2322-ignore-unexpected-params": "Extra keys in inputResponses are ignored.",
            "sep-2322-missing-response-rerequests": "Missing input is requested again.",
            "sep-2322-validate-input-responses": "A malformed input response does not complete the call.",
            "sep-2322-error-on-protocol-error": "inputResponses that is not an object does not complete the call.",
        },
    ),
    *_define_checks(
        "input_requests",
        "request-state-not-echoed",
        checks={
            "sep-2322-client-request-state-echoed": "A retry has the requestState that the server returned.",
            "sep-2322-client-no-state-omitted": "A retry has no requestState if the server returned none.",
            "sep-2322-client-parallel-isolation": "A request does not have another request's requestState.",
        },
    ),
    *_define_checks(
        None,
        _mirror_rule("result-type-invalid"),
        checks={"sep-2322-result-type-included": "A result has a valid resultType."},
    ),
    *_define_checks(
        None,
        _mirror_rule("input-request-not-supported"),
        checks={"sep-2322-respect-client-capabilities": "Input is requested only for declared capabilities."},
    ),
    *_define_checks(
        None,
        _mirror_rule("absent-result-type-retried"),
        checks={"sep-2322-default-result-type-complete": "The client treats a result without resultType as complete."},
    ),
    *_define_checks(
        None,
        _mirror_rule("mrtr-retry-id-reused"),
        checks={"sep-2322-client-jsonrpc-id-different": "A retry has a new id."},
    ),
]
SUITE_CHECKS: Final = {check.id: check for check in _CHECKS}


def _index_checks_by_rule() -> dict[str, list[SuiteCheck]]:
    index: dict[str, list[SuiteCheck]] = {}
    for check in _CHECKS:
        for rule in check.rules:
            index.setdefault(rule, []).append(check)
    return index


CHECKS_BY_RULE: Final = _index_checks_by_rule()


def get_check_ids(rule_id: str) -> list[str]:
    return [check.id for check in CHECKS_BY_RULE.get(rule_id, ())]
