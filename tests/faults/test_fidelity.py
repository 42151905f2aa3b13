"""A fault changes only what it names. Every other byte of the message and of its SSE block stays as it was."""

import json
import random
from unittest.mock import Mock

import pytest

from mcp_audit.faults.armed_fault import ArmedFault
from mcp_audit.faults.body_splitter import BodySplitter
from mcp_audit.faults.execution import FaultExecution
from mcp_audit.faults.registry import parse_fault
from mcp_audit.faults.steps import MessageChunk, RawChunk
from mcp_audit.faults.target import FaultTarget
from mcp_audit.wire.headers import JSON, SSE
from mcp_audit.wire.sse import SseParser

NUMBERS = [
    "123456789012345678901234",
    "-9223372036854775809",
    "9" * 5000,
    "1e400",
    "1E+2",
    "1.0",
    "-0",
    "0." + "3" * 40,
]
STRINGS = [r'"\ud800"', r'"\udc00\ud83d\ude00"', r'"\u00e9"', r'"\\u00e9"', r'"\/\u0041"', r'"a,\"}]:"', '""']
KEYS = ['"a"', '"a"', r'"\u0061"', '"z"', '"target"', *STRINGS]
SEEDS = range(40)


def generate_json(generator, depth=3):
    if not depth or generator.random() < 0.3:
        return generator.choice([*NUMBERS, *STRINGS, "null", "true"])
    values = [generate_json(generator, depth - 1) for _ in range(generator.randrange(5))]
    comma, colon = generator.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
    if generator.random() < 0.5:
        return f"[{comma.join(values)}]"
    return "{" + comma.join(generator.choice(KEYS) + colon + value for value in values) + "}"


def generate_template(seed):
    """A response whose result has the placeholder @ between two duplicate keys."""
    generator = random.Random(seed)
    first, last = generate_json(generator), generate_json(generator)
    return f'{{"result": {{"z":{first}@,"z":{last}}},"id":1, "jsonrpc":"2.0"}}'


def parse_losslessly(data):
    def tag_number(text):
        return "number", text

    return json.loads(data, object_pairs_hook=tuple, parse_int=tag_number, parse_float=tag_number)


def apply_fault(spec, body, content_type=JSON):
    """Return the body that the client receives."""
    armed_fault = ArmedFault(1, *parse_fault(spec), random.Random(0))
    armed_fault.pending_executions.append(
        execution := FaultExecution(armed_fault, FaultTarget(1, "call", ()), Mock(), {})
    )
    if execution.point == "request":
        assert list(execution.start_fault()) == []
    splitter = BodySplitter(200, {"content-type": content_type}, 1 << 24)
    inputs = [splitter.head, *splitter.feed(body.encode()), *splitter.close(True)]
    outputs = [output for step in inputs for output in execution.process_step(step)]
    return b"".join(output.raw for output in outputs if isinstance(output, MessageChunk | RawChunk)).decode()


@pytest.mark.parametrize(
    ("content_type", "framing"),
    [(JSON, "%s\n"), (SSE, "\ufeffdata:%s\r\nx-trace: 1\r\n:note\r\nretry: 007\r\nid: 1\r\n\r\n")],
    ids=["json", "sse"],
)
@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [("value=1e400", ',"target" : [1.0]', ',"target" : 1e400'), ("remove", ', "target":{}', "")],
    ids=["set", "remove"],
)
def test_rewrite_of_random_json_changes_only_the_named_field(content_type, framing, edit, before, after):
    for seed in SEEDS:
        template = framing % generate_template(seed)
        output = apply_fault(f"rewrite:path=result.target,{edit}", template.replace("@", before), content_type)
        assert output == template.replace("@", after), seed


