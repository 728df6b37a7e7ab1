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

    from .tree import ProcessState

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_IS_ARM = os.uname().machine == "aarch64"
# The numbers of read, write, readv, writev, sendfile, connect, sendto, recvfrom, sendmsg, recvmsg and splice.
_TRANSFERS = (
    (63, 64, 65, 66, 71, 203, 206, 207, 211, 212, 76)
    if _IS_ARM
    else (0, 1, 19, 20, 40, 42, 44, 45, 46, 47, 275)
)
_POLLS = (22, 72, 73, 441) if _IS_ARM else (7, 23, 232, 270, 271, 281, 441)  # each kind of poll and select
_MOST_DESCRIPTORS = 256  # that are looked at in one process


def find_worker(tree: list[ProcessState], restored: int | None) -> ProcessState | None:
    """The template's child, or else the copy that has taken its place."""
    parents = {os.getpid(), *(process.pid for process in tree)}
    for process in tree:
        if process.is_live and (process.pid == restored if restored else process.parent not in parents):
            return process
    return None


def find_copy(tree: list[ProcessState]) -> ProcessState | None:
    name = layout.SAVED_STATE.encode()
    return next((process for process in reversed(tree) if process.is_live and process.name == name), None)


def from_earlier_steps(
    tree: list[ProcessState], own: Collection[int], began: float, counted: Collection[tuple[int, int]]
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


def waits_for_host(tree: list[ProcessState], worker: ProcessState) -> bool:
    """Whether a thread is blocked on what the host serves: the channel, a standard stream or the network.

    A wrong yes gains the work little, as the supervisor gives back no more time than its own stall took.
    """
    try:
        stdin, *others = (_target_of(worker.folder, descriptor) for descriptor in (0, 1, 2, CHANNEL))
        inputs = {stdin} if stdin and stdin.startswith("pipe:") else set()
        served = inputs | set(filter(None, others))
        return any(_is_blocked(process, served, inputs) for process in tree if process.is_live)
    except PermissionError:
        return True  # it is then frozen rather than killed, and the supervisor looks for itself


def _is_blocked(process: ProcessState, served: set[str], inputs: set[str]) -> bool:
    """What a poll waits for cannot be seen, so there it is enough to hold a connection or one of `inputs`."""
    polls = False
    try:
        threads = os.listdir(f"/proc/{process.pid}/task") if process.threads > 1 else [str(process.pid)]
        for thread in threads:
            folder = f"/proc/{process.pid}/task/{thread}"
            number, *arguments = read_proc(folder + "/syscall").split()
            call = int(number) if number.isdigit() else None
            if call in _TRANSFERS and _leads_to_host(folder, int(arguments[0], 16), served):
                return True
            polls |= call in _POLLS
        held = os.listdir(process.folder + "/fd")[:_MOST_DESCRIPTORS] if polls else []
        return any(_leads_to_host(process.folder, int(each), inputs) for each in held)
    except (FileNotFoundError, ProcessLookupError):
        return False  # it has just ended


def _leads_to_host(folder: str, descriptor: int, served: set[str]) -> bool:
    target = _target_of(folder, descriptor) or ""
    if target in served or not target.startswith("socket:"):
        return target in served
    try:
        return os.getxattr(f"{folder}/fd/{descriptor}", "system.sockprotoname").startswith((b"TCP", b"UDP"))
    except OSError:
        return False  # it has just been closed


def _target_of(folder: str, descriptor: int) -> str | None:
    try:
        return os.readlink(f"{folder}/fd/{descriptor}")
    except (FileNotFoundError, ProcessLookupError):
        return None
