"""`--grep`: finds text in the messages and labels of a call."""

import json
import re
from weakref import WeakSet

from mcp_audit.audit.call_summary import CallSummary
from mcp_audit.audit.engine import Audit
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord
from mcp_audit.protocol.model import Call, Message

_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def get_message_text(message: Message) -> str:
    """Return the unmasked JSON of `message`, without the other messages of its batch."""
    text = message.raw.decode(errors="replace")
    return json.dumps(message.value, ensure_ascii=False) if text.lstrip().startswith("[") else text


class TextSearch:
    """Ignores case and JSON escapes. Create it before `audit` gets its first observation."""

    def __init__(self, audit: Audit, text: str) -> None:
        self._text = text.casefold()
        self._calls_with_matching_progress: WeakSet[Call] = WeakSet()
        audit.add_listener(on.message(method="notifications/progress"), self._search_progress)

    def matches_call(self, summary: CallSummary, record: CallRecord) -> bool:
        call = record.call
        labels = summary.id, summary.server, summary.session, summary.client, summary.address, summary.credential
        return (
            self._matches_message(call.request)
            or (record.response is not None and self._matches_message(record.response))
            or (summary.status == "http-error" and self._matches_text(call.exchange.body.decode(errors="replace")))
            or call in self._calls_with_matching_progress
            or self._text in "\n".join(labels).casefold()
        )

    def _search_progress(self, message: Message) -> None:
        if message.call is not None and self._matches_message(message):
            self._calls_with_matching_progress.add(message.call)

    def _matches_message(self, message: Message) -> bool:
        return self._matches_text(get_message_text(message))

    def _matches_text(self, text: str) -> bool:
        return self._text in text.casefold() or (
            "\\" in text and self._text in _JSON_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text).casefold()
        )
