"""The state of each task. In 2025-11-25 either party may run tasks; in the tasks extension, only the server."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mcp_audit.protocol.revisions import V2025_11, V2026_07
from mcp_audit.rules import SERVER, Call, Message, Rule, Verdict, on, track
from mcp_audit.rules.features.catalog import Listing
from mcp_audit.rules.features.inputs import ELICITATION, SAMPLING, filter_objects
from mcp_audit.rules.jsonrpc.history import PEER
from mcp_audit.rules.preconditions import applies_only_if
from mcp_audit.rules.rule import Check
from mcp_audit.rules.traits import MessageTrait
from mcp_audit.wire.jsonrpc import REQUEST, RESULT, JsonObject, get_object_at, make_id_key

TASK_REVISIONS = (V2025_11,)
TASK_AUGMENTABLE_METHODS = ("tools/call", SAMPLING, ELICITATION)
TERMINAL_STATUSES = ("completed", "failed", "cancelled")
ACTIVE_STATUSES = ("working", "input_required")
TASK_STATUS_METHOD = "notifications/tasks/status"


@dataclass(slots=True)
class Task:
    method: str | None = None  # of the request that created the task, if observed
    tool: str | None = None
    created_at: float = 0.0  # when that request was sent
    creation_count: int = 0  # the number of requests that returned this task ID
    terminal_status: str | None = None  # the first terminal status
    terminal_at: float = 0.0
    terminal_timestamp: str = ""  # its lastUpdatedAt
    result_at: float | None = None  # when tasks/result was answered
    poll_interval_seconds: float | None = None  # the latest pollInterval
    polled_at: float | None = None  # None if an immediate poll is justified
    early_poll_count: int = 0  # consecutive polls that were too early


def get_task(message: Message, task_id: Any) -> Task | None:
    """Return the task `task_id` of the party that sent this result or notification, or that receives this request."""
    # Without sessions, a task ID is unique within its server, so it does not matter which client uses it.
    if type(task_id) is not str or not (message.session.has_single_client or message.exchange.is_stateless):
        return None
    owner = PEER[message.sender] if message.kind == REQUEST else message.sender
    key: Hashable = "task", message.session.serial_number, owner, make_id_key(task_id)
    task: Task | None = message.exchange.context.rule_cache.get_and_touch(key)
    if task is None:
        message.exchange.context.rule_cache.put(key, task := Task())
    return task


def get_requested_task(result: Message) -> Task | None:
    """Return the task that the request of `result` identifies, or None."""
    return get_task(result, result.call.request.params.get("taskId")) if result.call else None


def find_task_origin(result: Message) -> tuple[str | None, str | None]:
    """Return the method and tool name that created the task in a tasks/result or tasks/get `result`.

    The tool is None if the tool list has changed since the task was created.
    """
    task = get_requested_task(result)
    if task is None or task.creation_count != 1:
        return None, None
    return task.method, task.tool if result.session.state(Listing).changed_at <= task.created_at else None


def get_task_states(message: Message) -> list[JsonObject]:
    """Return the task states in `message`."""
    if message.method == TASK_STATUS_METHOD:
        return [message.params]
    return filter_objects(message.result.get("tasks")) if message.method == "tasks/list" else [message.result]


def record_poll_interval(task: Task, state: JsonObject) -> None:
    interval = state.get("pollInterval")
    if type(interval) is int or type(interval) is float:
        task.poll_interval_seconds = max(-1e308, min(interval, 1e308)) / 1000
    else:
        task.poll_interval_seconds = None


@track(on.message(kind=RESULT, method=TASK_AUGMENTABLE_METHODS), revisions=TASK_REVISIONS)
@applies_only_if(MessageTrait.TASK)
def _track_task_creation(message: Message) -> None:
    if "task" not in message.result or message.call is None or message.is_duplicate:
        return
    if "task" in message.call.request.params:
        _record_task(message, message.call, get_object_at(message.result, "task"))


@track(on.message(sender=SERVER, kind=RESULT, method="tools/call"), revisions=[V2026_07])
@applies_only_if(MessageTrait.NOT_COMPLETE)
def _track_extension_task(message: Message) -> None:
    if message.result.get("resultType") == "task" and message.call is not None and not message.is_duplicate:
        _record_task(message, message.call, message.result)


def _record_task(message: Message, call: Call, state: JsonObject) -> None:
    if (task := get_task(message, state.get("taskId"))) is None:
        return
    name = call.request.params.get("name")
    task.method, task.creation_count, task.created_at = message.method, task.creation_count + 1, call.request.t
    task.tool = name if type(name) is str and len(name) <= 256 else None
    record_poll_interval(task, state)
    if message.session.has_single_client:
        message.exchange.context.rule_cache.put(
            ("task created", message.session.serial_number, call.sender, call.key), message.t
        )


def get_tool_result(message: Message) -> JsonObject:
    """Return the tool result in `message`. In the tasks extension, a tasks/get result nests it."""
    return get_object_at(message.result, "result") if message.method == "tasks/get" else message.result


def also_in_completed_tasks(rule: Rule) -> Rule:
    """Extend `rule`, which checks tool results, to completed tasks of the tasks extension."""
    check_result = rule.checks[0].function

    def check_task(message: Message) -> Verdict:
        completed = message.result.get("status") == "completed" and get_tool_result(message)
        return check_result(message) if completed else None

    hook = on.message(sender=SERVER, kind=RESULT, method="tasks/get")
    rule.checks.append(Check(hook, check_task, (V2026_07,), rule.transports, rule))
    return rule


def get_task_creation_time(message: Message, request_id: Any) -> float | None:
    """Return the time at which the sender's request `request_id` returned a task, or None."""
    key = "task created", message.session.serial_number, message.sender, make_id_key(request_id)
    created_at: float | None = message.exchange.context.rule_cache.get(key)
    return created_at
