from collections.abc import Iterator

from mcp_audit.faults.context import FaultContext
from mcp_audit.faults.fault import Fault
from mcp_audit.faults.kinds.status import build_synthetic_response
from mcp_audit.faults.steps import Callback, CutStep, Step
from mcp_audit.faults.target import TargetToken
from mcp_audit.wire.challenge import format_bearer_challenge


class TokenFault(Fault):
    """The base class of faults that reject an access token from their firing on."""

    point = "request"
    supports_stdio = False
    supports_endpoint = False

    def applies_to(self, context: FaultContext) -> bool:
        return context.target.token is not None

    def start_injection(self, context: FaultContext) -> Iterator[Step]:
        assert context.target.token is not None
        yield context.record_firing()
        yield Callback(context.reject_token)
        yield from (CutStep("abort"),) if context.is_head_sent else self.build_rejection(context.target.token)

    def build_rejection(self, token: TargetToken) -> tuple[Step, ...]:
        """Return the response to a request with the rejected `token`."""
        raise NotImplementedError


class ExpireToken(TokenFault):
    """Respond with 401 `invalid_token` to this request and every later one with its token. An open response is cut."""

    kind = "expire-token"

    def build_rejection(self, token: TargetToken) -> tuple[Step, ...]:
        challenge = format_bearer_challenge(
            error="invalid_token",
            error_description="The access token expired (injected by mcp-audit)",
            scope=token.challenge_scope,
            resource_metadata=token.metadata_url,
        )
        return build_synthetic_response(401, "The access token expired", {"www-authenticate": challenge})
