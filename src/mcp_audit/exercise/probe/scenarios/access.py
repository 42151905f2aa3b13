"""Scenarios for origin validation and authorization."""

from mcp_audit.exercise.probe.budget import InconclusiveError, SkipError
from mcp_audit.exercise.probe.http_transport import OutgoingRequest
from mcp_audit.exercise.probe.oauth.metadata import list_resource_metadata_urls
from mcp_audit.exercise.probe.response_reader import ResponseReader
from mcp_audit.exercise.probe.scenario import NAME_PREFIX, ScenarioRun, define_scenario, get_list_method
from mcp_audit.exercise.probe.scenarios.transport import STREAMABLE_REVISIONS
from mcp_audit.exercise.probe.target import TOKEN_VARIABLE
from mcp_audit.protocol.oauth.urls import RESOURCE_METADATA_PATH
from mcp_audit.protocol.revisions import HTTP, LEGACY_SSE
from mcp_audit.rules.probing.intents import BAD_TOKEN, UNUSUAL
from mcp_audit.wire.challenge import parse_bearer_challenge
from mcp_audit.wire.headers import JSON

_ANONYMOUS_HEADERS = {"authorization": None, "cookie": None}


@define_scenario("foreign-origin", transports=[HTTP, LEGACY_SSE])
async def send_foreign_origin(run: ScenarioRun) -> None:
    """Send a request with a foreign Origin header."""
    client = await run.open_client()
    await client.call_method(client.noop_method, intent=UNUSUAL, headers={"origin": f"https://{NAME_PREFIX}.invalid"})


@define_scenario("bad-token", STREAMABLE_REVISIONS)
async def send_invalid_tokens(run: ScenarioRun) -> None:
    """In an open session, send no token, then an invalid token."""
    if not run.context.target.headers.get("authorization", "").lower().startswith("bearer "):
        raise SkipError(f"there is no bearer token to compare with: use --login, or set {TOKEN_VARIABLE}")
    client, anonymous_client = await run.open_client(), run.create_client()
    anonymous_client.header_overrides = _ANONYMOUS_HEADERS
    response = await anonymous_client.call_method(get_list_method(client), intent=UNUSUAL)
    if response.status == 400 and not run.is_stateless:  # the server checks the session before the token
        response = await anonymous_client.initialize(UNUSUAL)
    if response.is_missing and response.status != 401:
        raise InconclusiveError("a request without a token got no response")
    if response.status != 401:
        raise SkipError(f"a request without a token gets HTTP {response.status}, so it is not known to need one")
    await _fetch_metadata(run, response)
    for token in (None, f"Bearer {NAME_PREFIX}-made-up"):
        await client.call_method(
            get_list_method(client), intent=BAD_TOKEN, headers=_ANONYMOUS_HEADERS | {"authorization": token}
        )


async def _fetch_metadata(run: ScenarioRun, rejection: ResponseReader) -> None:
    """Fetch the protected resource metadata after the 401 `rejection`, but only from the server's origin."""
    target, transport = run.context.target, run.create_client().transport
    for reference in list_resource_metadata_urls(target, parse_bearer_challenge(rejection.headers) or {}):
        if (url := target.resolve_url(reference)) is not None and RESOURCE_METADATA_PATH in url.path:
            timeout = run.context.budget.timeout / 2
            response = await transport.send_request(
                OutgoingRequest("GET", url, _ANONYMOUS_HEADERS | {"accept": JSON}), timeout
            )
            await response.read(timeout)
            if response.is_success:
                return
