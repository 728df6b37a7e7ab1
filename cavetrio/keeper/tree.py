"""The other processes of a cell's pid namespace."""

from __future__ import annotations

import os
import select
import signal

from ..linux.processes import read_proc


def check_own_namespace() -> None:
    if os.getpid() != 1:
        raise RuntimeError("only pid 1 of a cell's own namespace may signal every process")


def others() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def find_named(name: str) -> int | None:
    """The newest living process of this name."""
    for pid in reversed(others()):
        try:
            if read_proc(f"/proc/{pid}/stat").startswith(
                tuple(f"{pid} ({name}) {s}".encode() for s in "RSDT")
            ):
                return pid
        except OSError:
            continue
    return None


def reap() -> list[tuple[int, int]]:
    """The pid and wait status of each child that has ended."""
    ended = []
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append(child)
    except ChildProcessError:
        pass
    return ended


def kill_all(*, but: int | None) -> None:
    """Returns when they have gone. No fork succeeds while a signal is pending, so none slips through."""
    check_own_namespace()
    _signal(-1, signal.SIGKILL if but is None else signal.SIGSTOP)
    gone = {but}
    while left := [pid for pid in others() if pid not in gone]:
        for pid in left if but else ():
            _signal(pid, signal.SIGKILL)
        for pid in left:
            _wait_for(pid)
        gone.update(left)
    if but:
        _signal(but, signal.SIGCONT)


def _signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return


def _wait_for(pid: int) -> None:
    try:
        process = os.pidfd_open(pid)  # the worker is the template's child, so `wait` would not do
    except OSError:
        return
    select.select([process], [], [])
    os.close(process)
