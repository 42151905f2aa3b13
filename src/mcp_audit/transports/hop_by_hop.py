"""The request headers that apply to one connection only, which a proxy must not forward (RFC 9110, section 7.6.1)."""

from mcp_audit.wire.headers import Headers

HOP_BY_HOP_HEADERS = frozenset(("keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"))
# The upstream connection persists exactly as the client's does, so these values of Connection are also the proxy's own.
PERSISTENCE_OPTIONS = frozenset(("keep-alive", "close"))
# If Connection could remove these, the server would frame or route the request differently from the proxy.
_PROTECTED_HEADERS = frozenset(("connection", "content-length", "host", "transfer-encoding"))


def apply_hop_by_hop_changes(headers: Headers) -> dict[str, str | None]:
    """Edit `headers` for forwarding. Return the new value of each changed header, or None if it was removed."""
    options = [option.strip() for option in headers.get("connection", "").lower().split(",")]
    removed_names = (HOP_BY_HOP_HEADERS.union(options) - _PROTECTED_HEADERS) & headers.keys()
    # An upgrade is relayed as a tunnel, except to cleartext HTTP/2, after which nothing could be audited.
    is_upgrade = "upgrade" in options and headers.get("upgrade", "h2c").lower() != "h2c"
    if is_upgrade:
        removed_names -= {"upgrade"}
    changes: dict[str, str | None] = dict.fromkeys(removed_names)
    kept_options = [name for name in options if name in PERSISTENCE_OPTIONS or (is_upgrade and name == "upgrade")]
    if "connection" in headers and kept_options != options:
        changes["connection"] = ", ".join(kept_options) or None
    for name, value in changes.items():
        if value is None:
            del headers[name]
        else:
            headers[name] = value
    return changes
