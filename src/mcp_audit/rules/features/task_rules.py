"""Rules for tasks in 2025-11-25: creation, status transitions, results and polling."""

from mcp_audit.observations.types import Party
from mcp_audit.protocol.revisions import META_PREFIX, V2026_07
from mcp_audit.rules import CLIENT, MUST, OK, SERVER, SHOULD, Message, Verdict, Violation, on, rule, show, track
from mcp_audit.rules.combinators import add_hook, get_worst_verdict
from mcp_audit.rules.features.catalog import find_tool
from mcp_audit.rules.features.inputs import ELICITATION, SAMPLING
from mcp_audit.rules.features.polling import judge_poll
from mcp_audit.rules.features.tasks import (
    ACTIVE_STATUSES,
    TASK_AUGMENTABLE_METHODS,
    TASK_REVISIONS,
    TASK_STATUS_METHOD,
    TERMINAL_STATUSES,
    get_requested_task,
    get_task,
    get_task_creation_time,
    get_task_states,
    record_poll_interval,
)
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.stateless.extensions import TASKS_SPEC
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import NOTIFICATION, REQUEST, RESULT, JsonObject, get_object_at

_SPEC = "2025-11-25/basic/utilities/tasks"
_RELATED_TASK_KEY = META_PREFIX + "related-task"


def _declares_tasks(message: Message, party: Party) -> bool | None:
    """Return whether `party` declared tasks for `message.method`, or None if its capabilities were not observed."""
    capabilities = message.session.capabilities.get(party)
    feature, _, operation = message.method.partition("/")
    return None if capabilities is None else operation in get_object_at(capabilities, "tasks", "requests", feature)


def _get_task_support(request: Message) -> object:
    tool = find_tool(request.exchange, request.params.get("name"))
    return None if tool is None else get_object_at(tool, "execution").get("taskSupport", "forbidden")


@rule(
    "task-support-ignored",
    MUST,
    None,
    on.message(sender=CLIENT, kind=REQUEST, method="tools/call"),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#tool-level-negotiation",
)
@applies_only_if(MessageTrait.TASK, MessageTrait.TASKS_DECLARED)
def check_task_support_ignored(message: Message) -> Verdict:
    """A tool is called as a task only if the server and the tool offer that, and always if the tool requires it.

    Why: The server rejects the call, or responds in a form that the client does not expect.

    Fix: Check `tasks.requests.tools.call` and the tool's `execution.taskSupport`. A server rejects a plain call of a
    tool that requires a task, with -32601.

    Legal: Either kind of call where taskSupport is "optional", and a rejection with -32600.
    """
    is_task_call = type(message.params.get("task")) is dict
    if not is_task_call and "tasks" not in message.session.capabilities.get(SERVER, ()):
        return None
    is_declared, name = _declares_tasks(message, SERVER), message.params.get("name")
    if is_task_call and is_declared is False:
        return Violation(
            f"{show(name)} was called as a task, but the server did not declare tasks for tools/call.",
            fix="Omit `task` unless the server declares `tasks.requests.tools.call`.",
        )
    support = _get_task_support(message) if is_declared else None
    if support == ("forbidden" if is_task_call else "required"):
        description = "as a task" if is_task_call else "without a task"
        return Violation(
            f"{show(name)} was called {description}, although its taskSupport is {show(support)}.",
            fix="Send or omit `task` as the tool's `execution.taskSupport` requires.",
        )
    return OK if is_task_call and support else None


@check_task_support_ignored.register_check(on.message(sender=SERVER, kind=RESULT, method="tools/call"))
@applies_only_if(MessageTrait.EARLIER_VIOLATION)
def _check_required_task_enforced(message: Message) -> Verdict:
    call = message.call
    if call is None or "task-support-ignored" not in call.exchange.violated_rule_ids or "task" in call.request.params:
        return None
    description = "an isError result" if message.result.get("isError") else "a result"
    return Violation(
        f"A plain call of a tool that requires a task got {description}, not error -32601.",
        call,
        fix="Reject a plain call of such a tool with error -32601.",
    )


