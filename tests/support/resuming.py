"""A call whose stream breaks, for the tests of resumption and recovery."""

from mcp_audit.observations.types import ResponseChunk, ResponseEnd, ResponseHead
from support.conversation import Conversation, call, event, notification, prime, progress, result

LOG = notification("message", level="info", data="hello")
# The events of call 1, by their IDs.
EVENTS = {
    "a": prime("a"),
    "b": event(progress("t", 1), id="b"),
    "c": event(progress("t", 2), id="c"),
    "d": event(progress("t", 3), id="d"),
    "z": event(result(1), id="z"),
}


class SplitViewConversation(Conversation):
    """A conversation that observes sent and delivered bytes separately, as a proxy with faults does."""

    def feed(self, kind, *fields):
        if kind in (ResponseHead, ResponseChunk, ResponseEnd) and fields[-1] == "both":
            for view in ("sent", "handed"):
                super().feed(kind, *fields[:-1], view)
        else:
            super().feed(kind, *fields)


def encode_events(ids):
    return b"".join(EVENTS[id] for id in ids)


def start_call(conversation, ids="ab", retry=None):
    """Start call 1 and leave its stream open."""
    response = conversation.post(call(1, token="t")).stream(b"" if retry is None else b"retry: %d\n\n" % retry)
    return response.send(encode_events(ids if conversation.revision == "2025-11-25" else ids.replace("a", "")))


def cut_and_withhold(conversation, ids):
    """Cut call 1 after event b, withholding the events `ids` that the server has sent."""
    return start_call(conversation).send(encode_events(ids), view="sent").cut()


def resume_call(conversation, cursor="b", ids="cz"):
    response = conversation.get(cursor).stream(encode_events(ids))
    return response.end() if "z" in ids else response


def add_completed_call(conversation, id=2):
    """Add a complete call. With the default `id`, its event IDs are p2 and r2."""
    conversation.post(call(id, name="other")).stream(prime(f"p{id}"), event(result(id), id=f"r{id}")).end()
    return conversation


def cancel_call(conversation, id=1):
    conversation.post(notification("cancelled", requestId=id)).status(202)
    return conversation
