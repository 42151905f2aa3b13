"""The hooks of OAuth rules. The hooks in protocol/hooks.py do not fire for an authorization server's traffic."""

from mcp_audit.protocol.hooks import Filter, Hook
from mcp_audit.protocol.oauth.model import LoginUpdate, OAuthExchange, TokenUse


def oauth_exchange(*, endpoint: Filter = None) -> Hook[OAuthExchange]:
    """Fires when the response of an OAuth endpoint has ended, and the state of its login is updated."""
    return Hook("oauth_exchange", {"endpoint": endpoint})


def token_use(*, outcome: Filter = None) -> Hook[TokenUse]:
    """Fires when the state of an access token changes, and not for each call.

    `outcome` is "sent" or "accepted" (once for each server), "expired" (accepted after its expiry), "rejected" (each
    401), "misplaced" (not sent as a Bearer credential), "omitted" (a 401 for a request without the new token), or
    "forwarded" (by the MCP server, to another origin).
    """
    return Hook("token_use", {"outcome": outcome})


def login_step(*, name: Filter = None) -> Hook[LoginUpdate]:
    """Fires for each step of a login, after the rules for its exchange. Not for rules."""
    return Hook("login_step", {"name": name})
