"""Tells which of a cell's processes is the worker, which its sleeping copy, and which a step has started."""

from __future__ import annotations

import os
import time

from ..linux.processes import read_proc
from ..wire import layout
from ..wire.frames import CHANNEL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from .tree import Process

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
# The numbers of write, writev, sendfile, sendto, recvfrom, sendmsg and recvmsg.
_TRANSFERS = (
    (64, 66, 71, 206, 207, 211, 212) if os.uname().machine == "aarch64" else (1, 20, 40, 44, 45, 46, 47)
)


def find_worker(tree: list[Process], restored: int | None) -> Process | None:
    """The template's child, or else the copy that has taken its place."""
    parents = {os.getpid(), *(process.pid for process in tree)}
    for process in tree:
        if process.is_live and (process.pid == restored if restored else process.parent not in parents):
            return process
    return None


def find_copy(tree: list[Process]) -> Process | None:
    name = layout.SAVED_STATE.encode()
    return next((process for process in reversed(tree) if process.is_live and process.name == name), None)


def from_earlier_steps(
    tree: list[Process], own: Collection[int], began: float, counted: Collection[tuple[int, bytes]]
) -> set[int]:
    """Those that were there when the step `began`, and their descendants. `own` are the worker and its copy.

    A process's start is known only to a clock tick. Within the step's own tick, `counted` decides.
    """
    tick = int((time.clock_gettime(time.CLOCK_BOOTTIME) - (time.monotonic() - began)) * _TICKS_A_SECOND)
    others = [process for process in tree if process.is_live and process.pid not in own]
    found = {each.pid for each in others if each.start_tick < tick or each.identity in counted}
    while children := {each.pid for each in others if each.parent in found} - found:
        found |= children
    return found


def waits_for_host(tree: list[Process], worker: Process) -> bool:
    """Whether a thread is blocked on the worker's channel, stdout or stderr, which the host serves."""
    try:
        served = {_target_of(worker.folder, descriptor) for descriptor in (1, 2, CHANNEL)} - {None}
        return any(_blocked_on(process) & served for process in tree if process.is_live)
    except PermissionError:
        return True  # it is then frozen rather than killed, and the supervisor looks for itself


def _blocked_on(process: Process) -> set[str | None]:
    targets = set()
    try:
        threads = os.listdir(f"/proc/{process.pid}/task") if process.threads > 1 else [str(process.pid)]
        for thread in threads:
            folder = f"/proc/{process.pid}/task/{thread}"
            number, *arguments = read_proc(folder + "/syscall").split()
            if number.isdigit() and int(number) in _TRANSFERS:
                targets.add(_target_of(folder, int(arguments[0], 16)))
    except (FileNotFoundError, ProcessLookupError):
        pass  # it has just ended
    return targets


def _target_of(folder: str, descriptor: int) -> str | None:
    try:
        return os.readlink(f"{folder}/fd/{descriptor}")
    except (FileNotFoundError, ProcessLookupError):
        return None