@rule(
    "task-creation-invalid",
    MUST,
    None,
    on.message(kind=RESULT, method=TASK_AUGMENTABLE_METHODS),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#task-status-lifecycle",
    unless=["response-duplicated"],
)
@applies_only_if(MessageTrait.TASK)
def check_task_creation_invalid(message: Message) -> Verdict:
    """A request for a task is answered with a new task that is working, or without a task if tasks were not declared.

    Why: The caller parses the response according to the declared capabilities, then tracks the task by its ID.

    Fix: Return a task with a unique taskId and the status "working", even if the work is already done.

    Legal: Rejecting the request, and a plain result from a tool that does not offer tasks.
    """
    call, result = message.call, message.result
    if call is None or "task" not in call.request.params or type(call.request.params["task"]) is not dict:
        return None
    is_declared, state = _declares_tasks(message, message.sender), get_object_at(result, "task")
    if not state:
        is_task_expected = is_declared and (
            message.sender == CLIENT or _get_task_support(call.request) in ("optional", "required")
        )
        if not is_task_expected or result.get("isError"):
            return None
        text = f"{message.method} was accepted as a task, but its result contains no task."
        return Violation(text, call, spec=f"{_SPEC}#result-retrieval")
    if is_declared is False and "content" not in result:
        text = f"{message.method} was answered with a task, although tasks were not declared for it."
        return Violation(text, call, spec=f"{_SPEC}#task-support-and-handling")
    if (task := get_task(message, state.get("taskId"))) is not None and task.creation_count > 1:
        return Violation(
            f"The task ID {show(state['taskId'])} was issued twice.",
            call,
            spec=f"{_SPEC}#task-id-requirements",
            fix="Generate a unique taskId for each task.",
        )
    if state.get("status") in (*TERMINAL_STATUSES, "input_required"):
        return Violation(
            f'A new task has the status {show(state["status"])}, not "working".',
            call,
            fix='Return the status "working", even if the work is already done.',
        )
    return OK


def _check_terminal_status(message: Message, state: JsonObject) -> Verdict:
    task, status = get_task(message, state.get("taskId")), state.get("status")
    if task is None or task.creation_count > 1 or status not in (*TERMINAL_STATUSES, *ACTIVE_STATUSES):
        return None
    timestamp = str(state.get("lastUpdatedAt"))[:40]
    if task.terminal_status is None:
        if status in TERMINAL_STATUSES:
            task.terminal_status, task.terminal_at, task.terminal_timestamp = status, message.t, timestamp
        return None
    if status == task.terminal_status:
        return OK
    if message.call is not None:
        is_later = message.call.request.t > task.terminal_at and message.session.is_timed
    else:  # a notification may have been delayed, so compare lastUpdatedAt if both have the same format
        is_later = len(timestamp) == len(task.terminal_timestamp) and timestamp > task.terminal_timestamp
    if not is_later:
        return None
    return Violation(f"The task {show(state['taskId'])} was {task.terminal_status}, and is now {status}.")


@add_hook(on.message(kind=NOTIFICATION, method=TASK_STATUS_METHOD))
@rule(
    "task-left-terminal-state",
    MUST,
    None,
    on.message(kind=RESULT, method=("tasks/get", "tasks/list", "tasks/cancel")),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#task-status-lifecycle",
)
def check_task_left_terminal_state(message: Message) -> Verdict:
    """A task that is completed, failed or cancelled keeps that status.

    Why: The caller stops polling at a terminal status, and acts on it.

    Fix: Reject every change of a terminal status, especially when cancelled work runs to completion.

    Legal: An older status in a poll that overlapped the change, or in a notification that was delayed.
    """
    return get_worst_verdict([_check_terminal_status(message, state) for state in get_task_states(message)])


@track(on.message(kind=RESULT, method="tasks/result"), revisions=TASK_REVISIONS)
def _track_task_result(message: Message) -> None:
    if (task := get_requested_task(message)) is not None and task.result_at is None:
        task.result_at = message.t


@rule(
    "task-result-early",
    MUST,
    None,
    on.message(kind=RESULT, method="tasks/get"),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#result-retrieval",
    unless=["task-left-terminal-state"],
    timed=True,
)
def check_task_result_early(message: Message) -> Verdict:
    """tasks/result is answered only once the task has ended.

    Why: The caller treats the response as the final outcome.

    Fix: Hold the response until the status is terminal, and store that status before sending it.

    Legal: A poll that was sent before the result arrived.
    """
    task, status = get_requested_task(message), message.result.get("status")
    if task is None or task.result_at is None or message.call is None or message.call.request.t <= task.result_at:
        return None
    if status in ACTIVE_STATUSES and task.creation_count <= 1:
        return Violation(f"A task is still {status} after tasks/result has returned its result.", message.call)
    return OK


