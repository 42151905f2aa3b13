"""State shared by all of the probe's clients: the target, the budget and the observation sink."""

import random
import time
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import quote_plus

from mcp_audit.exercise.probe.attribution import FindingAttribution
from mcp_audit.exercise.probe.budget import Budget
from mcp_audit.exercise.probe.target import Target
from mcp_audit.observations.types import Observation

if TYPE_CHECKING:
    from mcp_audit.audit.engine import Audit

# Timeout rules run once per second, so a wait that should trigger such a rule needs this extra time.
RULE_CHECK_MARGIN_SECONDS = 1.3


class StoppableProcess(Protocol):
    """Implemented by StdioProcess."""

    async def stop(self, timeout: float, /) -> None: ...


class TokenSource(Protocol):
    """Keeps the Authorization header in `Target.headers` valid. A failed renewal halts the budget."""

    async def renew_if_expired(self) -> None: ...

    async def renew_after_rejection(self, authorization: str) -> bool:
        """Handle a 401 for the header value `authorization`. Return whether the target now has another token."""


class ProbeContext:
    def __init__(self, target: Target, audit: Audit, budget: Budget) -> None:
        self.target = target
        self.budget = budget
        self.audit_context = audit.context
        self.allocate_id = count(1).__next__
        self.first_request_id = random.randrange(
            1_000_000_000, 1_500_000_000
        )  # unlike real clients' IDs, and within 32 bits
        self.open_session_count = 0  # opened by the probe and not yet deleted
        self.session_ids: set[str] = set()  # issued to the probe and not yet deleted; at most one per request
        self.has_shared_session = False  # the server issued one ID twice, so other clients may hold it too
        self.is_delete_unsupported = False  # the server rejects DELETE with 405
        self.has_lingering_streams = False  # the server leaves a POST's stream open after its response
        self.challenge: dict[str, str] | None = None  # Bearer parameters of the last 401 for a request without a token
        self.token_source: TokenSource | None = None  # set by a login
        self.processes: set[StoppableProcess] = set()  # the running processes of a stdio server
        self.is_single_process = False  # a second process of the stdio server fails to start
        self.attribution = FindingAttribution(audit.findings)
        self.mask_text = audit.masker.mask_text
        self._learn_headers = audit.masker.learn_headers
        self._feed = audit.feed
        self._epoch = time.time() - time.monotonic()

    @property
    def is_stdio(self) -> bool:
        return bool(self.target.command)

    def register_secret(self, secret: str) -> None:
        """Mask `secret` in all later output, also where it is form-encoded."""
        for form in {secret, quote_plus(secret, errors="replace")} - {""}:
            self._learn_headers({"authorization": f"Bearer {form}"})

    def add_masked_note(self, text: str) -> None:
        self.audit_context.add_note(self.mask_text(text))

    def emit_observation(self, observation_type: Callable[..., Observation], *fields: Any) -> None:
        observation = observation_type(self._epoch + time.monotonic(), *fields)
        self.attribution.record_observation(observation)
        self._feed(observation)
