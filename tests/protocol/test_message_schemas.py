"""Compares the message schemas with the official JSON Schemas, on generated and then mutated messages."""

import json
import os
import random
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

import jsonschema_rs
import pytest

from mcp_audit.protocol import message_schemas
from mcp_audit.protocol.revisions import META_PREFIX, METHODS, REVISIONS
from mcp_audit.rules.schema.mismatch import find_first_mismatch
from support.conversation import Conversation

SCHEMA_DIRECTORY = os.environ.get(
    "MCP_AUDIT_TEST_SCHEMAS"
)  # a directory with each revision's schema.json as <revision>.json
RESULTS = {
    "initialize": "InitializeResult",
    "completion/complete": "CompleteResult",
    "elicitation/create": "ElicitResult",
    "prompts/get": "GetPromptResult",
    "prompts/list": "ListPromptsResult",
    "resources/list": "ListResourcesResult",
    "resources/read": "ReadResourceResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "roots/list": "ListRootsResult",
    "sampling/createMessage": "CreateMessageResult",
    "server/discover": "DiscoverResult",
    "subscriptions/listen": "SubscriptionsListenResult",
    "tasks/cancel": "CancelTaskResult",
    "tasks/get": "GetTaskResult",
    "tasks/list": "ListTasksResult",
    "tools/call": "CallToolResult",
    "tools/list": "ListToolsResult",
    message_schemas.TASK_CREATED: "CreateTaskResult",
    message_schemas.INPUT_REQUIRED: "InputRequiredResult",
}
MUTATION_VALUES = [None, True, 7, 2.0, 1.5, -1, "junk", [], ["junk"], [7], {}, {"junk": 7}]
# Other rules check these fields.
FIELDS_CHECKED_BY_OTHER_RULES = {"jsonrpc", "id", "method", "resultType", "ttlMs", "cacheScope"}
MAY_BE_ABSENT = {"_meta", *(META_PREFIX + key for key in ("protocolVersion", "clientCapabilities", "subscriptionId"))}


@cache
def load_official_definitions(revision):
    """Return the definitions of `revision`, with the defects that cause false positives corrected."""
    text = Path(SCHEMA_DIRECTORY, f"{revision}.json").read_text().replace("#/definitions/", "#/$defs/")
    document = json.loads(text)
    definitions = document.get("$defs") or document["definitions"]
    if "ElicitResult" in definitions:
        fixed = json.dumps(definitions["ElicitResult"]).replace('"integer"', '"number"')
        definitions["ElicitResult"] = json.loads(fixed)
    if "JSONValue" in definitions:
        definitions["JSONValue"] = {}
    if "Task" in definitions:
        definitions["Task"]["properties"] |= {"ttl": {"type": ["number", "null"]}, "pollInterval": {"type": "number"}}
        definitions["TaskMetadata"]["properties"]["ttl"] = {"type": "number"}
        definitions["CancelledNotificationParams"]["required"] = ["requestId"]
    return definitions


def generate_example(schema, definitions, rng):
    if "$ref" in schema:
        return generate_example(definitions[schema["$ref"].rpartition("/")[2]], definitions, rng)
    if "anyOf" in schema:
        return generate_example(rng.choice(schema["anyOf"]), definitions, rng)
    if "allOf" in schema:
        return {
            key: value for part in schema["allOf"] for key, value in generate_example(part, definitions, rng).items()
        }
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    kind = schema.get("type", "string")
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    if kind == "array":
        return [generate_example(schema["items"], definitions, rng)]
    if kind == "object":
        members = dict(schema.get("properties", {}))
        if isinstance(other := schema.get("additionalProperties"), dict) and other:
            members["some"] = other
        return {name: generate_example(inner, definitions, rng) for name, inner in members.items()}
    return {"string": "text", "integer": 1, "number": 0.5, "boolean": True, "null": None}[kind]


def iter_paths(value, path=()):
    for step, inner in (
        value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    ):
        yield (*path, step)
        yield from iter_paths(inner, (*path, step))


def mutate_value(value, path, *new):
    value = parent = json.loads(json.dumps(value))
    for step in path[:-1]:
        parent = parent[step]
    if new:
        parent[path[-1]] = deepcopy(new[0])
    else:
        del parent[path[-1]]
    return value


