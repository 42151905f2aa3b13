"""Returns freed heap memory to the operating system.

glibc only releases the top of its heap. Long-lived small objects end up between the holes that reads and large
messages leave, so without `malloc_trim` the resident size of a proxy grows for as long as it runs.
"""

import ctypes
import sys

TRIM_INTERVAL_SECONDS = 3.0

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
