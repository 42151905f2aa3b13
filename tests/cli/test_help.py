"""The list of commands in `--help`."""

import pkgutil
import re

from mcp_audit.cli import commands
from support.capturing import invoke_cli


def test_help_lists_each_command_module_once_under_a_job():
    jobs_text = invoke_cli("--help").stdout.partition("Audit live traffic:")[2]
    expected = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))
    assert sorted(re.findall(r"^  ([a-z-]+) ", jobs_text, re.MULTILINE)) == expected
