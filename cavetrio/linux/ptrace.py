"""Has a thread that waits in a seccomp notification make its system call again, while we trace it.

No other process can change a thread's folder or start a program for it. But a tracer can change the arguments
with which it asks, and can look at a new program before that runs.
"""

from __future__ import annotations

import ctypes
import os
import struct

from .libc import syscall
from .remote_memory import open_memory, write_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .seccomp import Notification

    # A number, a string, or a null-terminated array of strings and addresses.
    Argument = int | bytes | list[int | bytes]

_DETACH, _SYSCALL, _SET_OPTIONS = 17, 24, 0x4200
_GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
_GENERAL_REGISTERS = 1
_OPTIONS = 0x1 | 0x10 | 0x10_0000  # mark system calls, stop after an exec, and kill it if we go
_INTERRUPTED, _AT_SYSCALL, _AFTER_EXEC = 0x8005, 0x85, 0x405  # the statuses of those stops
_OWN_TRACEES = 0x4000_0000 | 0x2000_0000  # __WALL, __WNOTHREAD
_RESTART = 513  # ERESTARTNOINTR
_RED_ZONE = 128  # below the stack pointer, and in use

_IS_ARM = os.uname().machine == "aarch64"
# Places among the registers.
_ARGUMENTS = (0, 1, 2, 3, 4, 5) if _IS_ARM else (14, 13, 12, 7, 9, 8)
_NUMBER, _RESULT, _STACK, _COUNT = (8, 0, 31, 34) if _IS_ARM else (15, 10, 19, 27)


class CannotTrace(OSError):
    """The error for a host that refuses `ptrace`, or a thread that has a tracer already."""


def repeat(
    call: Notification,
    changes: dict[int, Argument],
    *,
    before: Callable[[], object],
    after: Callable[[], object],
    check_program: Callable[[int], object],
) -> None:
    """Answer the call by having it made again, with `changes` to its arguments, by index.

    Use a thread that ends afterwards. `before` and `after` enclose the second notification.
    `check_program` is given a process that has loaded a program and run none of it, and kills it by raising.
    """
    thread = call.thread
    try:
        syscall("ptrace", _SEIZE, thread)
    except OSError as error:
        call.check_waiting()
        raise CannotTrace(*error.args) from None
    call.check_waiting()  # so it is still that thread
    syscall("ptrace", _INTERRUPT, thread)
    call.fail(OSError(_RESTART, "again"))  # before Linux 5.19, the interruption has had that effect
    stop = _next_stop()
    if stop and stop.si_status == _INTERRUPTED:
        syscall("ptrace", _SET_OPTIONS, thread, 0, _OPTIONS)
        syscall("ptrace", _SYSCALL, thread)
        stop = _next_stop()
    if stop and stop.si_status == _AT_SYSCALL:
        registers = _Registers(thread)
        if (registers.number, registers.arguments) == (call.number, call.arguments):
            before()
            try:
                stop = _run_changed(registers, changes)
            finally:
                after()
    if stop:
        if stop.si_status == _AFTER_EXEC:
            check_program(stop.si_pid)
        # A signal that came first is passed on. The call then starts again, and is referred anew.
        syscall("ptrace", _DETACH, stop.si_pid, 0, stop.si_status if stop.si_status < _AT_SYSCALL else 0)


def _next_stop() -> os.waitid_result | None:
    """Wait for this thread's tracee. None if it has ended: it is left for its parent to collect."""
    event = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | _OWN_TRACEES)
    return event if event and event.si_code == os.CLD_TRAPPED else None


def _run_changed(registers: _Registers, changes: dict[int, Argument]) -> os.waitid_result | None:
    """Run the call with its new strings below its stack, and put back all but its result."""
    thread, original = registers.thread, registers.arguments
    start = (registers.stack - _RED_ZONE - len(_lay_out(changes, 0)[0])) & ~15
    block, changed = _lay_out(changes, start)
    with open_memory(thread, os.O_RDWR) as memory:
        saved = os.pread(memory, len(block), start)
        write_memory(memory, start, block)
        registers.set_arguments(changed)
        syscall("ptrace", _SYSCALL, thread)
        stop = _next_stop()
        # Not after an exec: a `vfork` parent is using that memory again by then.
        if stop and stop.si_status == _AT_SYSCALL:
            write_memory(memory, start, saved)
            restored = {index: original[index] for index in changed if _ARGUMENTS[index] != _RESULT}
            _Registers(thread).set_arguments(restored)
    return stop


def _lay_out(changes: dict[int, Argument], start: int) -> tuple[bytes, dict[int, int]]:
    """The memory that the arguments take if it begins at `start`, and each as a number."""
    block = bytearray()

    def place(value: Argument) -> int:
        if isinstance(value, int):
            return value % (1 << 64)
        data = value if isinstance(value, bytes) else struct.pack(f"{len(value)}Q", *map(place, value))
        address = start + len(block)
        block.extend(data + bytes(8 + -len(data) % 8))
        return address

    numbers = {index: place(value) for index, value in changes.items()}
    return bytes(block), numbers


class _Registers:
    """The general registers of a stopped tracee."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self._values = (ctypes.c_uint64 * _COUNT)()
        self._transfer(_GET_REGISTERS)
        self.number: int = self._values[_NUMBER]
        self.stack: int = self._values[_STACK]
        self.arguments: tuple[int, ...] = tuple(self._values[place] for place in _ARGUMENTS)

    def set_arguments(self, values: dict[int, int]) -> None:
        for index, value in values.items():
            self._values[_ARGUMENTS[index]] = value
        self._transfer(_SET_REGISTERS)

    def _transfer(self, request: int) -> None:
        vector = (ctypes.c_uint64 * 2)(ctypes.addressof(self._values), ctypes.sizeof(self._values))
        syscall("ptrace", request, self.thread, _GENERAL_REGISTERS, ctypes.addressof(vector))
