"""The part of an interpreter's exit that keeps data from being lost. A worker is killed; it never exits."""

from __future__ import annotations

import atexit
import gc
import io
import sys
from _io import _IOBase
from typing import Any

from ..linux.libc import flush_c_streams
from ..wire.objects import loaded_class

_BUILT_IN = (io.BufferedWriter, io.BufferedRandom, io.BufferedReader, io.FileIO)
_PROCESS_EXECUTORS = (
    "concurrent.futures.process",
    "loky.process_executor",
    "joblib.externals.loky.process_executor",
)


def forget_template_hooks() -> None:
    """Drop the template's exit hooks, which would tidy up what every worker shares."""
    atexit._clear()
    # These two register their hook only once, and the template may have been that once.
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)
    if (weakref := sys.modules.get("weakref")) and weakref.finalize._registered_with_atexit:
        weakref.finalize._registered_with_atexit = False
        for entry in weakref.finalize._registry.values():
            entry.atexit = False
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # so that a worker that is killed has lost no line


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            continue  # the tool has closed or replaced it
    flush_c_streams()


def finish_writing() -> None:
    """Run the user's `atexit` hooks, and write out the files that they left open."""
    _close_process_pools()
    atexit._run_exitfuncs()
    for file in open_files():
        try:
            file.flush() if isinstance(file, (*_BUILT_IN, io.TextIOWrapper)) else file.close()
        except Exception:
            continue  # closed already; at exit Python would not raise either
    flush_output()


def _close_process_pools() -> None:
    """Run the executors' early exit hooks, or `multiprocessing`'s own would wait for their idle processes."""
    for name in _PROCESS_EXECUTORS:
        if close := getattr(sys.modules.get(name), "_python_exit", None):
            close()


def open_files() -> list[Any]:
    """Find the file objects that the worker has made. The template's are frozen, and so not seen."""
    objects = gc.get_objects()
    writers = (_IOBase, loaded_class("zipfile", "ZipFile"), loaded_class("shelve", "Shelf"))
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, writers)}
    return sorted((each for each in objects if type(each) in kinds), key=_depth) if kinds else []


def _depth(file: object) -> int:
    """A key that sorts files outermost first.

    That is text, then those that write a trailer as they close (such as gzip), archives, and buffers.
    """
    if isinstance(file, _BUILT_IN):
        return 3
    return 0 if type(file) is io.TextIOWrapper else 1 if isinstance(file, _IOBase) else 2
