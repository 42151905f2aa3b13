"""What may be written to a server's stdin and stdout."""

import re
from dataclasses import dataclass, field

from mcp_audit.protocol.revisions import STDIO
from mcp_audit.rules import (
    ADVICE,
    ANY_REVISION,
    CLIENT,
    MUST,
    OK,
    SERVER,
    Message,
    Payload,
    Verdict,
    Violation,
    on,
    rule,
    show,
)

_SPEC = "2026-07-28/basic/transports/stdio"
# With header framing a message has no newline, so the next header follows it on the same line.
_LENGTH_HEADER_PATTERN = re.compile(rb"(?:^|(?<=\}))content-length: *\d+(?=\s*$)", re.IGNORECASE)
_MAX_HEADER_BYTES = 64


@dataclass(slots=True)
class _HeaderFraming:
    pipes: set[str] = field(default_factory=set)  # those that have carried a Content-Length header


def _report_invalid_line(payload: Payload, pipe: str) -> Verdict:
    framed_pipes = payload.exchange.session.state(_HeaderFraming).pipes
    if header := _LENGTH_HEADER_PATTERN.search(payload.raw[-_MAX_HEADER_BYTES:]):
        framed_pipes.add(pipe)
        return Violation(
            f"A message on {pipe} is framed with the header {show(header[0].decode())}, but stdio messages are lines.",
            fix="Remove the header framing: write each message as one line of JSON that ends with a newline.",
        )
    if not payload.raw.strip():
        if pipe in framed_pipes:  # it ends the headers
            return None
        return Violation(f"There is a blank line on {pipe}.", severity=ADVICE, fix="End each message with one newline.")
    if payload.raw.startswith(b"\xef\xbb\xbf"):
        return Violation(
            f"A line on {pipe} begins with a byte order mark.", fix="Write UTF-8 without a byte order mark."
        )
    return Violation(f"A line on {pipe} is not a JSON-RPC message: {payload.parse_error}.")


@rule(
    "stdout-not-mcp",
    MUST,
    SERVER,
    on.invalid_json(sender=SERVER),
    revisions=ANY_REVISION,
    transports=[STDIO],
    spec=_SPEC,
)
def check_stdout_not_mcp(payload: Payload) -> Verdict:
    """A server writes nothing but messages to stdout.

    Why: Clients report a parse error or disconnect. Text without a newline also corrupts the message that follows it.

    Fix: Send banners, logs and the output of child processes to stderr.

    Legal: CRLF at the end of a line, and an incomplete line from a server that was killed. A blank line is only advice.
    """
    return _report_invalid_line(payload, "stdout")


@rule(
    "stdin-not-mcp",
    MUST,
    CLIENT,
    on.invalid_json(sender=CLIENT),
    revisions=ANY_REVISION,
    transports=[STDIO],
    spec=_SPEC,
)
def check_stdin_not_mcp(payload: Payload) -> Verdict:
    """A client writes nothing but messages to the server's stdin.

    Why: The server responds with a parse error that belongs to no request, or exits.

    Fix: Write each message as one line of UTF-8 JSON, with no Content-Length header and no byte order mark.

    Legal: CRLF at the end of a line. A blank line is only advice.
    """
    return _report_invalid_line(payload, "stdin")


check_stdout_not_mcp.register_check(on.message(sender=SERVER))(lambda _: OK)
check_stdin_not_mcp.register_check(on.message(sender=CLIENT))(lambda _: OK)


@rule("stdio-embedded-newline", MUST, None, on.message(), revisions=ANY_REVISION, transports=[STDIO], spec=_SPEC)
def check_stdio_embedded_newline(message: Message) -> Verdict:
    """A message is written on one line.

    Why: The peer reads each line as a message, so it finds only fragments.

    Fix: Turn off indentation in the JSON encoder, and let it escape the newlines in strings.

    Legal: Escaped newlines, and U+2028, U+2029 and U+0085, which do not end a line.
    """
    if b"\n" not in message.raw:
        return OK
    return Violation(f"A message spans {message.raw.count(b'\n') + 1} lines.")
