"""Masks a server's stderr in its wrapper, which is the only process of ours that has the server's environment."""

import os
from collections.abc import Sequence


def mask_server_stderr(command: Sequence[str], text: str) -> str:
    from mcp_audit.privacy.process_secrets import mask_stderr  # only after a crash, so that a wrapper starts fast

    return mask_stderr(text, os.environ, command)
