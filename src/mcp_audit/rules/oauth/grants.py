"""Rules on the outcome of registration, token and refresh requests."""

from mcp_audit.protocol.oauth.hooks import oauth_exchange
from mcp_audit.protocol.oauth.model import OAuthExchange
from mcp_audit.rules import ADVICE, ANY_REVISION, CLIENT, MUST, OK, SERVER, Later, Verdict, Violation, rule, show
from mcp_audit.rules.oauth.common import SECURITY_PAGE, SINCE_2025_06, describe_issuer, describe_request, get_issuer

_REUSE_GRACE_SECONDS = 60  # rotating servers accept the previous token briefly, in case their response was lost
_RETRY_ERRORS = ("authorization_pending", "slow_down", "use_dpop_nonce")  # regular steps of RFC 8628 and RFC 9449
_CAUSE_RULE_IDS = frozenset(
    {
        "resource-parameter-missing",
        "resource-parameter-wrong",
        "pkce-missing",
        "pkce-not-s256",
        "redirect-uri-unregistered",
        "iss-mismatch-ignored",
        "as-metadata-unavailable",
        "refresh-token-reused",
    }
)


def _get_error_code(exchange: OAuthExchange) -> str:
    return exchange.oauth_error.partition(": ")[0]


@rule(
    "refresh-token-not-rotated",
    MUST,
    SERVER,
    oauth_exchange(endpoint="token"),
    revisions=SINCE_2025_06,
    spec=f"{SECURITY_PAGE}#token-theft",
)
def check_refresh_token_not_rotated(exchange: OAuthExchange) -> Verdict:
    """A public client's refresh token works only once.

    Why: A stolen refresh token stays usable, and nothing reveals the theft.

    Fix: Issue a new refresh token with each refresh, and invalidate the old one.

    Legal: Confidential clients, tokens that are bound with DPoP, and reuse within a minute of a rotation.
    """
    token, headers = exchange.refresh_token, exchange.request.headers
    if token is None or exchange.status != 200 or exchange.oauth_error or exchange.document is None:
        return None
    if exchange.parameters.keys() & {"client_secret", "client_assertion"} or headers.keys() & {"authorization", "dpop"}:
        return None
    if token.success_count < 2:
        return None if token.rotated_at is None else OK
    if token.rotated_at is not None and exchange.request.t - token.rotated_at <= _REUSE_GRACE_SECONDS:
        return None
    return Violation(
        f"The {describe_issuer(exchange)} accepted one refresh token of a public client {token.success_count} times.",
        group=get_issuer(exchange),
    )


def _may_be_rejected_for_reuse(exchange: OAuthExchange) -> bool:
    token = exchange.refresh_token
    if token is None or token.is_response_lost or _get_error_code(exchange) != "invalid_grant":
        return False
    return token.rotated_at is not None or token.pending_count > 0


@rule(
    "refresh-token-reused",
    ADVICE,
    CLIENT,
    oauth_exchange(endpoint="token"),
    revisions=ANY_REVISION,
    spec=f"{SECURITY_PAGE}#token-theft",
)
def check_refresh_token_reused(exchange: OAuthExchange) -> Verdict:
    """A client sends a rotating refresh token only once.

    Why: The second use is rejected, and many authorization servers then revoke the new tokens too.

    Fix: Let parallel calls share one refresh, and store the new refresh token before the next.

    Legal: A retry after a lost response, and a refresh token that expired or was revoked.
    """
    if (token := exchange.refresh_token) is None:
        return None
    if not _may_be_rejected_for_reuse(exchange):
        return OK if exchange.status == 200 and token.success_count == 1 else None
    is_concurrent = exchange.is_concurrent or token.pending_count > 0

    def evaluate() -> Verdict:
        if token.rotated_at is None or token.is_response_lost:
            return None
        timing = "in parallel requests" if is_concurrent else "again after it had been replaced"
        return Violation(
            f"A refresh token was sent {timing}, and the {describe_issuer(exchange)} answered"
            f" {show(exchange.oauth_error)}."
        )

    return evaluate() or Later(exchange.context.deadlines.response, evaluate, at_stop=True)


@rule(
    "oauth-request-failed",
    ADVICE,
    SERVER,
    oauth_exchange(endpoint=("register", "token")),
    revisions=ANY_REVISION,
    spec="https://www.rfc-editor.org/rfc/rfc6749#section-5.2",
    unless=_CAUSE_RULE_IDS,
)
def check_oauth_request_failed(exchange: OAuthExchange) -> Verdict:
    """Registration and token requests succeed.

    Why: The login stops here, and clients rarely show the authorization server's reason.

    Fix: Act on the quoted error. Its cause may be the configuration of the client or of the authorization server.

    Legal: An error that another rule explains or that a fault injected, and a request to poll again or add a nonce.
    """
    code = _get_error_code(exchange)
    if not code and exchange.status < 400:
        return OK if exchange.document is not None else None
    if (
        code in _RETRY_ERRORS
        or exchange.login.violated_rule_ids & _CAUSE_RULE_IDS
        or _may_be_rejected_for_reuse(exchange)
    ):
        return None
    is_response_lost = exchange.refresh_token.is_response_lost if exchange.refresh_token else exchange.login.is_faulted
    if is_response_lost and code == "invalid_grant":
        return None
    if code == "invalid_scope" and (challenge := exchange.login.challenge) and challenge.is_injected:
        return None
    description = exchange.oauth_error.partition(": ")[2]
    details = "".join(f"{prefix}{show(text)}" for prefix, text in ((" and ", code), (": ", description)) if text)
    return Violation(
        f"The {describe_issuer(exchange)} answered the {describe_request(exchange)} with"
        f" HTTP {exchange.status}{details}.",
        group=f"{exchange.endpoint} {code}".strip(),
    )