@rule(
    "related-task-meta-missing",
    MUST,
    None,
    on.message(kind=RESULT, method="tasks/result"),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#related-task-metadata",
)
def check_related_task_meta_missing(message: Message) -> Verdict:
    """A task's result, its requests for input and the results of those name the task in `_meta`.

    Why: Nothing else in such a message says which task it belongs to.

    Fix: Add `io.modelcontextprotocol/related-task` with the taskId.

    Legal: Errors, and the results of tasks/get, tasks/list and tasks/cancel.
    """
    if message.call is None or type(expected_id := message.call.request.params.get("taskId")) is not str:
        return None
    actual_id = get_object_at(message.meta, _RELATED_TASK_KEY).get("taskId")
    if actual_id == expected_id:
        return OK
    description = f"has no {_RELATED_TASK_KEY}" if actual_id is None else f"names the task {show(actual_id)}"
    return Violation(f"The result of the task {show(expected_id)} {description}.", message.call)


@check_related_task_meta_missing.register_check(on.message(sender=SERVER, kind=REQUEST, method=(ELICITATION, SAMPLING)))
def _check_input_request(message: Message) -> Verdict:
    """A request on the stream of tasks/result belongs to a task, unless another call could have caused it."""
    stream = message.exchange.stream
    if stream is None or stream.method != "tasks/result":
        return None
    if _RELATED_TASK_KEY in message.meta:
        return OK
    if any(call.sender == CLIENT and not call.method.startswith("tasks/") for call in message.session.calls.values()):
        return None
    return Violation(f"{message.method} on the stream of tasks/result has no {_RELATED_TASK_KEY}.", group="request")


@check_related_task_meta_missing.register_check(on.message(sender=CLIENT, kind=RESULT, method=(ELICITATION, SAMPLING)))
def _check_input_result(message: Message) -> Verdict:
    if message.call is None or not message.session.has_single_client or "task" in message.result:
        return None
    if type(task_id := get_object_at(message.call.request.meta, _RELATED_TASK_KEY).get("taskId")) is not str:
        return None
    if get_object_at(message.meta, _RELATED_TASK_KEY).get("taskId") == task_id:
        return OK
    text = f"The result of {message.method} for the task {show(task_id)} does not name it in {_RELATED_TASK_KEY}."
    return Violation(text, message.call, group="input result")


@rule(
    "task-cancelled-by-notification",
    MUST,
    None,
    on.message(kind=NOTIFICATION, method="notifications/cancelled"),
    revisions=(*TASK_REVISIONS, V2026_07),
    spec="2025-11-25/basic/utilities/cancellation#behavior-requirements",
    timed=True,
)
def check_task_cancelled_by_notification(message: Message) -> Verdict:
    """A task is cancelled with tasks/cancel, not with a notification.

    Why: The request that created the task is already answered, so the notification is ignored and the task keeps
    running.

    Fix: Send tasks/cancel with the taskId.

    Legal: Cancelling a pending tasks/get or tasks/result, or a request whose task has not yet been delivered to the
    caller.
    """
    request_id = message.params.get("requestId")
    created_at = get_task_creation_time(message, request_id)
    if created_at is None or message.t - created_at <= message.exchange.context.deadlines.race:
        return None
    if message.exchange.is_stateless and message.call is not None:  # 2026-07-28 lets a later request reuse the ID
        return None
    return Violation(
        f"A notification cancels the request {show(request_id)}, which has become a task.",
        spec=f"{TASKS_SPEC}#task-cancellation" if message.exchange.is_stateless else "",
    )


@track(on.message(kind=RESULT, method="tasks/get"), revisions=TASK_REVISIONS)
def _track_poll_result(message: Message) -> None:
    if (task := get_requested_task(message)) is not None:
        record_poll_interval(task, message.result)
        if message.result.get("status") != "working":
            task.polled_at = None


@track(on.message(kind=NOTIFICATION, method=TASK_STATUS_METHOD), revisions=TASK_REVISIONS)
def _track_status_notification(message: Message) -> None:
    if (task := get_task(message, message.params.get("taskId"))) is not None:
        task.polled_at = None


@rule(
    "task-poll-too-fast",
    SHOULD,
    None,
    on.message(kind=REQUEST, method="tasks/get"),
    revisions=TASK_REVISIONS,
    spec=f"{_SPEC}#getting-tasks",
)
def check_task_poll_too_fast(message: Message) -> Verdict:
    """A task is polled no faster than its pollInterval.

    Why: The interval is how the peer limits its load. It may throttle a caller that ignores it.

    Fix: Wait for pollInterval milliseconds between polls.

    Legal: A poll after a status notification or after input, and fewer than three polls in a row at twice the rate.
    """
    return judge_poll(get_task(message, message.params.get("taskId")), message.t, "pollInterval")
