"""Imports the modules of `sources.preload`, and refuses one that leaves the template unfit to be forked."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .native_threads import hangs_a_fork, native_threads, pause_openmp, thread_ids

# Their threads have no names to know them by, and they work in a fork: one restarts them, one does without.
_SAFE_TO_FORK = ("pyarrow", "duckdb")


class ThreadPoolStarted(Exception):
    """The error for a preloaded module that starts threads which a fork would wait for."""


def preload(name: str, staged: Collection[str]) -> None:
    """Import a module, and refuse it if it leaves threads that a fork would need.

    Threads that a library starts as it is imported are idle. Those that its use starts are depended on.
    """
    idle = set(thread_ids())
    with _noting_threads_of_imports(idle, staged):
        importlib.import_module(name)
    if not native_threads():
        return
    pause_openmp()
    # Libraries that expect forks, such as OpenBLAS, end their threads ahead of one.
    with warnings.catch_warnings(action="ignore"):
        os.waitpid(os.fork() or os._exit(0), 0)
    is_excused = any(library in sys.modules for library in _SAFE_TO_FORK)
    own_name = _own_name()
    names = {
        each
        for thread, each in native_threads().items()
        if hangs_a_fork(each) or not (thread in idle or (is_excused and each == own_name))
    }
    if names:
        listed = ", ".join(sorted(names)[:4])
        raise ThreadPoolStarted(f"preloading {name!r} starts native threads that no fork inherits ({listed})")


def _own_name() -> str:
    with open("/proc/self/comm", errors="replace") as name:
        return name.read().rstrip("\n")


@contextmanager
def _noting_threads_of_imports(noted: set[str], staged: Collection[str]) -> Iterator[None]:
    """Adds to `noted` the threads that start while a module that is not among the `staged` files loads."""
    machinery: Any = importlib._bootstrap  # no public hook spans the whole of a module's loading
    load = machinery._load_unlocked

    def load_and_note(spec: Any) -> Any:
        if spec.origin in staged:
            return load(spec)
        before, machinery._load_unlocked = set(thread_ids()), load
        try:
            return load(spec)
        finally:
            machinery._load_unlocked = load_and_note
            noted.update(set(thread_ids()) - before)

    machinery._load_unlocked = load_and_note
    try:
        yield
    finally:
        machinery._load_unlocked = load
