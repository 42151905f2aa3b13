"""The masked, payload-free summary of a finished call. Every list of calls is made of these."""

from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import blake2s
from typing import Any

from msgspec import Struct

from mcp_audit.audit.engine import Audit
from mcp_audit.audit.evidence import find_exchange_secrets, get_session_label
from mcp_audit.observations.types import CLIENT, Party
from mcp_audit.privacy.credentials import find_header_spans, is_secret_header
from mcp_audit.privacy.masking import Masker
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.call_record import CallRecord, RecordStatus
from mcp_audit.protocol.model import Call
from mcp_audit.protocol.revisions import META_PREFIX, STDIO
from mcp_audit.rules.quoting import truncate_text
from mcp_audit.wire.headers import SESSION_ID_HEADER, Headers

SUBSCRIPTION_METHOD = "subscriptions/listen"  # stays open until the client ends it
_CLIENT_INFO_KEY = META_PREFIX + "clientInfo"
_MAX_CACHE_ENTRIES = 4096
_MAX_CACHED_CHARS = 4096
_MAX_MASKED_CHARS = 20_000
_MAX_LABEL_CHARS = 200


class CallSummary(Struct, gc=False):
    """Its text is masked and truncated, but not escaped."""

    id: str  # equal in a live run and in its recording, whichever other files are read with it
    started_at: float
    duration_seconds: float
    server: str
    sender: Party
    session: str  # as in a finding's evidence
    client: str  # the name and version in clientInfo, else the User-Agent, else empty
    address: str
    credential: str  # a pseudonym, or empty
    method: str
    tool: str | None
    status: RecordStatus
    is_failed: bool
    http_status: int | None  # set if `status` is "http-error"
    request_bytes: int
    response_bytes: int

    def to_json_object(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "time": datetime.fromtimestamp(self.started_at, UTC).isoformat(timespec="milliseconds"),
            "server": self.server,
            "sender": self.sender,
            "session": self.session,
            "client": self.client,
            "address": self.address,
            "credential": self.credential,
            "method": self.method,
            "tool": self.tool,
            "status": self.status,
            "failed": self.is_failed,
            "http_status": self.http_status,
            "duration_seconds": round(self.duration_seconds, 6),
            "request_bytes": self.request_bytes,
            "response_bytes": self.response_bytes,
        }


def is_failed_call(record: CallRecord) -> bool:
    """Return whether the caller got no successful result. A subscription normally ends without one."""
    return record.status != "result" and not (
        record.status in ("cancelled", "unanswered") and record.method == SUBSCRIPTION_METHOD
    )


def watch_calls(audit: Audit, on_call: Callable[[CallSummary, CallRecord], None]) -> None:
    """Call `on_call` with the summary and the unmasked record of each call that finishes in `audit`."""
    summarize_call = CallSummarizer(audit.masker).summarize_call
    audit.add_listener(on.call_finished(), lambda record: on_call(summarize_call(record), record))


def mask_label(text: str, exchange_secrets: list[str], masker: Masker) -> str:
    """Return `text`, a name from a call or its session, masked, truncated and encodable as UTF-8."""
    masked = masker.mask_text(text[:_MAX_MASKED_CHARS], exchange_secrets)
    return truncate_text(masked, _MAX_LABEL_CHARS).encode(errors="backslashreplace").decode()


class CallSummarizer:
    """Give it every CallRecord of an audit exactly once: calls that would share an ID are numbered in that order."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._labels: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._session_labels: dict[str | int, str] = {}
        self._pseudonyms: dict[int, str] = {}  # by the hash of a header
        self._credential_names: dict[tuple[str, ...], str] = {}
        self._id_counts: dict[str, int] = {}
        self._older_id_counts: dict[str, int] = {}

    def summarize_call(self, record: CallRecord) -> CallSummary:
        call = record.call
        message, exchange = call.request, call.exchange
        request, session = exchange.request, exchange.session
        headers = request.headers
        credential_name = "authorization" if "authorization" in headers else self._find_credential_name(headers)
        texts = session.server.url, _get_client_name(call), request.address, message.method, record.tool or ""
        server, client, address, method, tool = self._labels.get(texts) or self._mask_labels(texts, call)
        credential = credential_name and self._get_credential_pseudonym(credential_name, headers[credential_name])
        session_key = session.id or session.serial_number
        if (session_label := self._session_labels.get(session_key)) is None:
            session_label = _put_bounded(self._session_labels, session_key, get_session_label(session, self._masker))
        # `message.t` is the audit's clock, which other input files may have advanced beyond `request.t`.
        timestamp = request.t if message.sender == CLIENT and session.transport != STDIO else message.t
        return CallSummary(
            self._create_id(f"{round(timestamp * 1e6)} {message.sender} {message.id!a} {message.method!a}"),
            message.t,
            record.ended_at - message.t,
            server,
            message.sender,
            session_label,
            client,
            address,
            credential,
            method,
            tool or None,
            record.status,
            is_failed_call(record),
            record.http_status,
            len(message.raw),
            record.response_bytes,
        )

    def _mask_labels(self, texts: tuple[str, ...], call: Call) -> tuple[str, ...]:
        secrets = find_exchange_secrets(call)
        labels = tuple(text and mask_label(text, secrets, self._masker) for text in texts)
        return _put_bounded(self._labels, texts, labels) if sum(map(len, texts)) <= _MAX_CACHED_CHARS else labels

    def _create_id(self, identity: str) -> str:
        call_id = "c" + blake2s(identity.encode(), digest_size=6).hexdigest()  # a spreadsheet keeps "c123" as text
        if len(self._id_counts) >= _MAX_CACHE_ENTRIES:
            self._older_id_counts, self._id_counts = self._id_counts, {}
        count = (self._id_counts.get(call_id) or self._older_id_counts.get(call_id, 0)) + 1
        self._id_counts[call_id] = count
        return call_id if count == 1 else f"{call_id}-{count}"

    def _find_credential_name(self, headers: Headers) -> str:
        """Return the name of the header that identifies the caller, or an empty string. A cookie is the last choice."""
        names = tuple(headers)
        if (name := self._credential_names.get(names)) is None:
            candidates = [name for name in names if name != SESSION_ID_HEADER and is_secret_header(name)]
            name = min(candidates, key=lambda name: (name == "cookie", "key" not in name, name), default="")
            if len(self._credential_names) >= _MAX_CACHE_ENTRIES // 16:
                self._credential_names.clear()
            self._credential_names[names] = name
        return name

    def _get_credential_pseudonym(self, name: str, value: str) -> str:
        if (pseudonym := self._pseudonyms.get(key := hash((name, value)))) is None:
            secret = next((span.secret for span in find_header_spans(name, value) if span.secret), "")
            pseudonym = _put_bounded(self._pseudonyms, key, self._masker.get_pseudonym(secret))
        return pseudonym


def _put_bounded[K, V](cache: dict[K, V], key: K, value: V) -> V:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def _get_client_name(call: Call) -> str:
    exchange = call.exchange
    if exchange.is_stateless and type(info := call.request.meta.get(_CLIENT_INFO_KEY)) is dict:
        return f"{info.get('name', '')} {info.get('version', '')}".strip()
    # Over HTTP, a stateless session may have several clients, and its peer name is only that of the first.
    is_shared = exchange.is_stateless and exchange.session.transport != STDIO
    return (not is_shared and exchange.session.peer_names.get(CLIENT)) or exchange.request.headers.get("user-agent", "")
