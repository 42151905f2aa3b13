"""The tasks extension of 2026-07-28: durability, the shape of a task, and polling."""

import math
import re
from dataclasses import dataclass
from typing import Any

from mcp_audit.protocol.revisions import V2026_07
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.features.listings import hash_credentials
from mcp_audit.rules.features.polling import judge_poll
from mcp_audit.rules.features.tasks import TERMINAL_STATUSES
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.stateless.extensions import TASKS_SPEC, is_extension_request
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.error_codes import INVALID_PARAMS, METHOD_NOT_FOUND
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT, JsonObject, get_object_at

_REVISIONS = (V2026_07,)
_POLL_RESULT_HOOK = on.message(sender=SERVER, kind=RESULT, method="tasks/get")
_REQUIRED_FIELDS = {"completed": "result", "failed": "error", "input_required": "inputRequests"}
_UNKNOWN_TASK_PATTERN = re.compile(r"not found|unknown task|no such task|does not exist", re.IGNORECASE)


@dataclass(slots=True)
class _ExtensionTask:
    requested_at: float  # the task was created no earlier
    ttl_seconds: float = 0.0
    poll_interval_seconds: float = 0.0
    polled_at: float | None = None  # None if an immediate poll is justified
    early_poll_count: int = 0  # consecutive
    may_be_deleted: bool = False  # it was cancelled, or its final state was retrieved


def _make_task_key(message: Message, task_id: str) -> tuple[object, ...]:
    """Include the credentials, because a server must hide a task from other callers."""
    return "extension task", message.exchange.server.id, hash_credentials(message.exchange), hash(task_id)


def _find_task(message: Message) -> _ExtensionTask | None:
    """Return the task that `message`, or the request that it responds to, names, if its creation was observed."""
    task_id = (message.call.request if message.call else message).params.get("taskId")
    cache = message.exchange.context.rule_cache
    return cache.get_and_touch(_make_task_key(message, task_id)) if type(task_id) is str else None


def _convert_to_seconds(milliseconds: Any) -> float:
    return max(0, min(milliseconds, 1e15)) / 1000 if type(milliseconds) in (int, float) else 0.0


def _update_task(task: _ExtensionTask, state: JsonObject) -> None:
    ttl_ms = state.get("ttlMs", 0)
    task.ttl_seconds = math.inf if ttl_ms is None else _convert_to_seconds(ttl_ms)
    task.poll_interval_seconds = _convert_to_seconds(state.get("pollIntervalMs"))


@track(on.message(sender=SERVER, kind=RESULT, method="tools/call"), revisions=_REVISIONS)
@applies_only_if(MessageTrait.NOT_COMPLETE)
def _track_creation(message: Message) -> None:
    result = message.result
    if result.get("resultType") == "task" and message.call and type(task_id := result.get("taskId")) is str:
        task = _ExtensionTask(message.call.request.t)
        _update_task(task, result)
        message.exchange.context.rule_cache.put(_make_task_key(message, task_id), task)


@track(_POLL_RESULT_HOOK, revisions=_REVISIONS)
def _track_poll_result(message: Message) -> None:
    if (task := _find_task(message)) is not None:
        _update_task(task, message.result)
        if message.result.get("status") in TERMINAL_STATUSES:
            task.may_be_deleted, task.polled_at = True, None


@track(on.message(kind=(REQUEST, NOTIFICATION), method=("tasks/cancel", on.OTHER)), revisions=_REVISIONS)
def _track_task_event(message: Message) -> None:
    if message.method in ("tasks/cancel", "tasks/update", "notifications/tasks") and (task := _find_task(message)):
        task.polled_at = None
        task.may_be_deleted |= message.method == "tasks/cancel"


