"""Detecting input files that hold the same traffic, which would otherwise be audited twice."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import IO

from mcp_audit.errors import UserError
from mcp_audit.observations.types import Observation, Request
from mcp_audit.wire import jsonrpc

_BLOCK_BYTES = 1 << 16
_MAX_REQUEST_COUNT = 10_000  # the files are read in timestamp order, so the copies of a request are close together


def is_prefix(shorter: IO[bytes], longer: IO[bytes]) -> bool:
    """Return whether `longer` starts with all the bytes of `shorter`."""
    while block := shorter.read(_BLOCK_BYTES):
        if block != longer.read(len(block)):
            return False
    return True


def create_overlap_error(first: Path, second: Path, cause: str) -> UserError:
    return UserError(f"{first} and {second} overlap: {cause}; give only one of them")


class OverlapDetector:
    """Finds one request in two files of any format, such as a recording and its HAR export."""

    def __init__(self) -> None:
        self._sources: OrderedDict[Hashable, tuple[Path, bool]] = OrderedDict()

    def check_source(self, path: Path, is_recording: bool, source: Iterable[Observation]) -> Iterator[Observation]:
        """Yield from `source`. Raise UserError at a request that another source has yielded."""
        for observation in source:
            if type(observation) is Request and (key := _make_request_key(observation)) is not None:
                other_path, other_is_recording = self._sources.setdefault(key, (path, is_recording))
                # Recordings with different run IDs come from different proxies.
                if other_path != path and not (is_recording and other_is_recording):
                    raise create_overlap_error(other_path, path, "both hold the same request, with the same timestamp")
                if len(self._sources) > _MAX_REQUEST_COUNT:
                    self._sources.popitem(last=False)
            yield observation


def _make_request_key(request: Request) -> Hashable:
    """Return the parts of a JSON-RPC request that masking and export preserve, or None for any other request."""
    try:
        message = jsonrpc.get_object_at(jsonrpc.parse_json(request.body or b""))
    except ValueError:
        return None
    if "jsonrpc" not in message:
        return None
    host = request.url.partition("://")[2].partition("/")[0].rpartition("@")[2]
    return round(request.t, 6), hash((host, str(message.get("method")), str(message.get("id"))))
