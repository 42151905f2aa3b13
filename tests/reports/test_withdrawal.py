"""A withdrawn violation has no effect on the timeline or on a fault's outcome."""

import json
import shutil
import subprocess
from importlib.resources import files

import pytest

from support.conversation import Conversation, request, result
from support.reporting import ReportedConversation
from support.resuming import resume_call, start_call

PRINT_PIN_RULES = """
const store = new Store();
store.loadRows(JSON.parse(require("fs").readFileSync(0, "utf8")));
const lanes = [...store.sessions.values()].flatMap((session) => [...session.lanes.values()]);
console.log(JSON.stringify(lanes.flatMap((lane) => lane.pins.map((pin) => [pin.rule, lane.id]))));
"""


@pytest.mark.skipif(shutil.which("node") is None, reason="Node is not installed")
def test_withdrawal_removes_only_its_own_pin():
    conversation = ReportedConversation(ui=True).handshake()
    pings = [conversation.post(request(id, "ping")) for id in (1, 2)]
    conversation.wait(400)
    pings[0].json(result(1, {}))
    conversation.wait(2)
    sources = [files("mcp_audit.reports.page").joinpath(name).read_text() for name in ("store.js", "call_store.js")]
    script = "".join(sources) + PRINT_PIN_RULES
    rows = conversation.reporter.timeline.buffer.get_rows_since().to_json()
    process = subprocess.run(["node", "-e", script], input=rows, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == [["ping-reply-wrong", 2]]


def test_withdrawn_violation_does_not_affect_outcome():
    conversation = Conversation().handshake()
    start_call(conversation).cut()
    conversation.wait(1).get("b").status(503)
    resume_call(conversation.wait(400))
    assert "resume-refused" not in conversation.wait(2).get_findings()
    [outcome] = conversation.get_outcomes()
    assert (outcome.result, outcome.failed) == ("recovered", False)
    assert "resume-refused" not in outcome.detail
