"""The options of a command that connects to a server as its client: headers, CA, token and OAuth login."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from mcp_audit.cli import options
from mcp_audit.errors import UserError
from mcp_audit.exercise.probe.oauth.options import CLIENT_SECRET_VARIABLE, LoginOptions

if TYPE_CHECKING:
    from mcp_audit.exercise.probe.target import Target

_LOGIN_PARAMETERS = ("client_id", "issuer", "scope", "grant", "redirect_port", "login_timeout")
_OPTIONS = (
    click.option("--header", "-H", metavar="'NAME: VALUE'", multiple=True, help="Send this header. Repeatable."),
    click.option("--ca", type=options.FILE, help="Trust the CA in this PEM file instead of the public CAs."),
    click.option("--login", is_flag=True, help="Log in with OAuth. Tokens stay in memory."),
    click.option(
        "--client-id",
        metavar="ID",
        envvar="MCP_AUDIT_CLIENT_ID",
        show_envvar=True,
        help=f"Log in as this client instead of registering one. Its secret is read from {CLIENT_SECRET_VARIABLE}.",
    ),
    click.option(
        "--issuer",
        metavar="URL",
        envvar="MCP_AUDIT_ISSUER",
        show_envvar=True,
        help="Log in only at this authorization server. Required with a client secret.",
    ),
    click.option("--scope", multiple=True, help="Also request this OAuth scope. Repeatable."),
    click.option(
        "--grant",
        type=click.Choice(["authorization-code", "client-credentials"]),
        help="Default: client-credentials if there is a client secret.",
    ),
    click.option(
        "--redirect-port",
        type=click.IntRange(0, 65535),
        default=0,
        metavar="PORT",
        help="The port of the redirect URI, http://127.0.0.1:PORT/callback.  [default: a free port]",
    ),
    click.option(
        "--login-timeout",
        type=click.FloatRange(0, 86_400, min_open=True),
        default=300,
        metavar="SECONDS",
        help="For the login in the browser.  [default: 300]",
    ),
)


def credential_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options that `pop_credentials` reads."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def reject_credentials(option_values: dict[str, Any]) -> None:
    """Remove the credential options from `option_values`. Raise UserError if the command line has one."""
    for name in ("header", "ca", "login", *_LOGIN_PARAMETERS):
        del option_values[name]
        if click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise UserError(
                f"--{name.replace('_', '-')} needs a URL: a stdio server gets credentials from its environment"
            )


def pop_credentials(url: str, option_values: dict[str, Any]) -> tuple[Target, LoginOptions | None]:
    """Remove the credential options from `option_values`. Return the target, and the options for `log_in` or None."""
    from mcp_audit.exercise.probe.target import TOKEN_VARIABLE, parse_target

    values = {name: option_values.pop(name) for name in ("header", "ca", "login", *_LOGIN_PARAMETERS)}
    target = parse_target(url, values["header"], os.environ.get(TOKEN_VARIABLE, ""), values["ca"])
    if not values["login"]:
        for name in _LOGIN_PARAMETERS:
            if click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE:
                raise UserError(f"--{name.replace('_', '-')} needs --login")
        return target, None
    if "authorization" in target.headers:
        raise UserError(f"--login cannot be combined with {TOKEN_VARIABLE}, an Authorization header or a URL password")
    secret = os.environ.get(CLIENT_SECRET_VARIABLE, "").strip()
    if secret and not values["client_id"]:
        raise UserError(f"{CLIENT_SECRET_VARIABLE} needs --client-id or MCP_AUDIT_CLIENT_ID")
    if values["grant"] == "client-credentials" and not secret:
        raise UserError(f"--grant client-credentials needs {CLIENT_SECRET_VARIABLE}")
    return target, LoginOptions(
        uses_browser=not secret or values["grant"] == "authorization-code",
        client_id=values["client_id"] or "",
        client_secret=secret,
        issuer=values["issuer"] or "",
        scope=" ".join(values["scope"]),
        redirect_port=values["redirect_port"],
        timeout=values["login_timeout"],
    )
