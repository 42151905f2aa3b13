"""The schema of each message, by method and revision.

The schemas are the official `mcp-types` models, exported as JSON Schema and compiled. That is several times faster than
building model objects, and it lets us correct them: the models allow null for every optional field, and give all
revisions before 2025-11-25 the schemas of that one.
"""

import json
from collections.abc import Mapping
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, Final, get_args

from mcp_audit.observations.types import CLIENT, SERVER, Party
from mcp_audit.protocol.revisions import (
    META_PREFIX,
    META_VERSION,
    METHODS,
    REVISIONS,
    V2025_03,
    V2025_06,
    V2025_11,
    V2026_07,
)
from mcp_audit.wire.jsonrpc import ERROR, NOTIFICATION, REQUEST, RESULT, JsonObject

if TYPE_CHECKING:
    from jsonschema_rs import Validator

type SchemaKey = tuple[str, Party, str, str]  # the arguments of `get_message_schema`

# In place of a method, for the results that any of several methods may have.
TASK_CREATED: Final = "(task)"
INPUT_REQUIRED: Final = "(input required)"

# Before the revision that introduced it, a field is an unknown one and may hold anything. "*" is every definition.
_NEW_FIELDS: Final = {
    V2025_03: {
        "Tool": "annotations",
        "ServerCapabilities": "completions",
        "ProgressNotificationParams": "message",
    },
    V2025_06: {
        "Annotations": "lastModified",
        "CallToolResult": "structuredContent",
        "ClientCapabilities": "elicitation",
        "CompleteRequestParams": "context",
        "Tool": "title outputSchema _meta",
        **dict.fromkeys(["Implementation", "PromptArgument", "PromptReference"], "title"),
        **dict.fromkeys(["Prompt", "Resource", "ResourceTemplate"], "title _meta"),
        **dict.fromkeys(["TextContent", "ImageContent", "AudioContent", "EmbeddedResource", "Root"], "_meta"),
        **dict.fromkeys(["TextResourceContents", "BlobResourceContents"], "_meta"),
    },
    V2025_11: {
        "*": "icons execution task $schema",
        "ClientCapabilities": "tasks",
        "CreateMessageRequestParams": "tools toolChoice",
        "Elicitation": "form url",
        "ElicitRequestFormParams": "mode",
        "Implementation": "description websiteUrl",
        "Sampling": "context tools",
        "SamplingMessage": "_meta",
        "ServerCapabilities": "tasks",
    },
    V2026_07: {"*": "extensions"},
}
# Before the revision that introduced it, a member of a union is illegal: its receiver cannot read it.
_NEW_KINDS: Final = {
    "AudioContent": V2025_03,
    "ResourceLink": V2025_06,
    "ElicitRequestURLParams": V2025_11,
    "ToolResultContent": V2025_11,
    "ToolUseContent": V2025_11,
}
# Other rules check these fields, with more specific messages.
_ENVELOPE_FIELDS: Final = ("jsonrpc", "id", "method")
_RESULT_FIELDS: Final = ("resultType", "ttlMs", "cacheScope")
_OPTIONAL_META_FIELDS: Final = (
    META_VERSION,
    META_PREFIX + "clientCapabilities",
    META_PREFIX + "subscriptionId",
    "_meta",
)

# The method tables of mcp-types leave out the tasks of 2025-11-25, which either party may run.
_TASK_MODELS: Final = {
    (REQUEST, "tasks/get"): "GetTaskRequest",
    (REQUEST, "tasks/result"): "GetTaskPayloadRequest",
    (REQUEST, "tasks/cancel"): "CancelTaskRequest",
    (REQUEST, "tasks/list"): "ListTasksRequest",
    (NOTIFICATION, "notifications/tasks/status"): "TaskStatusNotification",
    (RESULT, "tasks/get"): "GetTaskResult",
    (RESULT, "tasks/cancel"): "CancelTaskResult",
    (RESULT, "tasks/list"): "ListTasksResult",
    (RESULT, TASK_CREATED): "CreateTaskResult",
}
_ERROR_DATA: Final = {
    (V2025_11, "-32042"): "ElicitationRequiredErrorData",
    (V2026_07, "-32021"): "MissingRequiredClientCapabilityErrorData",
    (V2026_07, "-32022"): "UnsupportedProtocolVersionErrorData",
}
_SENDERS: Final = (CLIENT, SERVER)

