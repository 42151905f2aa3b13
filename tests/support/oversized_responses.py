"""The test origin, with responses that exceed the audit's limits."""

import json
import zlib
from functools import cache
from itertools import chain

from support.origin import Origin

MEGABYTE = b"x" * (1 << 20)


def _encode_result(id, value):
    return b'{"jsonrpc":"2.0","id":%d,"result":{"content":[],"_meta":{"v":%b}}}' % (id, value)


@cache
def make_compression_bomb():
    """Return 1 MB of gzip that decompresses to 1 GB."""
    compressor = zlib.compressobj(wbits=31)
    first = compressor.compress(b"data: " + MEGABYTE) + compressor.flush(zlib.Z_FULL_FLUSH)
    return first + (compressor.compress(MEGABYTE) + compressor.flush(zlib.Z_FULL_FLUSH)) * 1000


def generate_endless_line(id):
    yield b"data: "
    yield from [MEGABYTE] * 250


def generate_compression_bomb(id):
    yield make_compression_bomb()


def generate_deep_json(id):
    yield b"data: %b\n\n" % _encode_result(id, b"[" * 1_000_000 + b"]" * 1_000_000)


def generate_wide_json(id):
    yield b"data: %b\n\n" % _encode_result(id, b"[" + b"{}," * 6_000_000 + b"0]")


def generate_distinct_event_ids(id):
    for start in range(0, 70_000, 1000):
        yield b"".join(b"id: %d-%0200d\n\n" % (id, step) for step in range(start, start + 1000))
    yield b"data: %b\n\n" % _encode_result(id, b"0")


def generate_long_stream(id):
    for _ in range(80):
        yield b": %b\n\n" % MEGABYTE
    yield b"data: %b\n\n" % _encode_result(id, b"0")


GENERATORS = {
    generator.__name__.removeprefix("generate_"): generator
    for generator in (
        generate_endless_line,
        generate_compression_bomb,
        generate_deep_json,
        generate_wide_json,
        generate_distinct_event_ids,
        generate_long_stream,
    )
}


class OversizedOrigin(Origin):
    """`sent_bytes` is the size of the latest oversized response, and `checksum` is its CRC-32."""

    async def _handle_asgi(self, scope, receive, send):
        """/sink discards the request body and responds with its size."""
        if not scope.get("path", "").startswith("/sink"):
            return await super()._handle_asgi(scope, receive, send)
        size, part = 0, {"more_body": True}
        while part.get("more_body"):
            size += len((part := await receive()).get("body", b""))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        return await send({"type": "http.response.body", "body": b"%d" % size})

    async def _send_response(self, scope, headers, body, send):
        name = headers.get("x-generator")
        if name is None:
            return await super()._send_response(scope, headers, body, send)
        fields = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        fields += [(b"content-encoding", b"gzip")] * (name == "compression_bomb")
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        self.sent_bytes = self.checksum = 0
        priming = [] if name == "compression_bomb" else [b"id: %b\ndata:\n\n" % name.encode()]
        for chunk in chain(priming, GENERATORS[name](json.loads(body)["id"])):
            self.sent_bytes, self.checksum = self.sent_bytes + len(chunk), zlib.crc32(chunk, self.checksum)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return await send({"type": "http.response.body", "body": b""})
