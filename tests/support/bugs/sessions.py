"""Sessions of the revisions up to 2025-11-25, with streams that can be resumed."""

import asyncio
import itertools
import json
import uuid


class Stream:
    """The events of one POST or of the standalone GET. Handlers use the stream to send messages to the client."""

    def __init__(self, session, request_id=None):
        self.session, self.request_id = session, request_id
        self.revision, self.capabilities, self.port = session.revision, session.capabilities, 0
        self.events = []  # (event ID, message); the message is None in a priming event
        self.is_ended = False
        self.task = None
        self._is_close_requested = False
        self._changed = asyncio.Event()
        session.server.streams.append(self)

    def send_message(self, message):
        is_id_reused = self.session.server.bug == "event-id-reused"
        self.events.append((str(len(self.events)) if is_id_reused else uuid.uuid4().hex, message))
        self._notify_readers()

    def end_stream(self):
        self.is_ended = True
        self._notify_readers()

    def close_stream(self):
        self._is_close_requested = self.revision == "2025-11-25"
        self._notify_readers()

    async def request_client(self, method, params, is_standalone=False):
        request_id, future = f"question-{next(self.session.request_counter)}", asyncio.Future()
        self.session.pending_requests[request_id] = future
        request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        (self.session.standalone_stream if is_standalone else self).send_message(request)
        return method, await future

    async def iter_events(self, start_index=0, extra_events=()):
        for event in extra_events:
            yield self._encode_event(*event)
        while True:
            changed = self._changed
            while start_index < len(self.events):
                start_index += 1
                yield self._encode_event(*self.events[start_index - 1])
            if self.is_ended or self._is_close_requested:
                self._is_close_requested = False
                return
            await changed.wait()

    def _encode_event(self, event_id, message):
        if message is not None:
            return f"id: {event_id}\ndata: {json.dumps(message)}\n\n"
        server = self.session.server
        retry = "" if server.bug == "retry-field-missing" else f"retry: {server.retry}\n"
        return f"id: {event_id}\n{retry}data:\n\n"

    def _notify_readers(self):
        self._changed.set()
        self._changed = asyncio.Event()


class Session:
    def __init__(self, server, revision, capabilities):
        self.server, self.revision, self.capabilities = server, revision, capabilities
        self.id = uuid.uuid4().hex
        self.request_counter = itertools.count()
        self.pending_requests = {}
        self.running_streams = {}  # the streams that await their response, by request ID
        self.standalone_stream = Stream(self)

    def start_requests(self, requests):
        """Start handling `requests`, and return the stream that will carry their responses."""
        stream = self.running_streams[requests[0]["id"]] = Stream(self, requests[0]["id"])
        if self.revision == "2025-11-25" and self.server.bug != "priming-event-missing":
            stream.send_message(None)

        async def handle_requests():
            try:
                for request in requests:
                    stream.send_message((await self.server.features.handle_request(request, stream))[0])
            finally:
                del self.running_streams[stream.request_id]
                stream.end_stream()

        stream.task = asyncio.create_task(handle_requests())
        return stream

    def handle_client_message(self, message):
        """Handle a notification or a response from the client."""
        if "method" not in message:
            self.pending_requests.pop(message["id"]).set_result(message["result"])
        elif message["method"] == "notifications/cancelled":
            self.server.cancelled_streams.append(stream := self.running_streams.get(message["params"]["requestId"]))
            if stream is not None:
                stream.task.cancel()

    def resume_stream(self, last_event_id):
        """Return an iterator of the SSE text after `last_event_id`, or None if the session has no such event."""
        bug, streams = self.server.bug, self.server.streams
        session_streams = [stream for stream in streams if stream.session is self]
        for stream in session_streams:
            for index, (event_id, _) in enumerate(stream.events):
                if event_id == last_event_id:
                    return self._replay_events(stream, index + 1, session_streams)
        return session_streams[-1].iter_events() if bug == "unknown-event-id-replayed:replay" else None

    def _replay_events(self, stream, start_index, session_streams):
        other_streams = []
        match self.server.bug:
            case "resume-refused":
                return None
            case "replay-event-lost":
                start_index += 1
            case "replay-event-duplicated":
                start_index = 0
            case "resumed-response-missing":
                return Stream(self).iter_events()
            case "disconnect-treated-as-cancel" if not stream.is_ended:
                stream.task.cancel()
                stream.send_message(
                    {"jsonrpc": "2.0", "id": stream.request_id, "error": {"code": 1, "message": "Cancelled"}}
                )
            case "replay-from-other-stream":
                other_streams = session_streams[session_streams.index(stream) + 1 :]
            case "replay-from-other-session":
                other_streams = [
                    s for s in self.server.streams if s.request_id == stream.request_id and s is not stream
                ]
        return stream.iter_events(start_index, [event for other in other_streams for event in other.events if event[1]])
