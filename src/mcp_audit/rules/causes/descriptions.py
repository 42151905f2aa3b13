"""Extracts the details that explain a failed call. Returned traffic text is unmasked."""

import html
import re

from mcp_audit.protocol.model import Exchange, Message
from mcp_audit.rules.quoting import show
from mcp_audit.wire.headers import parse_media_type

_MAX_SCANNED_BYTES = 64 << 10
_TITLE_PATTERNS = [re.compile(rf"<{tag}\b[^<>]*+>([^<]++)</", re.IGNORECASE) for tag in ("title", "h1")]
_HTML_START_PATTERN = re.compile(rb"\s*+<(?:!doctype html|html)", re.IGNORECASE)
# Other values of the Server header, such as uvicorn, name the origin server.
_INTERMEDIARY_PATTERN = re.compile(
    r"nginx|openresty|tengine|cloudflare|cloudfront|envoy|haproxy|traefik|caddy|varnish|squid|akamai|awselb|kong"
    r"|apisix|gateway|proxy|google frontend|vercel|netlify|fastly|sucuri|big-?ip|apache(?!-coyote)",
    re.IGNORECASE,
)


def get_tool_name(request: Message) -> str | None:
    name = request.params.get("name")
    return name if request.method == "tools/call" and type(name) is str else None


def describe_request(request: Message) -> str:
    """Return the quoted method of `request`, with the tool's name if it has one."""
    name = get_tool_name(request)
    return show(request.method) if name is None else f"{show(request.method)} of {show(name)}"


def find_intermediary(exchange: Exchange) -> str:
    """Return the Server or Via response header if it names a proxy, gateway or CDN, otherwise an empty string."""
    server = exchange.reply_headers.get("server", "")
    return server if _INTERMEDIARY_PATTERN.search(server) else exchange.reply_headers.get("via", "")


def describe_intermediary(exchange: Exchange) -> str:
    """Return a clause that names the intermediary of `exchange`, or an empty string."""
    intermediary = find_intermediary(exchange)
    return f", through {show(intermediary)}" if intermediary else ""


def has_html_body(exchange: Exchange) -> bool:
    if _HTML_START_PATTERN.match(exchange.body):
        return True
    media_type = parse_media_type(exchange.reply_headers.get("content-type", ""))
    return media_type == "text/html" and exchange.body.lstrip().startswith(b"<")


def find_page_title(exchange: Exchange) -> str:
    """Return the title or first heading of the HTML response body, or an empty string."""
    page = exchange.body[:_MAX_SCANNED_BYTES].decode(errors="replace")
    match = next(filter(None, (pattern.search(page) for pattern in _TITLE_PATTERNS)), None)
    return html.unescape(match[1]).strip() if match else ""
