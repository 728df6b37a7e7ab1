"""Threads that libraries start outside Python. A fork has none of them, and may wait for them for ever."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections.abc import Collection
from contextlib import suppress

from ..linux.processes import ProcStat

_FATAL = ("polars", "rayon", "tokio", "async-executor")  # pools that are known to hang a fork
_IDLE = ("polars-ooc", "jemalloc_bg")  # cleaners that nothing waits for
_SETTLING = 0.25  # seconds for a thread that has left Python to end
_EXITING = 4  # PF_EXITING
_OMP_PAUSE_SOFT = 1


def thread_ids() -> list[str]:
    """The ids of this process's threads, but for the main one."""
    return os.listdir("/proc/self/task")[1:]


def native_threads() -> dict[str, str]:
    """The name of each native thread, by its id."""
    threads = thread_ids()
    if len(threads) <= _thread._count():
        return {}
    threading = sys.modules.get("threading")
    known = threading.enumerate() if threading else ()
    of_python = {str(each.native_id) for each in known if type(each).__name__ != "_DummyThread"}
    found = {}
    for thread in set(threads) - of_python:
        with suppress(OSError):  # it has just ended
            stat = ProcStat(f"/proc/self/task/{thread}")
            name = stat.name.decode(errors="replace")
            if not (name.startswith(_IDLE) or stat.flags & _EXITING):
                found[thread] = name
    return found


def lasting_threads(threads: Collection[str]) -> set[str]:
    """Those of these native threads that stay. One of Python's looks native while it starts or ends."""
    deadline = time.monotonic() + _SETTLING
    while (left := native_threads().keys() & threads) and not any(map(_is_asleep, left)):
        if time.monotonic() > deadline:
            break
        time.sleep(0.001)
    return left


def _is_asleep(thread: str) -> bool:
    try:
        return ProcStat(f"/proc/self/task/{thread}").state == b"S"
    except OSError:
        return False


def restart_themselves() -> bool:
    """Whether threads with no telling name can be taken for Arrow's, which start again in a fork."""
    return "pyarrow" in sys.modules and "duckdb" not in sys.modules


def hangs_a_fork(name: str) -> bool:
    return name.startswith(_FATAL)


def loaded_libraries(*parts: str) -> set[str]:
    """The paths of the shared libraries whose names hold any of `parts`."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.index("/") : -1] for line in maps if "/" in line}
    return {path for path in paths if any(part in os.path.basename(path) for part in parts)}


def pause_openmp() -> None:
    """End the threads of GNU's runtime, which starts them again as needed. Wheels bring their own."""
    import ctypes

    for path in loaded_libraries("libgomp"):
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
