"""Decides whether mitmproxy's configuration allows the fast relay."""

import os

from mitmproxy import ctx

from mcp_audit.errors import UserError
from mcp_audit.transports.mitm import compat
from mcp_audit.transports.mitm.fast_layer import is_mode_supported

# The fast relay honours these options, or they do not concern its connections. Any other one selects flows.
_COMPATIBLE_OPTIONS = frozenset(
    (
        *("block_global", "block_private", "listen_host", "listen_port", "mode", "tcp_timeout"),
        *("command_history", "confdir", "flow_detail", "scripts", "termlog_verbosity"),
        *("connection_strategy", "keep_host_header", "onboarding", "onboarding_host", "stream_large_bodies"),
        *("http2", "http2_ping_keepalive", "http3"),
        *("cert_passphrase", "certs", "ciphers_client", "key_size", "upstream_cert"),
        *("tls_ecdh_curve_client", "tls_version_client_max", "tls_version_client_min"),
        *("ssl_insecure", "ssl_verify_upstream_trusted_ca", "ssl_verify_upstream_trusted_confdir"),
    )
)
# These options change, restrict or save traffic, so even `mcp_fast=true` must not bypass them.
_FLOW_OPTIONS = (
    *("allow_hosts", "anticache", "anticomp", "block_list", "body_size_limit", "connect_addr", "hardump"),
    *("ignore_hosts", "intercept", "map_local", "map_remote", "modify_body", "modify_headers", "proxyauth"),
    *("save_stream_file", "server_replay", "stickyauth", "stickycookie", "tcp_hosts", "upstream_auth"),
    *("ciphers_server", "client_certs", "tls_ecdh_curve_server", "tls_version_server_max", "tls_version_server_min"),
)
_KEY_LOG_VARIABLES = ("MITMPROXY_SSLKEYLOGFILE", "SSLKEYLOGFILE")


def select_relay(fast: bool | None) -> tuple[bool, str]:
    """Return whether to use the fast relay, and the log line that says why. `fast` is the setting."""
    if fast is not None:
        return fast, f"using {'the fast relay' if fast else 'mitmproxy flows'}, as mcp_fast is {str(fast).lower()}"
    if consumers := _list_flow_consumers():
        return False, f"using mitmproxy flows, which are slower than the fast relay, for {', '.join(consumers)}"
    return True, "using the fast relay, as nothing needs mitmproxy flows (mcp_fast=false selects them)"


def validate_fast_relay() -> None:
    """Raise UserError if anything is configured that `mcp_fast=true` must not bypass."""
    options = ctx.options
    bypassed = [name for name in _FLOW_OPTIONS if name in options and options.has_changed(name)]
    bypassed += ["another script"] * (len(options.scripts) > 1)
    bypassed += ["this user interface"] * (not compat.is_mitmdump())
    if bypassed:
        raise UserError(f"mcp_fast makes no flows, so it would bypass {', '.join(bypassed)}; leave one of them out")


def is_flow_log_configured() -> bool:
    """Return whether the user gave `flow_detail`, even with its default value."""
    return compat.is_option_set("flow_detail")


def _list_flow_consumers() -> list[str]:
    options = ctx.options
    if not compat.is_mitmdump():
        return ["this user interface"]
    names = sorted(name for name in options.keys() - _COMPATIBLE_OPTIONS if not name.startswith("mcp_"))
    consumers = [name for name in names if options.has_changed(name)]
    consumers += ["flow_detail"] * (is_flow_log_configured() and options.flow_detail > 0)
    consumers += ["another script"] * (len(options.scripts) > 1 or compat.has_third_party_hooks())
    consumers += [name for name in _KEY_LOG_VARIABLES if os.environ.get(name)]
    modes = [compat.ProxyMode.parse(spec) for spec in options.mode]
    if not any(map(is_mode_supported, modes)):
        consumers += sorted({f"{mode.type_name} mode" for mode in modes})
    return consumers
