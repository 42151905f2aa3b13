"""Warns when an OAuth login cannot work through a reverse proxy."""

from contextlib import suppress
from urllib.parse import urlsplit

from mcp_audit.audit.engine import Audit
from mcp_audit.protocol import hooks as on
from mcp_audit.protocol.model import Exchange
from mcp_audit.wire import jsonrpc
from mcp_audit.wire.challenge import parse_bearer_challenge

_WARNING = (
    "The server's OAuth metadata names its own address, not the proxy's, so SDK clients refuse to log in. Add --oauth "
    "(for the addon, mcp_oauth=true) to log in through the proxy. A token that the client already has works without it."
)


def watch_oauth_mismatch(audit: Audit) -> None:
    """A client fetches `resource_metadata` without the proxy, so the challenge may be the only evidence."""

    def check_url(exchange: Exchange, url: object) -> None:
        request = exchange.request
        with suppress(ValueError):
            if urlsplit(str(url)).netloc == urlsplit(request.url).netloc != request.headers.get("host"):
                audit.context.add_note(_WARNING)

    def check_challenge(exchange: Exchange) -> None:
        if "authorization" not in exchange.request.headers:
            check_url(exchange, (parse_bearer_challenge(exchange.reply_headers) or {}).get("resource_metadata"))

    def check_metadata(exchange: Exchange) -> None:
        with suppress(ValueError):
            check_url(exchange, jsonrpc.get_object_at(jsonrpc.parse_json(exchange.body)).get("resource"))

    audit.add_listener(on.head(status=401), check_challenge)
    audit.add_listener(on.end(role="metadata", status=200), check_metadata)
