"""Operations on the tasks of 2025-11-25 and of the tasks extension."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from mcp_audit.observations.types import Party
from mcp_audit.protocol.revisions import METHODS, V2025_11, V2026_07
from mcp_audit.rules import MUST, OK, SHOULD, Call, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.probing import intents
from mcp_audit.rules.probing.features import make_not_found_pattern
from mcp_audit.rules.probing.response_checks import (
    error_message_matches,
    get_error_code,
    make_response_violation,
    response_rule,
)
from mcp_audit.rules.stateless.extensions import TASK_METHODS, TASKS_SPEC, is_extension_request
from mcp_audit.wire.error_codes import INVALID_PARAMS, METHOD_NOT_FOUND
from mcp_audit.wire.jsonrpc import ERROR, RESULT, Envelope, get_object_at, make_id_key

_TERMINAL_STATUSES = ("completed", "failed", "cancelled")
_UNCANCELLED_STATUSES = ("working", "input_required", "completed", "failed")
_NO_SUCH_TASK = make_not_found_pattern("task")
_MAX_TRACKED_TASKS = 20


@dataclass(slots=True)
class _Task:
    first_observed_at: float  # when tasks/get first returned it
    ended_at: float | None = None
    next_cursor_key: Hashable | None = None  # the next page's cursor, while a listing has not yet included the task
    unlisted_at: float | None = None  # when a complete listing ended without the task


@dataclass(slots=True)
class _Tasks:
    """State of a session: the most recent tasks that tasks/get returned, by requesting party and task ID."""

    by_key: dict[tuple[Party, Hashable], _Task] = field(default_factory=dict)


def _get_task(call: Call) -> _Task | None:
    return call.exchange.session.state(_Tasks).by_key.get((call.sender, make_id_key(call.request.params.get("taskId"))))


@track(on.message(kind=RESULT, method=("tasks/get", "tasks/cancel")), revisions=[V2025_11])
def _track_task(message: Message) -> None:
    if (call := message.call) is None or not message.session.has_single_client:
        return
    by_key = message.session.state(_Tasks).by_key
    task = by_key.setdefault((call.sender, make_id_key(call.request.params.get("taskId"))), _Task(message.t))
    if task.ended_at is None and message.result.get("status") in _TERMINAL_STATUSES:
        task.ended_at = message.t
    if len(by_key) > _MAX_TRACKED_TASKS:
        del by_key[next(iter(by_key))]


@track(on.message(kind=RESULT, method="tasks/list"), revisions=[V2025_11])
def _track_task_listing(message: Message) -> None:
    call, page = message.call, message.result.get("tasks")
    if call is None or type(page) is not list:
        return
    listed_keys = {make_id_key(get_object_at(item).get("taskId")) for item in page}
    cursor, next_cursor = call.request.params.get("cursor"), message.result.get("nextCursor")
    for (caller, key), task in message.session.state(_Tasks).by_key.items():
        if caller != call.sender:
            continue
        if key in listed_keys:
            task.next_cursor_key = task.unlisted_at = None
        elif task.first_observed_at < call.request.t if cursor is None else task.next_cursor_key == make_id_key(cursor):
            task.next_cursor_key = None if next_cursor is None else make_id_key(next_cursor)
            if next_cursor is None:
                task.unlisted_at = message.t


@rule(
    "task-missing-from-list",
    MUST,
    None,
    on.message(kind=RESULT, method="tasks/get"),
    revisions=[V2025_11],
    spec="2025-11-25/basic/utilities/tasks#task-listing",
)
def check_task_missing_from_list(message: Message) -> Verdict:
    """A task that tasks/get returns is also in tasks/list.

    Why: A client that has lost a task's ID can find the task only through the list.

    Fix: Serve both methods from one store, with the same access control.

    Legal: A task that began or expired during the listing, and pages that were not read.
    """
    if message.call is None or (task := _get_task(message.call)) is None:
        return None
    if task.unlisted_at is None:
        return OK if task.first_observed_at < message.t else None
    if message.call.request.t < task.unlisted_at:
        return None
    task.unlisted_at = None
    name = show(message.call.request.params.get("taskId"))
    return Violation(f"tasks/get returned the task {name} before and after a complete tasks/list that lacks it.")


def _check_extension_response(call: Call, response: Envelope) -> Verdict:
    """In the tasks extension, -32602 for an unknown task is a MUST for tasks/get and a SHOULD for the other methods."""
    if (
        call.method not in TASK_METHODS
        or not is_extension_request(call.request)
        or not error_message_matches(response, _NO_SUCH_TASK)
    ):
        return None
    if get_error_code(response) == INVALID_PARAMS:
        return OK
    spec = f"{TASKS_SPEC}#protocol-errors"
    violation = make_response_violation(
        f"{call.method} for an unknown task", call, response, "error -32602", call.method, spec
    )
    violation.severity = MUST if call.method == "tasks/get" else SHOULD
    return violation


@response_rule(
    "task-operation-wrong-reply",
    MUST,
    None,
    method=("tasks/get", "tasks/result", "tasks/cancel", "tasks/list", on.OTHER),
    revisions=[V2025_11, V2026_07],
    spec="2025-11-25/basic/utilities/tasks#protocol-errors",
)
def check_task_operation_wrong_reply(call: Call, response: Envelope) -> Verdict:
    """An unknown task, an invalid cursor and cancelling a finished task get error -32602; other cancels take effect.

    Why: The caller would keep polling a nonexistent task, or assume that it stopped one that is still running.

    Fix: Look the task up first. Set its status to `cancelled` before you respond to tasks/cancel.

    Legal: -32601 for an operation that was not declared, and -32602 for a task that finished while the cancel was in
    flight. In the tasks extension of 2026-07-28, tasks/cancel only acknowledges the request, whatever the status.
    """
    if response.kind not in (RESULT, ERROR) or get_error_code(response) == METHOD_NOT_FOUND:
        return None
    if call.exchange.is_stateless:
        return _check_extension_response(call, response)
    if call.method not in METHODS:
        return None
    task = _get_task(call) if call.method == "tasks/cancel" else None
    # tasks/result forwards the error of the task's own request, whatever its message.
    if call.exchange.request.intent == intents.UNKNOWN_NAME or (
        call.method != "tasks/result" and error_message_matches(response, _NO_SUCH_TASK)
    ):
        invalid_input = "a made-up cursor" if call.method == "tasks/list" else "an unknown task"
    elif task is not None and task.ended_at is not None and task.ended_at < call.request.t:
        invalid_input = "a finished task"
    elif call.method == "tasks/cancel" and (status := response.result.get("status")) in _UNCANCELLED_STATUSES:
        text = f'tasks/cancel succeeded with the status {show(status)}; expected "cancelled" or error -32602.'
        return Violation(text, call.exchange, spec="2025-11-25/basic/utilities/tasks#task-cancellation")
    else:
        return None
    if get_error_code(response) == INVALID_PARAMS:
        return OK
    return make_response_violation(
        f"{call.method} for {invalid_input}", call, response, "error -32602", group=invalid_input
    )