_installed_schemas: dict[SchemaKey, str] = {}


@cache
def get_message_schema(revision: str, sender: Party, kind: str, name: str) -> Validator | None:
    """Return the validator for a complete request or notification, for a `result` member or for an `error` member.

    `name` is one of METHODS, TASK_CREATED or INPUT_REQUIRED; for an error, it is the code. None if the revision
    defines no such message from this sender.
    """
    import jsonschema_rs

    key = revision, sender, kind, name
    if (text := _installed_schemas.get(key) if _installed_schemas else _export_schema(_find_model(*key))) is None:
        return None
    schema = json.loads(text)
    _adapt_to_revision(schema, revision)
    if kind == ERROR:
        schema = {"$defs": schema.pop("$defs", {}), "properties": {"data": schema}, "required": ["data"]}
    elif kind != RESULT:
        _remove_fields(schema, _ENVELOPE_FIELDS)
    elif revision == V2026_07:
        _remove_fields(schema, _RESULT_FIELDS)
    return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)


def export_schemas() -> dict[SchemaKey, str]:
    """Return every schema as JSON, for `install_schemas` in another process."""
    subjects = [
        *product((REQUEST, NOTIFICATION, RESULT), (*METHODS, TASK_CREATED, INPUT_REQUIRED)),
        *((ERROR, code) for _, code in _ERROR_DATA),
    ]
    keys: list[SchemaKey] = [
        (revision, sender, *subject) for revision in REVISIONS for sender in _SENDERS for subject in subjects
    ]
    return {key: text for key in keys if (text := _export_schema(_find_model(*key))) is not None}


def install_schemas(schemas: dict[SchemaKey, str]) -> None:
    """Use the result of `export_schemas`, so that this process never imports the models, which take 20 MB."""
    _installed_schemas.update(schemas)


def _find_model(revision: str, sender: Party, kind: str, name: str) -> Any:
    import mcp_types
    from mcp_types import methods

    if kind == ERROR:
        return getattr(mcp_types, _ERROR_DATA[revision, name]) if (revision, name) in _ERROR_DATA else None
    if revision == V2025_11 and (kind, name) in _TASK_MODELS:
        return getattr(mcp_types, _TASK_MODELS[kind, name])
    table: Mapping[tuple[str, str], Any] = getattr(methods, f"{sender}_{kind}s".upper())
    model = table.get(("tools/call" if name == INPUT_REQUIRED else name, revision))
    for choice in get_args(model):  # the caller picks the definition, because a union of results accepts too much
        if (choice.__name__ == "InputRequiredResult") == (name == INPUT_REQUIRED):
            return choice
    return None if name == INPUT_REQUIRED else model


@cache
def _export_schema(model: Any) -> str | None:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class NonNullableSchemaGenerator(GenerateJsonSchema):
        def nullable_schema(self, schema: Any) -> JsonObject:
            return self.generate_inner(schema["schema"])

    return model and json.dumps(TypeAdapter(model).json_schema(schema_generator=NonNullableSchemaGenerator))


def _adapt_to_revision(schema: JsonObject, revision: str) -> None:
    definitions = schema.get("$defs", {})
    for name, definition in [(schema.get("title", ""), schema), *definitions.items()]:
        for since, fields in _NEW_FIELDS.items():
            if revision < since:
                _remove_fields(definition, f"{fields.get('*', '')} {fields.get(name, '')}".split())
        _drop_newer_kinds(definition, revision)
        _patch_definition(name, definition, revision)
    if "JSONValue" in definitions:
        definitions["JSONValue"] = True


