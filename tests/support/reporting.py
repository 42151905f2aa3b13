"""Conversations for report tests."""

from mcp_audit.config.settings import Settings
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.merge import merge_reports
from mcp_audit.reports.model import FaultOutcome
from support.conversation import Conversation, call, event, prime, progress, result


class ReportedConversation(Conversation):
    """A conversation with a reporter that keeps a timeline. Keywords are settings."""

    def __init__(self, url="http://mcp.test/mcp", format="html", **settings):
        super().__init__(url=url)
        self.reporter = Reporter(self.audit, Settings(**settings), format=format)

    def build_report(self):
        self.stop()
        return self.reporter.build_report()


def add_clean_call(conversation):
    conversation.handshake().post(call(1)).stream(prime("a0", 500), event(result(1), id="a1")).end()
    return conversation


def add_resumed_call(conversation):
    """Add a call that is cut and then resumed correctly."""
    conversation.handshake().post(call(1, token="t")).stream(prime("a0", 500), event(progress("t", 1), id="a1")).cut()
    conversation.wait(0.6).get("a1").stream(event(progress("t", 2), id="a2"), event(result(1), id="a3")).end()
    return conversation


def add_violations(conversation):
    """Add one warning, priming-event-missing, and then one error, response-on-get-stream."""
    conversation.handshake().post(call(1)).stream(event(result(1), id="a1")).end()
    get_stream = conversation.get().stream(prime("g0", 500))
    conversation.post(call(2, "second")).stream(prime("b0", 500))
    get_stream.send(event(result(2), id="g1"))
    return conversation


def build_sweep_report():
    cells = [
        ("cut early", "tools/call work", "recovered", False),
        ("cut early", "tools/list", "silent", True),
        ("cut late", "tools/call work", "not-triggered", False),
    ]
    runs = []
    for index, (scenario, target, outcome, failed) in enumerate(cells):
        fault = FaultOutcome(fault=f"cut:after={index}", outcome=outcome, detail=f"story {index}", failed=failed)
        scenario_fields = {
            "scenario": scenario,
            "target": target,
            "repeat": f"mcp-audit run URL --fault {fault.fault} -- client",
        }
        runs.append(
            add_resumed_call(ReportedConversation())
            .build_report()
            .model_copy(update={"faults": [fault.model_copy(update=scenario_fields)]})
        )
    return merge_reports(runs)
