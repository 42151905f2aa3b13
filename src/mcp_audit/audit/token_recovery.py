"""Classifies what a client does about a rejected access token, or about a fault at an OAuth endpoint."""

from dataclasses import dataclass, replace

from mcp_audit.audit.outcomes import Firing, Outcome, has_unanswered_call
from mcp_audit.observations.types import CLIENT, CommandExit
from mcp_audit.protocol.model import Exchange
from mcp_audit.protocol.oauth.model import OAuthExchange, Token
from mcp_audit.protocol.oauth.tracker import OAuthTracker
from mcp_audit.rules.auth.tokens import MAX_ATTEMPT_COUNT
from mcp_audit.rules.oauth.common import describe_request
from mcp_audit.rules.quoting import show
from mcp_audit.wire.challenge import parse_bearer_challenge


@dataclass(slots=True)
class _FailureSeries:
    """Failures that follow each other within `deadlines.silence`."""

    count: int = 0
    started_at: float = 0.0
    ended_at: float = 0.0

    def add_failure(self, exchange: Exchange) -> None:
        t, context = exchange.request.t, exchange.context
        if t - self.ended_at > context.deadlines.silence:
            self.count, self.started_at = 0, t
        if t >= self.ended_at:  # otherwise it is parallel to the previous request, and not a reaction to its failure
            self.count, self.ended_at = self.count + 1, context.now


class _Renewal:
    """The client's attempt, after one firing, to get a token that the MCP server accepts."""

    def __init__(self, rejected_token: Token | None, is_step_up: bool) -> None:
        self.rejected_token, self.is_step_up = rejected_token, is_step_up
        self.rejections, self.failed_requests = _FailureSeries(), _FailureSeries()
        self.issued_token: Token | None = None  # the latest
        self.last_step = ""  # the description of the latest OAuth request, if it issued no token
        self.has_failed_step = False
        self.accepted_token: Token | None = None


class TokenRecovery:
    """RecoveryTracker passes it the exchanges that follow a firing, and each outcome for refinement."""

    def __init__(self, oauth: OAuthTracker) -> None:
        self._oauth = oauth
        self._renewals: dict[Firing, _Renewal] = {}

    def add_endpoint_firing(self, firing: Firing, exchange: OAuthExchange) -> None:
        login = exchange.login
        self._renewals[firing] = _Renewal(login.challenge.token if login.challenge else None, login.kind == "step-up")

    def remove_firing(self, firing: Firing) -> None:
        self._renewals.pop(firing, None)

    def handle_close(self, firing: Firing, exchange: Exchange) -> None:
        """Track a challenge in the response to `exchange`, an attempt to complete the calls of `firing`."""
        if (head := exchange.delivered_head) is None or head.status not in (401, 403):
            return
        is_step_up = (parse_bearer_challenge(head.headers) or {}).get("error") == "insufficient_scope"
        if (token := self._oauth.tokens.find_token(exchange.request)) and (is_step_up or head.status == 401):
            self._renewals.setdefault(firing, _Renewal(token, is_step_up)).rejections.add_failure(exchange)

    def handle_oauth_exchange(self, exchange: OAuthExchange) -> None:
        for firing, renewal in self._renewals.items():
            is_open = has_unanswered_call(firing) if firing.calls else renewal.accepted_token is None
            if not is_open or not _is_same_peer(firing.exchange, exchange):
                continue
            if renewal.accepted_token is None:
                firing.mark_active(exchange.context.now)
            if (failure := _describe_failure(exchange)) and exchange.endpoint in ("register", "token"):
                renewal.failed_requests.add_failure(exchange)
            if exchange.endpoint == "token" and not failure and (token := exchange.login.token):
                renewal.issued_token, renewal.last_step, renewal.has_failed_step = token, "", False
            else:
                is_metadata = exchange.endpoint.endswith("metadata")
                name = "metadata request" if is_metadata else describe_request(exchange)
                renewal.last_step, renewal.has_failed_step = f"the {name}{failure}", bool(failure)

    def handle_acceptance(self, exchange: Exchange) -> None:
        """Track the token of an MCP request that the server has accepted."""
        if not self._renewals or (token := self._oauth.tokens.find_token(exchange.request)) is None:
            return
        for firing, renewal in self._renewals.items():
            target = firing.exchange
            if renewal.accepted_token or token is renewal.rejected_token or not _is_same_peer(target, exchange):
                continue
            if not isinstance(target, OAuthExchange):
                renewal.accepted_token = token if exchange is firing.last_attempt else None
            elif exchange.request.t > firing.t and _may_result_from(token, target):
                renewal.accepted_token, firing.next_request_at = token, exchange.request.t

    def classify_endpoint_firing(self, firing: Firing, command_exit: CommandExit | None) -> Outcome:
        renewal, exchange = self._renewals[firing], firing.exchange
        if renewal.accepted_token is not None:
            if renewal.accepted_token.login and renewal.accepted_token.issued_at < exchange.request.t:
                return Outcome("recovered", "the client continued with its previous token")
            return Outcome("recovered", f"the client {_describe_renewal(renewal, renewal.accepted_token)}")
        if loop_outcome := _classify_loop(renewal):
            return loop_outcome
        context, progress = exchange.context, _describe_progress(renewal)
        if exchange.server.last_gap_at >= firing.t or exchange.has_gap:
            return Outcome("silent", "no new token was observed, but part of the traffic went unaudited")
        if command_exit is not None and command_exit.status is not None:
            return Outcome("gave-up", f"no new token was used: {progress}")
        is_idle = context.now - firing.active_at >= context.deadlines.silence and not self._is_request_open(firing)
        if command_exit is None and is_idle and renewal.has_failed_step:
            return Outcome("gave-up", f"no new token was used: {progress}")
        return Outcome("silent", f"no new token has been used, and the client may still be logging in: {progress}")

    def refine_outcome(self, firing: Firing, outcome: Outcome) -> Outcome:
        """Return `outcome`, which the MCP traffic alone gives, adjusted for the client's renewal of its token."""
        if (renewal := self._renewals.get(firing)) is None or not firing.calls:
            return outcome
        if renewal.accepted_token is not None:
            renewed = _describe_renewal(renewal, renewal.accepted_token)
            detail = f"the client {renewed}; {outcome.detail.replace('the client', 'it', 1)}"
            if outcome.result == "gave-up" and renewal.has_failed_step:
                detail += f"; in a further renewal, {renewal.last_step}"
            return replace(outcome, detail=detail)
        if outcome.result not in ("gave-up", "silent") or not has_unanswered_call(firing):
            return outcome
        if loop_outcome := _classify_loop(renewal):
            return loop_outcome
        progress = _describe_progress(renewal)
        if outcome.result == "gave-up":
            party = None if renewal.has_failed_step else outcome.party
            return replace(outcome, detail=f"the call failed after its token was rejected: {progress}", party=party)
        # Until it has a new token, a client may be waiting for its user's browser or for the authorization server.
        if outcome.failed and (renewal.last_step or not renewal.issued_token or self._is_request_open(firing)):
            return Outcome("silent", f"the call is unanswered, and the client may still be logging in: {progress}")
        return replace(outcome, detail=f"{outcome.detail}: {progress}")

    def _is_request_open(self, firing: Firing) -> bool:
        return any(_is_same_peer(firing.exchange, active.exchange) for active in self._oauth.active_exchanges.values())