def _patch_definition(name: str, definition: JsonObject, revision: str) -> None:
    properties = definition.get("properties", {})
    if revision == V2026_07 and "required" in definition:
        definition["required"] = [field for field in definition["required"] if field not in _OPTIONAL_META_FIELDS]
    if "ttl" in properties:  # schema.ts says number, and a task's own may be null
        properties["ttl"] = {"type": "number" if name == "TaskMetadata" else ["number", "null"]}
    if "pollInterval" in properties:
        properties["pollInterval"] = {"type": "number"}
    if name == "RequestedSchema":
        properties["properties"] = {"type": "object", "additionalProperties": _build_form_field_schema(revision)}
    elif name == "ElicitResult":
        value: JsonObject = {"type": ["string", "number", "boolean"]}
        if revision >= V2025_11:
            value = {"type": [*value["type"], "array"], "items": {"type": "string"}}
        properties["content"] = {"type": "object", "additionalProperties": value}
    elif name == "ElicitRequestURLParams" and revision == V2025_11:
        definition["required"] = ["mode", "message", "url", "elicitationId"]
    elif name == "CancelledNotificationParams":  # optional in one revision's schema, for tasks, which never use it
        definition["required"] = ["requestId"]
    elif name == "Completion":
        properties["values"]["maxItems"] = 100
    elif name in ("ResultMetaObject", "SubscriptionsListenResultMeta"):
        text = {"type": "string"}
        info = {"type": "object", "properties": {"name": text, "version": text}, "required": ["name", "version"]}
        properties[META_PREFIX + "serverInfo"] = info


def _build_form_field_schema(revision: str) -> JsonObject:
    """Return the schema of a field of an elicitation form, which mcp-types does not constrain."""
    text, integer, number = {"type": "string"}, {"type": "integer"}, {"type": "number"}
    texts = {"type": "array", "items": text}
    option = {"type": "object", "properties": {"const": text, "title": text}, "required": ["const", "title"]}
    options = {"type": "array", "items": option}
    formats = {"enum": ["date", "date-time", "email", "uri"]}
    fields: dict[str, JsonObject] = {
        "string": {"minLength": integer, "maxLength": integer, "format": formats, "enum": texts, "enumNames": texts},
        "number": {"minimum": number, "maximum": number},
        "boolean": {"default": {"type": "boolean"}},
    }
    if revision >= V2025_11:
        choices = {"type": "object", "properties": {"enum": texts, "anyOf": options}}
        choices |= {"anyOf": [{"required": ["enum"]}, {"required": ["anyOf"]}]}  # type: ignore[list-item]
        fields["string"] |= {"default": text, "oneOf": options}
        fields["number"] |= {"default": number}
        fields["array"] = {"items": choices, "default": texts, "minItems": integer, "maxItems": integer}
    fields["integer"] = fields["number"]
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {"type": {"const": kind}, "title": text, "description": text, **keywords},
                "required": ["type", "items"] if kind == "array" else ["type"],
            }
            for kind, keywords in fields.items()
        ]
    }


def _drop_newer_kinds(node: Any, revision: str) -> None:
    if type(node) is not dict:
        return
    if "anyOf" in node:
        choices = [c for c in node["anyOf"] if _NEW_KINDS.get(c.get("$ref", "").rpartition("/")[2], "") <= revision]
        # An array of content blocks in place of a single one came with tool use.
        node["anyOf"] = [c for c in choices if c.get("type") != "array" or revision >= V2025_11]
    for inner in (node.get("items"), *node.get("properties", {}).values()):
        _drop_newer_kinds(inner, revision)


def _remove_fields(definition: JsonObject, fields: tuple[str, ...] | list[str]) -> None:
    for field in fields:
        definition.get("properties", {}).pop(field, None)
    definition["required"] = [field for field in definition.get("required", []) if field not in fields]
