"""Resource usage of a process and its descendants. The proxy audits in a child process, which must be included."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil


def list_process_tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def sum_over_tree(root: psutil.Process, measure: Callable[[psutil.Process], float]) -> float:
    """Return the sum of `measure` over `root` and its descendants, skipping those that have exited."""
    total = 0
    for process in list_process_tree(root):
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            total += measure(process)
    return total


def get_cpu_seconds(root: psutil.Process) -> float:
    """Return the user and system time of the process tree, including children that have exited."""
    return sum_over_tree(root, lambda process: sum(process.cpu_times()[:4]))


def get_anonymous_megabytes(root: psutil.Process) -> float:
    """Return the resident memory without file-backed pages, which the kernel may reclaim and so hide growth."""
    return sum_over_tree(root, lambda process: (memory := process.memory_info()).rss - memory.shared) / 1e6


def get_peak_megabytes(root: psutil.Process) -> float:
    """Return the sum of each process's peak resident memory, including file-backed pages. Linux only."""

    def read_peak_bytes(process: psutil.Process) -> int:
        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        return int(match[1]) * 1024 if match else 0  # a zombie has no VmHWM

    return sum_over_tree(root, read_peak_bytes) / 1e6
