"""Scenarios for session creation and termination."""

import random
import string

from mcp_audit.exercise.probe.attribution import NONEXISTENT_VERSION_SCENARIO
from mcp_audit.exercise.probe.budget import SkipError
from mcp_audit.exercise.probe.client import Client
from mcp_audit.exercise.probe.scenario import (
    ALL_TRANSPORTS,
    NONEXISTENT_VERSION,
    ScenarioRun,
    define_scenario,
    get_list_method,
)
from mcp_audit.exercise.probe.scenarios.transport import SESSION_REVISIONS
from mcp_audit.protocol.revisions import HANDSHAKE_REVISIONS
from mcp_audit.rules.probing.intents import ENDED_SESSION, NO_SESSION, UNKNOWN_SESSION, UNUSUAL
from mcp_audit.wire.headers import SESSION_ID_HEADER

_ALPHABETS = (string.digits, "abcdef", "ABCDEF", string.ascii_lowercase, string.ascii_uppercase)
# With this many random characters, the generated ID matches no real session. A UUID's last group has 12 too.
_RANDOMIZED_CHARACTER_COUNT = 12


async def _open_session(run: ScenarioRun) -> tuple[Client, str]:
    client = await run.open_client()
    if client.session_id is None:
        raise SkipError("the server is stateless: it issues no session ID")
    return client, client.session_id


@define_scenario(NONEXISTENT_VERSION_SCENARIO, HANDSHAKE_REVISIONS, transports=ALL_TRANSPORTS)
async def send_nonexistent_version(run: ScenarioRun) -> None:
    """Initialize with a version that does not exist."""
    if not run.probe.opens_with_nonexistent_version:
        await run.create_client(NONEXISTENT_VERSION).initialize(UNUSUAL)


@define_scenario("session-end", SESSION_REVISIONS, should_run_per_revision=True)
async def reuse_deleted_session(run: ScenarioRun) -> None:
    """Delete a session, and use it again."""
    client, session_id = await _open_session(run)
    if run.context.has_shared_session:
        raise SkipError("the server gives several clients the same session ID, so the probe has none of its own")
    response = await client.delete_session()
    if response is not None and response.status == 405:
        raise SkipError("the server does not let clients end sessions (405)")
    await client.call_method(client.noop_method, intent=ENDED_SESSION, headers={SESSION_ID_HEADER: session_id})


@define_scenario(
    "unknown-session", SESSION_REVISIONS, risk="a guessed session ID may be routed to the session of another client"
)
async def send_unknown_session_id(run: ScenarioRun) -> None:
    """Use a session ID in the server's format that it never issued."""
    client, session_id = await _open_session(run)
    characters = list(session_id)
    indexes = [index for index, character in enumerate(characters) if character.isascii() and character.isalnum()]
    if len(indexes) < 2 * _RANDOMIZED_CHARACTER_COUNT - 4:
        raise SkipError("session IDs are so short that a generated ID might belong to another client")
    for index in indexes[-_RANDOMIZED_CHARACTER_COUNT:]:
        alphabet = next(alphabet for alphabet in _ALPHABETS if characters[index] in alphabet)
        # Exclude 0, so that a zero-padded counter cannot reach the generated ID.
        characters[index] = random.choice(
            [candidate for candidate in alphabet if candidate not in ("0", characters[index])]
        )
    await run.create_client().call_method(
        client.noop_method, intent=UNKNOWN_SESSION, headers={SESSION_ID_HEADER: "".join(characters)}
    )


@define_scenario("missing-session", SESSION_REVISIONS)
async def omit_session_id(run: ScenarioRun) -> None:
    """Make a request with no session ID, before any initialize."""
    client, _ = await _open_session(run)
    # A session ID in the response may belong to another client, so it is neither used nor deleted.
    await run.create_client().call_method(get_list_method(client), intent=NO_SESSION)
