"""The audit step of action.yml: runs `mcp-audit`, and writes the job summary and the step's outputs."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_SUMMARY_BYTES = 1 << 20  # GitHub rejects a larger summary
REPORT_NAMES = ("audit.html", "audit.json", "audit.md", "audit.sarif")


def split_input(name: str) -> list[str]:
    try:
        return shlex.split(os.environ[f"INPUT_{name.upper()}"].replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"the input `{name}` has invalid shell quoting: {error}") from error


def build_arguments(report_directory: Path) -> list[str]:
    """Raise ValueError for invalid inputs."""
    url, server, client = os.environ["INPUT_URL"].strip(), split_input("server"), split_input("client")
    if bool(url) == bool(server):
        raise ValueError("give exactly one of the inputs `url` and `server`")
    options = [*(f"--report={report_directory / name}" for name in REPORT_NAMES), *split_input("args")]
    if client:
        return ["run", url or f"--server={shlex.join(server)}", *options, "--", *client]
    return ["probe", url, *options] if url else ["probe", *options, "--", *server]


def is_conclusive(report_path: Path) -> bool:
    if not report_path.exists():
        return False
    report = json.loads(report_path.read_bytes())
    return report["verdict"]["status"] != "inconclusive" and not (report["incomplete"] or report["command_failure"])


def main() -> int:
    report_directory = Path(tempfile.mkdtemp(prefix="mcp-audit-", dir=os.environ["RUNNER_TEMP"]))
    try:
        status = subprocess.call([sys.executable, "-P", "-m", "mcp_audit", *build_arguments(report_directory)])
    except ValueError as error:
        print(f"mcp-audit: {error}", file=sys.stderr)
        status = 2
    if (summary_path := report_directory / "audit.md").exists():
        with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("a", encoding="utf-8") as summary:
            summary.write(summary_path.read_bytes()[:MAX_SUMMARY_BYTES].decode(errors="ignore"))
    outputs = {
        "exit-status": status,
        "report-directory": report_directory,
        "is-conclusive": json.dumps(is_conclusive(report_directory / "audit.json")),
    }
    with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8") as output:
        output.writelines(f"{name}={value}\n" for name, value in outputs.items())
    return status


if __name__ == "__main__":
    sys.exit(main())
