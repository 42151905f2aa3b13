"""Traffic with markup, escapes and secrets in every part of it."""

from mcp_audit.reports.model import FaultOutcome, Skipped
from support.conversation import SESSION, call, event, initialize, initialized, prime, request, result

TOKEN = "tok-4f9d1c7e2ab85036"
SECRETS = (TOKEN, SESSION)
MARKUP = (
    "</script><img src=x onerror=document.title=7>",
    "\x1b]0;x\x07\x9b2J\x00\r\u202e\uffff\ud83d",
    "``` `a` \\| | @octocat #12 [a](http://x.test) www.x.test",
    "[bold]x[/nope] ]]> <!-- {0} &amp; **b** :+1:\n# heading\n::error::x",
)


def add_escaping_traffic(conversation):
    authorized = {"authorization": f"Bearer {TOKEN}"}
    peer = {"name": MARKUP[0] + TOKEN, "version": MARKUP[1]}
    initialize_request, initialize_result = initialize(), initialized()
    initialize_request["params"]["clientInfo"] = initialize_result["result"]["serverInfo"] = peer
    handshake_response = conversation.post(
        initialize_request, authorized | {"mcp-session-id": None, "mcp-protocol-version": None}
    )
    handshake_response.json(initialize_result, headers={"mcp-session-id": SESSION})
    for text in (*MARKUP, f"x{TOKEN}x {SESSION}_1"):
        line = text.replace("\n", " ").replace("\r", " ").encode(errors="replace").decode()
        response = conversation.post(call(text, text, echo=text), authorized | {"mcp-note": line})
        response.stream(prime(line), event(request(text, text), id=line, type=line), event(line.encode()))
        response.fault(f"cut:tool={MARKUP[0]}").end("proxy", clean=False)
        conversation.get(line, authorized).stream(event(result(text, {"echo": text}), id=line)).end()
        conversation.post(request(text + "2", text), authorized).status(500)
    return conversation


def build_escaping_report(conversation):
    """Return a report that also has MARKUP in the fields that only sweeps, probes and rule messages fill."""
    report = add_escaping_traffic(conversation).build_report()
    for text in MARKUP:
        fields = dict.fromkeys(("fault", "detail", "scenario", "target", "repeat"), text)
        report.faults.append(FaultOutcome(outcome="silent", failed=True, **fields))
        report.findings.append(
            report.findings[0].model_copy(update=dict.fromkeys(("message", "server", "group"), text))
        )
        report.skipped.append(Skipped(check=text, reason=text))
        report.notes.append(text)
    return report
