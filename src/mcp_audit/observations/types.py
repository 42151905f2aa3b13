"""Observations: the only input of an audit.

Each has its timestamp `t`, in seconds since the epoch, so the audit needs no clock and a recording gives the findings
of the live run. `exchange_id` identifies one HTTP request with its response, or the pipes of one stdio server.
codec.py maps the fields to the keys of a recording.
"""

from typing import Final, Literal

from msgspec import Struct

from mcp_audit.wire.headers import Headers

type Party = Literal["client", "server"]
CLIENT: Final = "client"
SERVER: Final = "server"

# Under a fault, what the server sent differs from what was delivered to the client. Each is judged on its own view.
type View = Literal["both", "sent", "handed"]
BOTH: Final = "both"
SENT: Final = "sent"
DELIVERED: Final = "handed"

# The intents of requests that are meant to be valid: those of a real client, and the plain ones of the probe.
ORDINARY_INTENTS: Final = (None, "plain")

type EndedBy = Literal["server", "client", "proxy", "unknown"]

# What a fault does to the client: it `breaks` the response, `slows` it, `reframes` it legally, or `alters` its content.
# `alters-request` changes what the server receives.
type Effect = Literal["breaks", "slows", "reframes", "alters", "alters-request"]


class _Timestamped(Struct, array_like=True, tag=True, gc=False):
    t: float


class Request(_Timestamped):
    """A complete HTTP request. `body` has no content encoding, and is None if it could not be read."""

    exchange_id: int
    http_method: str
    url: str
    headers: Headers
    body: bytes | None = b""
    address: str = ""  # the client's host, if known
    connection: str = ""  # equal for requests that shared a connection, if known
    intent: str | None = None  # the purpose of a request of the probe, which never counts against the client


class ResponseHead(_Timestamped):
    """The status and headers of a response."""

    exchange_id: int
    status: int
    headers: Headers
    view: View = BOTH
    is_decoded: bool = False  # the following chunks have no content encoding, whatever the headers say
    is_timed: bool = True  # False if the source has no timestamp for each chunk
    session_id_flags: tuple[str, ...] | None = None  # properties of the session ID before masking; None if unmasked


class ResponseChunk(_Timestamped):
    """Part of a response body, without the chunked transfer coding."""

    exchange_id: int
    data: bytes
    view: View = BOTH


class ResponseEnd(_Timestamped):
    """The end of a response. `is_clean` means that its HTTP framing was complete."""

    exchange_id: int
    ended_by: EndedBy
    is_clean: bool
    view: View = BOTH


class Gap(_Timestamped):
    """Part of a response was not observed, so nothing is concluded from what it lacks."""

    exchange_id: int
    reason: str


class Unaudited(_Timestamped):
    """Traffic passed without becoming observations. With `is_global`, it may have belonged to any session."""

    reason: str
    count: int = 1
    is_global: bool = False


class StdioChunk(_Timestamped):
    """Bytes on the stdin (sender: client) or stdout (sender: server) of a stdio server."""

    exchange_id: int
    sender: Party
    data: bytes
    view: View = BOTH
    intent: str | None = None  # as in Request, for the lines that this chunk completes


class ProcessEvent(_Timestamped):
    """A change in the state of a stdio server. `detail` is the program name, the signal, or the exit status.

    For `stderr`, which directly precedes `exited`, it is the last whole lines of stderr.
    """

    exchange_id: int
    kind: Literal["started", "stdin-closed", "signalled", "stderr", "exited"]
    detail: str = ""


class FaultArmed(_Timestamped):
    """A fault was armed or, with `is_cleared`, disarmed."""

    fault_id: int
    spec: str
    is_cleared: bool = False
    max_firings: int | None = 1  # None: no limit


class FaultFired(_Timestamped):
    """An armed fault acted on an exchange."""

    exchange_id: int
    fault_id: int
    effect: Effect
    request_id: int | str | None = None  # of the affected call, where many calls share the exchange


class CommandExit(_Timestamped):
    """The client command under `run` or `sweep` ended. `status` is None if it hung and was killed."""

    status: int | None


class TokenClaims(_Timestamped):
    """The unverified claims of a JWT. The audit derives them, so that a recording has them without the token."""

    token: str  # its pseudonym
    issuer: str = ""
    audience: str = ""  # separated by spaces
    scope: str = ""
    expires_at: float | None = None


class Tick(_Timestamped):
    """Time passed."""


class Stop(_Timestamped):
    """No more observations follow."""


type Observation = (
    Request
    | ResponseHead
    | ResponseChunk
    | ResponseEnd
    | Gap
    | Unaudited
    | StdioChunk
    | ProcessEvent
    | FaultArmed
    | FaultFired
    | CommandExit
    | TokenClaims
    | Tick
    | Stop
)
