"""Rules for `--rules`. They run in the audit process, so they can also patch its system clock."""

import time

from mcp_audit.rules import CLIENT, MUST, on, rule


@rule("trouble", MUST, CLIENT, on.message(sender=CLIENT, method="tools/call"))
def check_trouble(message):
    """Shifts the clock or raises KeyError, as the call's arguments request."""
    arguments = message.params["arguments"]
    if "step_clock" in arguments:
        original_time, step = time.time, arguments["step_clock"]
        time.time = lambda: original_time() + step
    if "throw" in arguments:
        raise KeyError(arguments["throw"])
