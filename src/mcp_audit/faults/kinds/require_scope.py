from pydantic import Field, field_validator

from mcp_audit.faults.kinds.expire_token import TokenFault
from mcp_audit.faults.kinds.status import build_synthetic_response
from mcp_audit.faults.steps import Step
from mcp_audit.faults.target import TargetToken
from mcp_audit.wire.challenge import format_bearer_challenge, is_quotable


class RequireScope(TokenFault):
    """Respond to the selected calls with 403 `insufficient_scope` until the client has authorized again."""

    kind = "require-scope"

    scope: str = Field(description="The scopes that the challenge names, separated by spaces.")

    @field_validator("scope")
    @classmethod
    def _validate_scope(cls, scope: str) -> str:
        if not scope.strip() or not is_quotable(scope):
            raise ValueError("expected scopes in printable ASCII, without quotes or backslashes")
        return " ".join(scope.split())

    def is_satisfied_by(self, token: TargetToken, rejected_token: TargetToken) -> bool:
        """Return whether `token`, of the same grant as `rejected_token`, is new and has every scope."""
        return token.id != rejected_token.id and token.scopes.issuperset(self.scope.split())

    def build_rejection(self, token: TargetToken) -> tuple[Step, ...]:
        challenge = format_bearer_challenge(
            error="insufficient_scope",
            error_description="The access token lacks a scope (injected by mcp-audit)",
            scope=self.scope,
            resource_metadata=token.metadata_url,
        )
        return build_synthetic_response(403, "Insufficient scope", {"www-authenticate": challenge})