@pytest.mark.parametrize(
    ("form", "content_type"),
    [
        *((form, SSE) for form in ("crlf", "cr", "comments", "bom", "multiline", "split-character", "json")),
        *((form, JSON) for form in ("split-character", "sse")),
    ],
)
def test_reframe_of_random_json_preserves_numbers_strings_and_keys(form, content_type):
    for seed in SEEDS:
        message = generate_template(seed).replace("@", r',"text":"\u00e9"')
        body = f"data: {message}\n\n" if content_type == SSE else message
        output = apply_fault(f"reframe:as={form}", body, content_type)
        assert output != body
        if form == "sse" or (content_type == SSE and form != "json"):
            [output] = [frame.data for frame in SseParser().feed(output.encode()) if frame.data]
        assert parse_losslessly(output) == parse_losslessly(message), seed


@pytest.mark.parametrize(
    ("edit", "body", "expected"),
    [
        ("path=b,value=-0", '{ "a":1.0 }', '{ "a":1.0,"b":-0 }'),
        ("path=a.b,value=text", '{"a":{}}', '{"a":{"b":"text"}}'),
        ("path=a,value=NaN", '{"a":1}', '{"a":"NaN"}'),
        ("path=a,value=null", '{"a":1}', '{"a":null}'),
        ("path=a,value=[1,\n2.50]", '{"a":1}', '{"a":[1,2.50]}'),
        ("path=a,value=0", r'{"a":1,"b":2,"\u0061":3}', r'{"a":0,"b":2,"\u0061":0}'),
        ("path=a,remove", '{"a":1,"b":2,"a":3}', '{"b":2}'),
        ("path=a,remove", '{"a":1}', "{}"),
        ("path=a.b,value=0", '{"a":{"b":1},"a":{"b":2}}', '{"a":{"b":1},"a":{"b":0}}'),
        ("path=x.y/z.1,remove", '{"x.y/z":[1.0, 2.0, 3.0]}', '{"x.y/z":[1.0, 3.0]}'),
        ("path=a.2,value=0", '{"a":[1]}', '{"a":[1]}'),
        ("path=a.b,value=0", '{"a":"{"}', '{"a":"{"}'),
        ("path=b,remove", '{"a":1}', '{"a":1}'),
        ("path=a,value=0", '{"a":', '{"a":'),
    ],
)
def test_rewrite_produces_the_exact_text(edit, body, expected):
    assert apply_fault(f"rewrite:{edit}", body) == expected


@pytest.mark.parametrize(
    ("spec", "body", "expected"),
    [
        ("strip:ids", "x: 1\r\nid: 7\r\ndata:{}\r\n\r\n", "x: 1\r\ndata:{}\r\n\r\n"),
        ("corrupt", "data: [1,\rid: 7\rdata: 2]\r\r", "data: [1,\rid: 7\r\r"),
        ("reframe:as=crlf", "data:{}\nx: 1\n\n", "data:{}\r\nx: 1\r\n\r\n"),
        ("reframe:as=comments", "\ufeff:a\ndata:{}\n\n", "\ufeff: a comment\n\n:\n: data: not this\n:a\ndata:{}\n\n"),
        ('inject:message={"n":1e400,\n"n":-0}', "data: {}\n\n", 'data: {"n":1e400,"n":-0}\n\ndata: {}\n\n'),
        ('inject:message="not JSON"', "data: {}\n\n", "data: not JSON\n\ndata: {}\n\n"),
    ],
)
def test_fault_on_an_sse_block_preserves_the_other_lines(spec, body, expected):
    assert apply_fault(spec, body, SSE) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('{"a": 1.0, "b": "x,y"}', '{"a": 1.0, "b": "x,y"}'),
        ({"a": 1, "b": 2}, '{"a":1,"b":2}'),
        ('"a, b"', "a, b"),
        ("not, JSON", "not, JSON"),
        ('{"a": 1, "b', '{"a": 1, "b'),
    ],
)
def test_inject_from_table_sends_exact_message(message, expected):
    table = {"kind": "inject", "message": message, "nth": 1}
    assert apply_fault(table, "data: {}\n\n", SSE) == f"data: {expected}\n\ndata: {{}}\n\n"
