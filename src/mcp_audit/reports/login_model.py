"""The OAuth logins in the report. The docstrings are the descriptions in the published schema."""

from pydantic import BaseModel, ConfigDict

from mcp_audit.protocol.oauth.model import LoginKind, LoginStatus, StepName

_CONFIG = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class LoginStep(BaseModel):
    """One observed HTTP exchange of a login."""

    model_config = _CONFIG

    name: StepName
    t: float
    exchange: int
    url: str
    """Without the query."""
    status: int | None
    """The HTTP status that the client received, or null without a response."""
    error: str
    """The server's OAuth error code and description, or empty."""


class LoginAttempt(BaseModel):
    """One attempt of a client to get a token for an MCP server."""

    model_config = _CONFIG

    server: str
    issuer: str | None
    kind: LoginKind
    status: LoginStatus
    """`incomplete` if the last observed step did not fail. Later steps may have bypassed the proxy."""
    stopped_at: StepName | None
    """The last observed step, unless the login is completed."""
    detail: str
    steps: list[LoginStep]

    def format_steps(self) -> str:
        return " > ".join(f"{step.name} {step.status or 'no response'}" for step in self.steps)