def iter_validators(revision):
    """Yield the name, the validator and the official definition name of each message of `revision`."""
    definitions = load_official_definitions(revision)
    by_method = {d.get("properties", {}).get("method", {}).get("const"): name for name, d in definitions.items()}
    for kind in ("request", "notification", "result"):
        for name in sorted(RESULTS if kind == "result" else METHODS):
            validator = message_schemas.get_message_schema(
                revision, "server", kind, name
            ) or message_schemas.get_message_schema(revision, "client", kind, name)
            if validator is not None:
                yield name, validator, RESULTS[name] if kind == "result" else by_method[name]


def is_intentionally_stricter(revision, name, path):
    """Return whether schema.ts constrains `path` although the JSON Schema does not."""
    in_form = "requestedSchema" in path and len(path) > path.index("requestedSchema") + 2
    # Before 2025-11-25, the definition of each method leaves out the `_meta` that all requests share.
    shared = revision < "2025-11-25" and path[0] == "params" and (len(path) == 1 or path[1] == "_meta")
    return in_form or shared


def is_intentionally_laxer(revision, path, is_deleted):
    if len(path) == 1 and path[0] in FIELDS_CHECKED_BY_OTHER_RULES:
        return True
    if revision == "2026-07-28" and (path[-1] in MAY_BE_ABSENT or path == ("params",)):
        return is_deleted or path[-1] in ("_meta", "params")
    # The details of a server's description, `true` as a subschema, and a choice without its redundant type.
    return META_PREFIX + "serverInfo" in path[:-1] or path[-2:-1] == ("properties",) or path[-2:] == ("items", "type")


@pytest.mark.skipif(
    not SCHEMA_DIRECTORY, reason="MCP_AUDIT_TEST_SCHEMAS does not name a directory of the official schemas"
)
@pytest.mark.parametrize("revision", REVISIONS)
def test_validators_agree_with_official_schema(revision):
    rng, conversation, disagreements, comparison_count = random.Random(revision), Conversation().handshake(), set(), 0
    exchange = conversation.audit.tracker.http.active_exchanges[conversation.get().exchange].exchange
    for name, validator, definition in iter_validators(revision):
        schema = {"$defs": load_official_definitions(revision), "$ref": f"#/$defs/{definition}"}
        official_validator = jsonschema_rs.validator_for(schema, validate_formats=False)
        # Messages of a later revision show whether its fields are ignored, and its kinds of content rejected.
        sources = {revision, max(revision, "2025-11-25")}
        visited = set()
        for source in sorted(sources) * 8:
            original = generate_example(
                load_official_definitions(source)[definition], load_official_definitions(source), rng
            )
            assert source != revision or validator.is_valid(original), original
            for path in iter_paths(original):
                tag = path, official_validator.is_valid(original), json.dumps(original).count('"type"')
                if tag in visited or (not tag[1] and validator.is_valid(original)):
                    continue
                visited.add(tag)
                for new in [(), *zip(rng.sample(MUTATION_VALUES, 4)), (None,)]:
                    mutated = mutate_value(original, path, *new)
                    is_valid, comparison_count = validator.is_valid(mutated), comparison_count + 1
                    if is_valid != official_validator.is_valid(mutated):
                        if not (
                            is_intentionally_laxer(revision, path, not new)
                            if is_valid
                            else is_intentionally_stricter(revision, name, path)
                        ):
                            disagreements.add((name, "we accept" if is_valid else "we reject", path))
                    elif not is_valid and comparison_count % 10 == 0:
                        assert find_first_mismatch(validator, mutated, exchange).describe("it")
    assert comparison_count > 1000
    assert sorted(disagreements, key=str) == []


PRINT_SCHEMAS_SCRIPT = """
import itertools, sys
from mcp_audit.app.worker.schema_loader import load_schemas
from mcp_audit.protocol.message_schemas import *
import jsonschema_rs

jsonschema_rs.validator_for = lambda schema, **options: schema
if sys.argv[1] == "loaded":
    load_schemas()
names = [*sorted(METHODS), TASK_CREATED, INPUT_REQUIRED, "-32021", "-32022", "-32042", "unknown"]
for key in itertools.product(REVISIONS, (CLIENT, SERVER), (REQUEST, NOTIFICATION, RESULT, ERROR), names):
    print(key, get_message_schema(*key))
print("mcp_types" in sys.modules)
"""


def test_loaded_schemas_equal_direct_ones_and_need_no_models():
    direct, loaded = (
        subprocess.check_output([sys.executable, "-c", PRINT_SCHEMAS_SCRIPT, mode], text=True).splitlines()
        for mode in ("direct", "loaded")
    )
    assert loaded[:-1] == direct[:-1] and sum("properties" in line for line in direct) > 100
    assert (direct[-1], loaded[-1]) == ("True", "False")
