"""Loads the message schemas through a short-lived child process, whose memory is then returned in full."""

import pickle
import subprocess
import sys

from mcp_audit.protocol.message_schemas import export_schemas, install_schemas


def load_schemas() -> None:
    """Take about half a second now, so that the first messages are not delayed."""
    command = [sys.executable, "-P", "-m", __name__]
    install_schemas(pickle.loads(subprocess.run(command, capture_output=True, check=True).stdout))


if __name__ == "__main__":
    pickle.dump(export_schemas(), sys.stdout.buffer)
