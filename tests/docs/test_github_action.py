"""action.yml: its shell steps run as on a runner, and actionlint accepts it and the documented workflow."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support.ops_helpers import requires_programs
from support.origin import Origin
from support.processes import DEMO_SERVER, ROOT

ACTION = YAML(typ="safe").load(ROOT / "action.yml")
INSTALL_STEP, AUDIT_STEP, _ = ACTION["runs"]["steps"]
pytestmark = pytest.mark.timeout(300)


def run_step(step, runner_temp, workspace, inputs):
    """Return the completed process and the step's outputs."""
    values = {name: entry["default"] for name, entry in ACTION["inputs"].items()} | inputs
    environment = {name: values[re.fullmatch(r"\${{ inputs\.(\S+) }}", text)[1]] for name, text in step["env"].items()}
    environment |= {"RUNNER_TEMP": str(runner_temp), "GITHUB_ACTION_PATH": str(ROOT)}
    environment |= {"GITHUB_OUTPUT": str(workspace / "output"), "GITHUB_STEP_SUMMARY": str(workspace / "summary")}
    (workspace / "output").touch()
    command = "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]
    completed = subprocess.run(
        command, cwd=workspace, env=os.environ | environment, input="", capture_output=True, text=True
    )
    return completed, dict(line.split("=", 1) for line in (workspace / "output").read_text().splitlines())


@pytest.fixture(scope="module")
def runner_temp(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runner")
    completed, _ = run_step(INSTALL_STEP, directory, directory, {"python-version": sys.executable})
    assert completed.returncode == 0, completed.stderr
    return directory


def test_client_input_runs_client_and_writes_summary(runner_temp, tmp_path):
    code = "from support.http_client import HttpClient\nwith HttpClient('{url}') as client: client.call()"
    client = "env", f"PYTHONPATH={ROOT / 'tests'}", sys.executable, "-c", code
    with Origin(tmp_path) as server:
        inputs = {"url": server.url, "client": shlex.join(client)}
        completed, outputs = run_step(AUDIT_STEP, runner_temp, tmp_path, inputs)
    assert (completed.returncode, outputs["exit-status"], outputs["is-conclusive"]) == (0, "0", "true"), completed
    assert "passed" in (tmp_path / "summary").read_text().lower()


def test_probe_with_finding_fails_step_and_writes_sarif(runner_temp, tmp_path):
    code = f"print('banner', flush=True); from {DEMO_SERVER[-1]} import make_server; make_server().run()"
    inputs = {"server": shlex.join([sys.executable, "-c", code]), "args": "--scenario 'lists' --revision 2025-11-25"}
    completed, outputs = run_step(AUDIT_STEP, runner_temp, tmp_path, inputs)
    assert (completed.returncode, outputs["exit-status"], outputs["is-conclusive"]) == (1, "1", "true"), completed
    [run] = json.loads(Path(outputs["report-directory"], "audit.sarif").read_text())["runs"]
    assert "stdout-not-mcp" in [result["ruleId"] for result in run["results"]]
    assert "stdout-not-mcp" in (tmp_path / "summary").read_text()


@pytest.mark.parametrize(("inputs", "expected"), [({}, "exactly one of"), ({"server": "'a"}, "`server` has invalid")])
def test_invalid_input_is_inconclusive(runner_temp, tmp_path, inputs, expected):
    completed, outputs = run_step(AUDIT_STEP, runner_temp, tmp_path, inputs)
    assert (completed.returncode, outputs["is-conclusive"]) == (2, "false") and expected in completed.stderr


@requires_programs("actionlint")
def test_actionlint_accepts_action_and_documented_workflow(tmp_path):
    workflows = tmp_path / ".github" / "workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    documented = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.DOTALL)[1]
    (workflows / "documented.yml").write_text(documented.replace("OWNER/mcp-audit@COMMIT", "./"))
    # actionlint checks only the metadata of an action, so its steps are also checked as a workflow.
    trigger = {"workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(json.dumps({"on": trigger, "jobs": {"audit": job}}))
    completed = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
