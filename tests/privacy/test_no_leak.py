"""Secrets in every part of the traffic are absent from all outputs, and masking changes no verdict."""

import base64
import gzip
import json
from urllib.parse import quote

import pytest

from mcp_audit.audit.factory import create_audit
from mcp_audit.cli.options import FORMATS
from mcp_audit.config.settings import Settings
from mcp_audit.observations.types import Stop
from mcp_audit.reports.build import Reporter
from mcp_audit.reports.output import render_report
from support.capturing import check_files, get_verdicts, invoke_cli, read_rows, record_observations, split_chunks
from support.conversation import (
    STATELESS_REVISION,
    Conversation,
    call,
    error,
    event,
    notification,
    prime,
    request,
    result,
    to_stateless,
)

SECRET_MARKER = "Zq7Xw"  # the prefix and suffix of every secret
MASK_PATTERNS = [r"acct-\w+"]


def make_secret(name, separator="-"):
    return f"{SECRET_MARKER}{name}{separator}4f9a1c2b8d7e{SECRET_MARKER}"


TOKEN, SESSION, COOKIE, KEY, PASSWORD = (
    make_secret("token", "/+"),
    *map(make_secret, ("session", "cookie", "key", "password")),
)
URL = f"http://mcp.test/s/{make_secret('path')}/mcp?api_key={make_secret('query')}"
CREDENTIALS = {"authorization": f"Bearer {TOKEN}", "cookie": f"sid={COOKIE}", "x-api-key": KEY}
ECHO = f"{TOKEN} {quote(TOKEN, safe='')} x{SESSION}y {COOKIE} {KEY} {PASSWORD} {URL} acct-{SECRET_MARKER}"


def make_log_notification(data):
    return notification("message", level="info", data=data)


def make_text_result(id, content):
    return result(id, {"content": [{"type": "text", "text": content}]})


def build_streamable_conversation():
    conversation = Conversation(session=SESSION, url=URL).handshake()
    schema = {"type": "object", "properties": {"password": {"type": "string", "pattern": f"^{SECRET_MARKER[0]}"}}}
    conversation.post(request(1, "tools/list"), CREDENTIALS).json(
        result(1, {"tools": [{"name": "work", "inputSchema": schema}]})
    )
    response = conversation.post(call(2, password=PASSWORD), CREDENTIALS)
    response.stream(headers={"set-cookie": f"next={make_secret('set')}; HttpOnly", "x-debug": TOKEN})
    response.send(
        prime(f"{SESSION}_1"),
        event(make_log_notification(ECHO), id=f"{SESSION}_1"),
        f": {TOKEN}\n{KEY}: 1\n\n".encode(),
    )
    response.send(event(json.dumps(make_log_notification(ECHO)).replace("/", "\\/").encode(), id=f"{SESSION}2"))
    response.send(f'data: {{"a": "{TOKEN[:14]}'.encode()).cut()
    token_result = make_text_result(2, json.dumps({"access_token": make_secret("issued")}))
    conversation.get(f"{SESSION}2", CREDENTIALS).stream(event(token_result, id=f"{SESSION}3")).end()
    compressed = gzip.compress(event(f"not JSON {ECHO}".encode()) + event(make_text_result(3, ECHO)))
    conversation.post(call(3, password=SECRET_MARKER[1:] + SECRET_MARKER), CREDENTIALS).stream(
        compressed, headers={"content-encoding": "gzip"}
    ).end()
    conversation.post(call(4, name=TOKEN), CREDENTIALS).json(error(TOKEN, "bad", ECHO), 500)
    conversation.post(call(5), CREDENTIALS).status(
        307, {"location": f"/mcp/?session_id={SESSION}&token={make_secret('moved')}"}
    )
    conversation.post(call(6), CREDENTIALS).stream(ECHO.encode(), headers={"content-encoding": "unheard-of"}).end()
    conversation.post(request(KEY, TOKEN), CREDENTIALS).head(200, {"content-type": f"text/{KEY}"}).send(
        b"\xff" + ECHO.encode()
    ).end()
    conversation.post(call(7), CREDENTIALS | {"mcp-protocol-version": KEY}).stream(event(result(7), type=KEY)).end()
    other = conversation.add_client(make_secret("other")).handshake()
    other.get(f"{SESSION}_1").stream(event(token_result, id=f"{SESSION}3")).end()
    return conversation


