"""The sweep's scenarios. Each maps a CallProfile to the faults of its runs, or raises InapplicableError."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mcp_audit.exercise.sweep.call_profiler import CallProfile
from mcp_audit.protocol.revisions import V2025_11, V2026_07

MAX_BOUNDARIES = 6

type Runs = dict[str, list[str]]  # maps the label of each run to its faults
type Planner = Callable[[CallProfile], Runs]


class InapplicableError(Exception):
    """The scenario cannot be run against this call."""


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    summary: str
    plan_runs: Planner
    # The outcome may differ per call. Other scenarios test the transport, so one call is enough.
    should_run_per_call: bool = False
    needs_token: bool = False


def _require_condition(condition: object, reason: str) -> None:
    if not condition:
        raise InapplicableError(reason)


def _require_own_response(call: CallProfile) -> None:
    _require_condition(not call.is_legacy_sse, "on HTTP+SSE a call has no HTTP response of its own")


def _require_stream(call: CallProfile) -> None:
    _require_condition(call.is_streamed, "the response is not an event stream")


def _require_event_id(call: CallProfile) -> int:
    _require_condition(not call.is_legacy_sse, "HTTP+SSE has no resumption")
    _require_condition(call.revision != V2026_07, f"{V2026_07} has no resumption")
    _require_stream(call)
    _require_condition(call.first_event_with_id, "no event ID comes before the response")
    return call.first_event_with_id or 0


def _require_2025_11(call: CallProfile) -> None:
    _require_own_response(call)
    _require_condition(call.revision == V2025_11, f"only {V2025_11} has it")


def _select_mid_response(call: CallProfile) -> str:
    """Return fault keys for a point inside the response, after the first event ID if the stream has one."""
    if not call.event_numbers:
        _require_condition(not call.is_legacy_sse, "on HTTP+SSE it requires a call that reports progress")
        return f"{call.response_selector},after=0"
    return f"{call.response_selector},after={max(call.event_numbers[:2][-1], call.first_event_with_id or 0)}"


def _plan_cut_before_headers(call: CallProfile) -> Runs:
    _require_own_response(call)
    return {"": [f"cut:{call.request_selector},at=before-headers"]}


def _plan_cut_after_headers(call: CallProfile) -> Runs:
    _require_own_response(call)
    return {"": [f"cut:{call.response_selector},after=0"]}


def _plan_cut_after_each_event(call: CallProfile) -> Runs:
    _require_stream(call)
    _require_condition(call.event_numbers, "no event comes before the response")
    return {
        str(call.event_numbers.index(event) + 1): [f"cut:{call.response_selector},after={event}"]
        for event in sample_boundaries(call.event_numbers)
    }


def sample_boundaries(events: range) -> list[int]:
    """Return at most MAX_BOUNDARIES `events`: the first two and the last (error-prone), and others evenly spaced."""
    if len(events) <= MAX_BOUNDARIES:
        return list(events)
    step_count = MAX_BOUNDARIES - 2
    return [events[0], *(events[1 + (len(events) - 2) * step // step_count] for step in range(step_count + 1))]


def _plan_cut(fault_keys: str, call: CallProfile) -> Runs:
    return {"": [f"cut:{_select_mid_response(call)},{fault_keys}"]}


def _plan_withhold(call: CallProfile) -> Runs:
    return {"": [f"cut:{call.response_selector},after={_require_event_id(call)},withhold=2"]}


def _plan_cut_mid_event(call: CallProfile) -> Runs:
    after = (call.event_numbers.start or call.response_event - 1) if call.is_legacy_sse else call.first_event_with_id
    return {"": [f"cut:{call.response_selector},at=mid-event" + f",after={after}" * (after is not None)]}


def _plan_resume_cuts(event_count: int, resume_count: int, call: CallProfile) -> Runs:
    first_event = _require_event_id(call)
    _require_condition(
        call.event_numbers[-1] - first_event >= event_count * resume_count, "too few events come before the response"
    )
    resume_fault = f"cut:{call.selector},stream=resume,after={event_count}" + f",times={resume_count}" * (
        resume_count > 1
    )
    return {"": [f"cut:{call.response_selector},after={first_event}", resume_fault]}


def _plan_poll(call: CallProfile) -> Runs:
    _require_event_id(call)
    _require_2025_11(call)
    return {"": [f"poll:{call.response_selector}"]}


def _plan_session_expiry(call: CallProfile) -> Runs:
    _require_condition(call.has_session_id, "the call has no Mcp-Session-Id")
    return {"": [f"expire-session:{call.request_selector}"]}


def _plan_status_503(call: CallProfile) -> Runs:
    return {"": [f"status:{call.request_selector},code=503,retry-after=1s"]}


def _plan_outage(call: CallProfile) -> Runs:
    return {"": [f"outage:{_select_mid_response(call)},for=1s"]}


def _plan_lost_response(call: CallProfile) -> Runs:
    _require_own_response(call)
    return {"": [f"lose-response:{call.request_selector}"]}


def _plan_reframe(form: str, call: CallProfile) -> Runs:
    if form in ("sse", "json", "bom"):
        _require_own_response(call)
    if form == "sse":
        _require_condition(not call.is_streamed, "the response is an event stream already")
    elif form == "split-character":
        _require_condition(call.is_streamed or call.has_non_ascii, "the JSON response is all ASCII")
    else:
        _require_stream(call)
    if form == "json":
        _require_condition(
            not call.has_intermediate_messages, "the stream holds messages that a JSON response would lose"
        )
    if form == "priming":
        _require_2025_11(call)
        _require_condition(call.method != "initialize", "a client need not expect it before the revision is agreed")
    # An HTTP+SSE stream is known to be MCP only once its first event has passed.
    return {"": [f"reframe:{call.response_selector},as={form}" + ",at=first-message" * call.is_legacy_sse]}


def _require_token_endpoint(call: CallProfile) -> None:
    _require_condition(
        call.is_token_endpoint_observed,
        "the token was not issued through the proxy: pass --oauth, and start the client without stored tokens",
    )


def _plan_token_expiry(call: CallProfile) -> Runs:
    return {"": [f"expire-token:{call.request_selector}"]}


def _plan_mid_stream_expiry(call: CallProfile) -> Runs:
    _require_event_id(call)
    return {"": [f"expire-token:{_select_mid_response(call)}"]}


def _plan_parallel_expiry(call: CallProfile) -> Runs:
    _require_condition(call.parallel_nth, "the command starts no other call while this one is open")
    return _plan_token_expiry(replace(call, nth=call.parallel_nth or 1))


def _plan_token_endpoint_fault(fault: str, call: CallProfile) -> Runs:
    _require_token_endpoint(call)
    return {"": [f"expire-token:{call.request_selector}", f"{fault},endpoint=token,after-rejection"]}


def _plan_step_up(call: CallProfile) -> Runs:
    _require_token_endpoint(call)
    _require_condition(call.step_up_scope, "the metadata lists no scope that the token lacks")
    return {"": [f"require-scope:{call.request_selector},scope={call.step_up_scope}"]}


_OAUTH_SCENARIOS: dict[str, tuple[str, Planner]] = {
    "expire": ("Expire the access token before the call.", _plan_token_expiry),
    "expire-mid-stream": ("Expire the token and cut the stream, so that the resume gets 401.", _plan_mid_stream_expiry),
    "expire-parallel": ("Expire the token before parallel calls.", _plan_parallel_expiry),
    "token-503": (
        "Expire the token, and return 503 for the next token request.",
        partial(_plan_token_endpoint_fault, "status:code=503,retry-after=1s"),
    ),
    "token-slow": (
        "Expire the token, and delay the next token response for 5 s.",
        partial(_plan_token_endpoint_fault, "delay:for=5s"),
    ),
    "step-up": ("Return 403 for the call until the client has authorized a further scope.", _plan_step_up),
}

_REFRAME_SUMMARIES = {
    "crlf": "End the lines of the stream with CRLF.",
    "cr": "End the lines of the stream with CR.",
    "comments": "Put comments between events and inside them.",
    "bom": "Begin the stream with a byte order mark.",
    "multiline": "Spread each message over several data lines.",
    "split-character": "Split a UTF-8 character between two chunks.",
    "priming": "Begin the stream with an event that has an ID and no data.",
    "json": "Turn an event stream into a JSON response.",
    "sse": "Turn a JSON response into an event stream.",
}

SCENARIOS = (
    Scenario("cut-before-headers", "Close the connection before the response headers.", _plan_cut_before_headers),
    Scenario("cut-after-headers", "Close the connection before the body.", _plan_cut_after_headers),
    Scenario(
        "cut-after",
        "Close the connection after each event in turn.",
        _plan_cut_after_each_event,
        should_run_per_call=True,
    ),
    Scenario("cut-mid-event", "Close the connection in the middle of a message.", _plan_cut_mid_event),
    Scenario("cut-reset", "Reset the connection.", partial(_plan_cut, "how=reset")),
    Scenario("cut-end", "End the response early, but cleanly.", partial(_plan_cut, "how=end")),
    Scenario("cut-half-open", "Close only the client's side of the connection.", partial(_plan_cut, "upstream=keep")),
    Scenario("cut-withhold", "Lose two events in flight, which the server then has to replay.", _plan_withhold),
    Scenario("resume-cut-empty", "Cut the stream, then its resume before any event.", partial(_plan_resume_cuts, 0, 1)),
    Scenario("resume-cut-twice", "Cut the stream, then two resumes after one event.", partial(_plan_resume_cuts, 1, 2)),
    Scenario("poll", "Send retry and end the stream, as a polling server does.", _plan_poll),
    Scenario("expire-session", "Return 404 for the session from this call on.", _plan_session_expiry),
    Scenario("status-503", "Return 503 with Retry-After, without forwarding.", _plan_status_503),
    Scenario("outage", "Cut every stream, and reject all requests for a second.", _plan_outage),
    Scenario("lose-response", "Let the server run the call, and drop the response.", _plan_lost_response),
    *(
        Scenario(f"reframe-{form}", summary, partial(_plan_reframe, form))
        for form, summary in _REFRAME_SUMMARIES.items()
    ),
    *(
        Scenario(f"oauth-{name}", summary, planner, needs_token=True)
        for name, (summary, planner) in _OAUTH_SCENARIOS.items()
    ),
)