@rule(
    "task-not-durable",
    MUST,
    SERVER,
    on.message(sender=SERVER, kind=ERROR, method="tasks/get"),
    revisions=_REVISIONS,
    spec=f"{TASKS_SPEC}#task-creation",
    unless=["routing-header-wrong", "request-meta-missing", "params-schema-invalid", "version-header-mismatch"],
)
def check_task_not_durable(message: Message) -> Verdict:
    """tasks/get finds a task from the moment that it is returned.

    Why: The client treats the task as lost, although it may be running.

    Fix: Store the task before returning it, in a store that all replicas share, or route by the Mcp-Name header.

    Legal: A task that has expired, was cancelled or was retrieved in a final state, and other credentials.
    """
    task, error = _find_task(message), message.error
    if task is None or task.may_be_deleted or message.call is None or not is_extension_request(message.call.request):
        return None
    age_seconds = message.t - task.requested_at
    is_unknown = error.get("code") == INVALID_PARAMS or _UNKNOWN_TASK_PATTERN.search(str(error.get("message"))[:500])
    if not is_unknown or error.get("code") == METHOD_NOT_FOUND or age_seconds >= task.ttl_seconds:
        return None
    return Violation(
        f"tasks/get failed with {show(error.get('message'))} for a task that the server returned {age_seconds:.1f} s "
        "earlier, within its ttlMs.",
        message.call,
    )


@check_task_not_durable.register_check(_POLL_RESULT_HOOK)
def _check_task_found(message: Message) -> Verdict:
    return OK if _find_task(message) else None


@rule(
    "task-failed-for-tool-error",
    MUST,
    SERVER,
    _POLL_RESULT_HOOK,
    revisions=_REVISIONS,
    spec=f"{TASKS_SPEC}#task-execution-errors",
)
def check_task_failed_for_tool_error(message: Message) -> Verdict:
    """A task whose tool result has `isError` is completed, not failed.

    Why: Clients treat a failed task as a protocol error, so the model never reads the tool's explanation.

    Fix: Use the status "completed", with the tool's result in `result`.

    Legal: A failed task with a JSON-RPC error.
    """
    state = message.result
    paths = ("result",), ("error",), ("error", "data")
    if not any(get_object_at(state, *path).get("isError") is True for path in paths):
        return None
    if state.get("status") == "failed":
        return Violation('A task has the status "failed" for a tool result with isError.', message.call)
    return OK


@rule(
    "task-shape-invalid",
    MUST,
    SERVER,
    _POLL_RESULT_HOOK,
    revisions=_REVISIONS,
    spec=f"{TASKS_SPEC}#task-polling",
    unless=["task-failed-for-tool-error", "result-type-invalid", "input-required-on-wrong-method"],
)
def check_task_shape_invalid(message: Message) -> Verdict:
    """A tasks/get result has the resultType "complete", and the `result`, `error` or `inputRequests` of its status.

    Why: The extension has no other way to retrieve them, so the client cannot finish the call.

    Fix: Include `result` in a completed task, `error` in a failed one, and `inputRequests` in one that needs input.

    Legal: A working or cancelled task, and the tasks of 2025-11-25.
    """
    if message.call is None or not is_extension_request(message.call.request):
        return None
    status, result_type = message.result.get("status"), message.result.get("resultType")
    if result_type != "complete":
        text = f'A tasks/get result has the resultType {show(result_type)}, not "complete".'
        return Violation(text, fix='Use the resultType "complete" for every status of the task.', group="resultType")
    field_name = _REQUIRED_FIELDS.get(status) if type(status) is str else None
    if field_name and type(message.result.get(field_name)) is not dict:
        return Violation(f"A task has the status {show(status)}, but no `{field_name}` object.", message.call)
    return OK


@rule(
    "task-ext-poll-too-fast",
    SHOULD,
    CLIENT,
    on.message(sender=CLIENT, kind=REQUEST, method="tasks/get"),
    revisions=_REVISIONS,
    spec=f"{TASKS_SPEC}#task-polling",
)
def check_task_ext_poll_too_fast(message: Message) -> Verdict:
    """A task of the tasks extension is polled no faster than its pollIntervalMs.

    Why: The server may throttle a client that ignores the interval.

    Fix: Wait for the latest pollIntervalMs between polls.

    Legal: A poll after a notification, an update or a cancellation, and fewer than three polls in a row at twice the
    rate.
    """
    return judge_poll(_find_task(message), message.t, "pollIntervalMs")