def build_stateless_conversation():
    conversation = Conversation(STATELESS_REVISION)
    properties = {
        name: {"type": kind, "x-mcp-header": name.title()}
        for name, kind in (("password", "string"), ("jwt", "integer"), ("secret", "string"))
    }
    tools = [{"name": "work", "inputSchema": {"type": "object", "properties": properties}}]
    conversation.post(to_stateless(request(1, "tools/list"))).json(to_stateless(result(1, {"tools": tools})))
    wrapped = f"=?base64?{base64.b64encode(f'é{SECRET_MARKER}'.encode()).decode()}?="
    for id, header in enumerate((SECRET_MARKER, SECRET_MARKER + "x"), 2):
        param_headers = {"mcp-param-password": header, "mcp-param-jwt": "1234", "mcp-param-secret": wrapped}
        conversation.post(
            to_stateless(call(id, password=SECRET_MARKER, jwt=1234, secret=f"é{SECRET_MARKER}")), param_headers
        ).json(to_stateless(result(id)))
    return conversation


def build_legacy_conversation():
    conversation = Conversation("2024-11-05", session=None, url="http://mcp.test/sse")
    endpoint = f"/messages/{make_secret('route')}?sessionId={SESSION}"
    stream = conversation.get().stream(event(endpoint.encode(), type="endpoint"))
    conversation.post(call(1), url=f"http://mcp.test{endpoint}").status(202)
    stream.send(event(make_text_result(1, SESSION)), event(make_text_result(1, endpoint))).end()
    return conversation


def build_stdio_conversation():
    conversation = Conversation().process("started", f"server --token={KEY}")
    return conversation.stdin(call(1, password=PASSWORD)).stdout(
        f"starting with {PASSWORD}".encode(), make_text_result(1, PASSWORD)
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "build_conversation",
    [build_streamable_conversation, build_stateless_conversation, build_legacy_conversation, build_stdio_conversation],
)
def test_secrets_are_absent_from_every_output(build_conversation, chunk_size, tmp_path):
    observations = list(
        split_chunks(
            build_conversation().observations,
            chunk_size if build_conversation is not build_legacy_conversation else max(chunk_size, 7),
        )
    )
    recording = tmp_path / "r.jsonl"
    live = record_observations(observations, recording, mask=MASK_PATTERNS)
    assert get_verdicts(check_files(recording)) == get_verdicts(live)
    outputs = {"recording": recording.read_text()}
    chunks = [(row["data"], row.get("base64")) for row in read_rows(recording) if "data" in row]
    outputs["bodies"] = "".join(
        base64.b64decode(data).decode("latin-1") if is_base64 else data for data, is_base64 in chunks
    )
    if build_conversation is not build_stdio_conversation:
        assert invoke_cli("export", recording, "-o", tmp_path / "r.har").exit_code == 0
        outputs["har"] = (tmp_path / "r.har").read_text()
        assert get_verdicts(check_files(tmp_path / "r.har")) == get_verdicts(live)
    settings = Settings(mask=MASK_PATTERNS, ui=True)
    audit = create_audit(settings)
    reporter = Reporter(audit, settings, format="html")
    for observation in [*observations, Stop(observations[-1].t)]:
        audit.feed(observation)
    outputs |= {format: render_report(reporter.build_report(), format) for format in FORMATS}
    for name, output in outputs.items():
        index = output.lower().find(SECRET_MARKER.lower())
        assert index < 0, f"{name}: {output[max(0, index - 200) : index + 100]}"


def test_masked_param_headers_equal_their_arguments(tmp_path):
    record_observations(build_stateless_conversation().observations, tmp_path / "r.jsonl")
    equal, unequal = [row for row in read_rows(tmp_path / "r.jsonl") if "tools/call" in row.get("body", "")]
    arguments, headers = json.loads(equal["body"])["params"]["arguments"], equal["headers"]
    assert headers["mcp-param-password"] == arguments["password"] != unequal["headers"]["mcp-param-password"]
    assert int(headers["mcp-param-jwt"]) == arguments["jwt"] != 1234
    assert base64.b64decode(headers["mcp-param-secret"][9:-2]).decode() == arguments["secret"]


def test_credential_split_between_events_is_not_recorded(tmp_path):
    conversation = Conversation().handshake()
    events = [
        event(make_log_notification(f"got {TOKEN[:13]}")),
        event(make_log_notification(f"{TOKEN[13:]} from you")),
        event(result(1)),
    ]
    conversation.post(call(1), CREDENTIALS).stream(*events).end()
    record_observations(conversation.observations, tmp_path / "r.jsonl")
    assert SECRET_MARKER not in (tmp_path / "r.jsonl").read_text()


@pytest.mark.parametrize("name", ["authentication", "x-github-pat", "x_api_key", "x-otp", "cf-access-jwt-assertion"])
def test_credential_header_is_not_recorded(name, tmp_path):
    conversation = Conversation().handshake()
    conversation.post(call(1), {name: KEY}).json(make_text_result(1, KEY))
    record_observations(conversation.observations, tmp_path / "r.jsonl")
    assert SECRET_MARKER not in (tmp_path / "r.jsonl").read_text()
