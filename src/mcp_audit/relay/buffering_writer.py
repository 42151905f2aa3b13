"""The base of a ResponseWriter that withholds part of a response in order to rewrite it."""

from abc import ABC, abstractmethod

from mcp_audit.faults.response_writer import AbortMode, ResponseWriter


class BufferingWriter(ABC):
    def __init__(self, writer: ResponseWriter) -> None:
        self._writer = writer

    def end(self) -> None:
        self._flush_buffer()
        self._writer.end()

    def abort(self, mode: AbortMode) -> None:
        self._flush_buffer()
        self._writer.abort(mode)

    def close_upstream(self) -> None:
        self._writer.close_upstream()

    def set_upstream_paused(self, is_paused: bool) -> None:
        self._writer.set_upstream_paused(is_paused)

    @abstractmethod
    def _flush_buffer(self) -> None:
        """Write what is withheld."""
