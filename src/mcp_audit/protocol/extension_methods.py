"""Methods and error codes of the official extensions: tasks (SEP-2663) and events (SEP-3415)."""

from typing import Final

EVENTS_STREAM: Final = "events/stream"
EVENTS_ERROR_CODES: Final = range(-32027, -32022)

# Requests that stay open until one side ends them. Their notifications carry the request's ID as `subscriptionId`.
SUBSCRIPTION_METHODS: Final = frozenset({"subscriptions/listen", EVENTS_STREAM})


def is_extension_notification(method: str) -> bool:
    return method == "notifications/tasks" or method.startswith("notifications/events/")
