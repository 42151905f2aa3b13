"""The part of OAuth that needs no credentials: fetching the discovery documents, so that the rules see them."""

from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.oauth import metadata
from mcp_audit.exercise.probe.oauth.options import OAuthError
from mcp_audit.exercise.probe.oauth.transport import OAuthTransport
from mcp_audit.exercise.probe.oauth.url_policy import quote_value


async def audit_discovery(context: ProbeContext) -> None:
    """Fetch the metadata of the server and of each issuer. Add notes on whether and how a login is possible."""
    transport, add_note = OAuthTransport(context), context.add_masked_note
    try:
        resource = await metadata.fetch_resource(transport)
    except OAuthError as error:
        add_note(f"A login would fail: {error}.")
        return
    for issuer in resource.issuers:
        try:
            document = await metadata.fetch_issuer_metadata(transport, resource, issuer)
            metadata.validate_resource(resource, context.target)
            metadata.validate_browser_login(document, context.target)
        except OAuthError as error:
            add_note(f"A browser login at {quote_value(issuer)} would fail: {error}.")
            continue
        client = "register a client" if "registration_endpoint" in document else "need --client-id"
        scope = f"the scope {quote_value(' '.join(resource.scopes))}" if resource.scopes else "no scope"
        add_note(
            f"--login would {client} at {quote_value(issuer)} and request {scope}. "
            "It adds the audit of the token exchange, and the scenarios that need a token."
        )
