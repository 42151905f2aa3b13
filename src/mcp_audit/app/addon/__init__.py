"""The addon as mitmdump, mitmweb and the mitmproxy console load it."""

from functools import cache
from pathlib import Path


@cache
def get_addon() -> object:
    """Return the one instance, so that an audit survives a reload of the script."""
    from mcp_audit.app.addon.addon import McpAudit

    return McpAudit()


def get_script_path() -> Path:
    """Return the file for `mitmdump -s`: the copy in the wheel, or else the one in the checkout."""
    installed_path = Path(__file__).with_name("mcp_audit_addon.py")
    return installed_path if installed_path.exists() else Path(__file__).parents[4] / "addons" / "mcp_audit.py"
