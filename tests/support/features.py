"""Conversation steps that exist in every revision but have different wire formats."""

from support.conversation import (
    CLIENT_CAPABILITIES,
    STATELESS_REVISION,
    Conversation,
    event,
    prime,
    request,
    result,
    to_stateless,
)

CACHED = {"ttlMs": 0, "cacheScope": "private"}
TEXT = {"type": "text", "text": "hello"}
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"age": {"type": "number"}}}}
SAMPLE = {"messages": [{"role": "user", "content": TEXT}], "maxTokens": 5}
SAMPLED = {"role": "assistant", "content": TEXT, "model": "m"}


def start_conversation(revision="2025-11-25", **capabilities):
    conversation = Conversation(revision)
    return conversation if revision == STATELESS_REVISION else conversation.handshake(**capabilities)


def send_request(conversation, method, capabilities=CLIENT_CAPABILITIES, headers=None, id=None, **params):
    """Send the client's next request. The returned builder has the request ID in `id`."""
    message = request(next(conversation.numbers) if id is None else id, method, **params)
    response = conversation.post(
        to_stateless(message, capabilities) if conversation.revision == STATELESS_REVISION else message, headers
    )
    response.id = message["id"]
    return response


def complete_call(conversation, method, result_value, **params):
    """Send a request and its result."""
    response = send_request(conversation, method, **params)
    if conversation.revision == STATELESS_REVISION:
        cached = CACHED if method.endswith(("/list", "/read", "/discover")) else {}
        response.json(to_stateless(result(response.id, cached | result_value)))
    else:
        response.json(result(response.id, result_value))
    return conversation


def make_tool(name="work", **fields):
    return {"name": name, "inputSchema": {"type": "object"}} | fields


def list_tools(conversation, *tools, **more):
    return complete_call(conversation, "tools/list", {"tools": list(tools)}, **more)


def call_tool(conversation, name="work", arguments=None, **result_fields):
    return complete_call(
        conversation, "tools/call", {"content": [TEXT]} | result_fields, name=name, arguments=arguments or {}
    )


def make_interim_result(**fields):
    return {"resultType": "input_required"} | fields


def send_server_request(conversation, method, params, result_value=None, capabilities=CLIENT_CAPABILITIES):
    """Send a server request during a call, and the client's result if one is given."""
    if conversation.revision == STATELESS_REVISION:
        interim_result = make_interim_result(inputRequests={"q": {"method": method, "params": params}})
        complete_call(conversation, "tools/call", interim_result, name="work", capabilities=capabilities)
        if result_value is not None:
            complete_call(
                conversation,
                "tools/call",
                {"content": []},
                name="work",
                capabilities=capabilities,
                inputResponses={"q": result_value},
            )
        return conversation
    response = send_request(conversation, "tools/call", name="work")
    response.stream(prime(f"p{response.id}") if conversation.revision == "2025-11-25" else b"")
    response.send(event(request(response.id, method, **params)))
    if result_value is not None:
        conversation.post(result(response.id, result_value)).status(202)
    return conversation


def get_only_finding(conversation):
    """Assert that there is exactly one finding, and return it."""
    (finding,) = conversation.stop()
    return finding
