"""Logs in to the target of a ProbeContext, through the browser with PKCE or by client credentials."""

import secrets
from collections.abc import Callable

from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from mcp_audit import __version__
from mcp_audit.exercise.probe.context import ProbeContext
from mcp_audit.exercise.probe.discovery import request_challenge
from mcp_audit.exercise.probe.oauth import browser, metadata
from mcp_audit.exercise.probe.oauth.grants import TokenClient
from mcp_audit.exercise.probe.oauth.options import CLIENT_SECRET_VARIABLE, LoginOptions, OAuthError
from mcp_audit.exercise.probe.oauth.transport import OAuthTransport, describe_oauth_error
from mcp_audit.exercise.probe.oauth.url_policy import quote_value, validate_url
from mcp_audit.exercise.probe.scenario import ProbeState
from mcp_audit.wire.headers import JSON
from mcp_audit.wire.jsonrpc import JsonObject

_SECRET_METHODS = ("client_secret_basic", "client_secret_post")


async def log_in(probe: ProbeState, options: LoginOptions, log: Callable[[str], None]) -> None:
    """Obtain a token, which every HttpTransport of `probe.context` then sends and renews.

    Raise OAuthError if the login fails, and UserError if the server is unreachable.
    """
    context, transport = probe.context, OAuthTransport(probe.context)
    context.register_secret(options.client_secret)
    validate_url(context.target.name, "the server URL", context.target)
    await request_challenge(probe)
    resource = await metadata.fetch_resource(transport)
    metadata.validate_resource(resource, context.target)
    document = await _select_issuer(transport, resource, options)
    scopes = [*resource.scopes, *options.scope.split()]
    if options.uses_browser and "offline_access" in metadata.get_strings(document, "scopes_supported"):
        scopes += ["offline_access"] if scopes else []  # alone, it would replace the issuer's default scopes
    scope = " ".join(dict.fromkeys(scopes))
    client_auth = _create_client_auth(options.client_id, options.client_secret, document)
    client = TokenClient(transport, document["token_endpoint"], client_auth, resource.identifier, scope)
    if options.uses_browser:
        await _run_code_grant(client, document, options, log)
    else:
        await client.request_token("client_credentials", scope=scope)
    context.token_source = client
    context.add_masked_note(f"The probe logged in at {quote_value(document['issuer'])}.")


async def _select_issuer(
    transport: OAuthTransport, resource: metadata.ProtectedResource, options: LoginOptions
) -> JsonObject:
    """Return the metadata of the first usable issuer of `resource` that `options` permits."""
    listed_issuers, target = ", ".join(map(quote_value, resource.issuers)), transport.context.target
    if options.client_secret and not options.issuer:  # otherwise the server could direct the secret anywhere
        raise OAuthError(
            f"{CLIENT_SECRET_VARIABLE} needs --issuer, to confirm its recipient; the metadata lists {listed_issuers}"
        )
    errors = []
    for issuer in resource.issuers:
        if options.issuer and issuer.removesuffix("/") != options.issuer.removesuffix("/"):
            continue
        try:
            document = await metadata.fetch_issuer_metadata(transport, resource, issuer)
            validate_url(document.get("token_endpoint"), "token_endpoint", target)
            if options.uses_browser:
                metadata.validate_browser_login(document, target)
        except OAuthError as error:
            errors.append(error)
        else:
            return document
    raise errors[0] if errors else OAuthError(f"--issuer is not among the server's issuers: {listed_issuers}")


def _create_client_auth(client_id: str, secret: str, document: JsonObject, method: object = None) -> ClientAuth:
    """Use the registered `method`, or else one that the issuer metadata `document` lists."""
    if not secret or method == "none":
        return ClientAuth(client_id, None, "none")
    supported = [method] if method else metadata.get_strings(document, "token_endpoint_auth_methods_supported")
    for candidate in _SECRET_METHODS:
        if candidate in supported or not supported:
            return ClientAuth(client_id, secret, candidate)
    raise OAuthError(f"the token endpoint accepts no client secret, only {quote_value(supported)}")


async def _run_code_grant(
    client: TokenClient, document: JsonObject, options: LoginOptions, log: Callable[[str], None]
) -> None:
    context, verifier = client.transport.context, secrets.token_urlsafe(48)
    context.register_secret(verifier)
    async with browser.RedirectListener(options.redirect_port) as listener:
        if not options.client_id:
            client.client_auth = await _register_client(client, document, listener.redirect_uri)
        try:
            url = prepare_grant_uri(
                str(validate_url(document["authorization_endpoint"], "authorization_endpoint", context.target)),
                str(client.client_auth.client_id),
                "code",
                listener.redirect_uri,
                client.scope,
                listener.state,
                code_challenge=create_s256_code_challenge(verifier),
                code_challenge_method="S256",
                resource=client.resource,
            )
        except ValueError as error:
            raise OAuthError("the metadata has an endpoint or scope that cannot be encoded in a URL") from error
        log(f"to log in, open this URL in a browser: {url}")
        browser.open_browser(url)
        parameters = await listener.wait_for_redirect(options.timeout)
    code = _get_code(context, parameters, document)
    await client.request_token(
        "authorization_code", code=code, redirect_uri=listener.redirect_uri, code_verifier=verifier
    )


def _get_code(context: ProbeContext, parameters: dict[str, str], document: JsonObject) -> str:
    """Return the code in the redirect's `parameters`. `iss` is checked first, also for an error (RFC 9207)."""
    context.register_secret(code := parameters.get("code", ""))
    issuer = parameters.get("iss")
    if issuer is None and document.get("authorization_response_iss_parameter_supported") is True:
        raise OAuthError("the authorization response has no iss, although the metadata advertises it")
    if issuer not in (None, document["issuer"]):
        raise OAuthError(
            f"the authorization response has iss {quote_value(issuer)}, not {quote_value(document['issuer'])}"
        )
    if "error" in parameters:
        raise OAuthError(f"the authorization request got {describe_oauth_error(context, parameters)}")
    if not code:
        raise OAuthError("the authorization response has no code")
    return code


async def _register_client(client: TokenClient, document: JsonObject, redirect_uri: str) -> ClientAuth:
    """Register a native client (RFC 7591), as a public client unless the issuer accepts only secrets."""
    if "registration_endpoint" not in document:
        raise OAuthError("the authorization server has no registration_endpoint: pass --client-id")
    supported = metadata.get_strings(document, "token_endpoint_auth_methods_supported")
    method = next((method for method in ("none", *_SECRET_METHODS) if method in supported), "none")
    grant_types = metadata.get_strings(document, "grant_types_supported") or ["refresh_token"]
    registration = {
        "client_name": "mcp-audit",
        "software_version": __version__,
        "application_type": "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", *({"refresh_token"} & set(grant_types))],
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
    } | ({"scope": client.scope} if client.scope else {})
    response = await client.transport.request_json(
        "registration_endpoint", document["registration_endpoint"], registration, {"content-type": JSON}
    )
    if not response.is_success:
        raise OAuthError(f"the client registration got {response.describe_failure()}")
    client_id, secret = response.document.get("client_id"), response.document.get("client_secret")
    if type(client_id) is not str or not client_id:
        raise OAuthError("the registration response has no client_id")
    registered_method = response.document.get("token_endpoint_auth_method", method)
    return _create_client_auth(client_id, secret if type(secret) is str else "", document, registered_method)
