"""A progress bar for reading large files."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mcp_audit.capture.files import Opener, open_binary

_MIN_TOTAL_BYTES = 4 << 20


@contextmanager
def show_read_progress(paths: Sequence[Path]) -> Iterator[Opener]:
    """Yield an opener that shows read progress if stderr is a TTY and `paths` total at least _MIN_TOTAL_BYTES."""
    if not sys.stderr.isatty() or sum(path.stat().st_size for path in paths if path.is_file()) < _MIN_TOTAL_BYTES:
        yield open_binary
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        yield lambda path: progress.open(path, "rb", description=escape(ascii(path.name)[1:-1]))