def _is_same_peer(first: Exchange, second: Exchange) -> bool:
    return first.server is second.server and first.request.address == second.request.address


def _may_result_from(token: Token, exchange: OAuthExchange) -> bool:
    """Return False if `token` predates the challenge that led to `exchange`, so that it is another client's."""
    if exchange.login.challenge is None:
        return True
    return token.first_sent_at >= exchange.request.t


def _describe_failure(exchange: OAuthExchange) -> str:
    """Return a predicate such as " got HTTP 503", or "" if the client received a successful response."""
    head, end = exchange.delivered_head, exchange.client_end
    if head is None or (head.status < 400 and (end is None or not end.is_clean)):
        return " got no complete response"
    if head.status != exchange.status:
        return f" got HTTP {head.status} from the proxy"
    if exchange.oauth_error:
        return f" got {show(exchange.oauth_error)}"
    if head.status >= 400:
        return f" got HTTP {head.status}"
    return " got a response that a fault had modified" if exchange.session.is_altered and exchange.is_faulted else ""


def _describe_renewal(renewal: _Renewal, token: Token) -> str:
    if token.login is None:
        return "used another token, whose issuance was not observed"
    if token.grant_type == "refresh_token":
        return "refreshed its token"
    if renewal.is_step_up:
        return "stepped up"
    return "logged in" if renewal.rejected_token is None else "logged in again"


def _describe_progress(renewal: _Renewal) -> str:
    if renewal.last_step:
        return renewal.last_step if renewal.has_failed_step else f"nothing followed {renewal.last_step}"
    if (token := renewal.issued_token) is None:
        return "no refresh or login was observed"
    if renewal.is_step_up and token.grant_type == "refresh_token":
        return "the client only refreshed its token, which adds no scope"
    return f"the client {_describe_renewal(renewal, token)}, and got no further"


def _classify_loop(renewal: _Renewal) -> Outcome | None:
    for series, label in ((renewal.rejections, "rejected MCP"), (renewal.failed_requests, "failed OAuth")):
        if series.count > MAX_ATTEMPT_COUNT:
            detail = f"the client looped, with {series.count} {label} requests in a row: {_describe_progress(renewal)}"
            return Outcome("gave-up", detail, CLIENT, True, looping_since=series.started_at)
    return None
