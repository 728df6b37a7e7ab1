"""Walks a tree of processes, for the benchmark, the soak and the tests."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def descendants(pid: int | None = None) -> list[int]:
    """The pids beneath a process, by default this one. Zombies count."""
    found = []
    for children in Path(f"/proc/{pid or os.getpid()}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found
