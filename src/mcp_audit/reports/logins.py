"""Describes each OAuth login for the report."""

from mcp_audit.audit.engine import Audit
from mcp_audit.protocol.oauth.model import Login
from mcp_audit.reports.login_model import LoginAttempt, LoginStep
from mcp_audit.rules.quoting import truncate_text

_MAX_TEXT_CHARS = 400
_STEP_DESCRIPTIONS = {
    "challenge": "the challenge",
    "resource-metadata": "the resource metadata request",
    "server-metadata": "the authorization server metadata request",
    "register": "the registration request",
    "authorize": "the authorization request",
    "callback": "the redirect to the client",
    "token": "the token request",
    "refresh": "the refresh request",
    "mcp-request": "the first MCP request with the new token",
}


def list_logins(audit: Audit) -> list[LoginAttempt]:
    def mask_text(text: str) -> str:
        return truncate_text(audit.masker.mask_text(text), _MAX_TEXT_CHARS)

    return [
        LoginAttempt(
            server=mask_text(login.server.url),
            issuer=mask_text(login.authorization_server.issuer) if login.authorization_server else None,
            kind=login.kind,
            status=login.status,
            stopped_at=None if login.is_completed else login.steps[-1].name,
            detail=mask_text(_describe_outcome(login)),
            steps=[
                LoginStep(
                    name=step.name,
                    t=step.t,
                    exchange=step.exchange_id,
                    url=mask_text(step.url),
                    status=step.status or None,
                    error=mask_text(step.error),
                )
                for step in login.steps
            ],
        )
        for login in audit.oauth.logins.listed_logins
    ]


def _describe_outcome(login: Login) -> str:
    if login.is_completed:
        return "the MCP server accepted the new token"
    step = login.steps[-1]
    description, error = _STEP_DESCRIPTIONS[step.name], f" ({step.error})" if step.error else ""
    if not step.is_failed:
        return f"nothing was observed after {description}{error}"
    response = f"HTTP {step.status}" if step.status else "no response"
    if step.status and step.status < 300 and not step.error:
        response += " without a usable token"
    return f"{description} got {response}{error}"
