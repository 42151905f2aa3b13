"""What the user chose for a login, and the error of a failed one."""

from dataclasses import dataclass, field

CLIENT_SECRET_VARIABLE = "MCP_AUDIT_CLIENT_SECRET"


class OAuthError(Exception):
    """A step of discovery, login or refresh failed. The message names the cause and may quote the server."""


@dataclass(frozen=True, slots=True)
class LoginOptions:
    uses_browser: bool = True  # False for the client credentials grant
    client_id: str = ""  # empty for dynamic registration
    client_secret: str = field(default="", repr=False)
    issuer: str = ""  # the only authorization server that may be used
    scope: str = ""  # requested in addition to the scopes that the server asks for
    redirect_port: int = 0
    timeout: float = 300.0  # for the redirect from the browser, in seconds
