"""Unbuffered I/O on file descriptors."""

import os
import select
import sys


def write_all(descriptor: int, data: bytes) -> None:
    """Block until all of `data` is written, even if `descriptor` is non-blocking."""
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def reopen_closed_standard_streams() -> None:
    """Open os.devnull on each closed descriptor 0 to 2, so that a later file or socket cannot receive our output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], os.fdopen(descriptor, "w" if descriptor else "r"))
    os.close(descriptor)


def redirect_to_devnull(descriptor: int) -> None:
    """Close the file behind `descriptor`, but keep its number from being reused."""
    devnull = os.open(os.devnull, os.O_RDWR)
    os.dup2(devnull, descriptor)
    os.close(devnull)
