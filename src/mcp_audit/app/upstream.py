"""The server behind `run` and `sweep`: a URL, the command of a stdio server, or a capture."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar


@dataclass(frozen=True, slots=True)
class HttpUpstream:
    url: str
    port: int = 0  # of the proxy
    ca_file: Path | None = None

    placeholder: ClassVar[str] = "{url}"  # in the client's command
    variable: ClassVar[str] = "MCP_AUDIT_URL"


@dataclass(frozen=True, slots=True)
class StdioUpstream:
    command: Sequence[str]
    name: str

    placeholder: ClassVar[str] = "{command}"
    variable: ClassVar[str] = "MCP_AUDIT_COMMAND"


@dataclass(frozen=True, slots=True)
class MockUpstream:
    """A capture that is served over HTTP, at its recorded pace."""

    path: Path
    server_filter: str | None
    port: int = 0

    placeholder: ClassVar[str] = HttpUpstream.placeholder
    variable: ClassVar[str] = HttpUpstream.variable


type Upstream = HttpUpstream | StdioUpstream | MockUpstream


def build_mock_command(path: Path, server_filter: str | None, is_paced: bool) -> list[str]:
    """Return the command that serves the capture at `path` on stdio."""
    options = [f"--recorded-server={server_filter}"] * (server_filter is not None) + ["--paced"] * is_paced
    return [sys.executable, "-P", "-m", "mcp_audit", "mock", "--stdio", *options, str(path.absolute())]
