"""The script for `mitmdump -s`. docs/proxy.md lists its options, which all begin with `mcp_`.

Any installation of mitmproxy may load this file, so it must also run on older versions of Python.
"""

import logging
import shlex
import shutil
import sys
from pathlib import Path

SCRIPT_PATH = Path(__file__).resolve()

# mitmproxy puts this directory first on the import path, where this file would shadow the package of the same name.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != SCRIPT_PATH.parent]


def get_working_command() -> str:
    """Return a command that runs this script in a mitmproxy that has the package mcp_audit."""
    arguments = f"-s {shlex.quote(str(SCRIPT_PATH))}"
    for directory in SCRIPT_PATH.parents:
        for name in ("bin", "Scripts", ".venv/bin", ".venv/Scripts"):
            mitmdump = shutil.which("mitmdump", path=directory / name)
            is_own_environment = (directory / name).parent == Path(sys.prefix).resolve()
            if mitmdump and shutil.which("mcp-audit", path=directory / name) and not is_own_environment:
                return f"{shlex.quote(mitmdump)} {arguments}"
        if (directory / "src" / "mcp_audit").is_dir():
            return f"uv tool run --from {shlex.quote(str(directory))} mitmdump {arguments}"
    return f"uv tool run --from PATH_OR_GIT_URL_OF_MCP_AUDIT mitmdump {arguments}"


try:
    from mcp_audit.app.addon import get_addon

    addons = [get_addon()]
except ImportError as error:  # during start-up, mitmproxy exits on any error in its log
    logging.getLogger(__name__).error(
        f"mcp-audit: this mitmproxy cannot import {error.name or error}; run: {get_working_command()}"
    )
