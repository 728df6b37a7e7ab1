"""Looking at other processes, and tidying this one."""

from __future__ import annotations

import errno
import os
import select
import time

from .libc import syscall

SIGINT, SIGKILL, SIGCONT, SIGSTOP = 2, 9, 18, 19  # `signal` is slow to import

_LAST_DESCRIPTOR = 0xFFFF_FFFF
_SAME_MEMORY = 1
_CLOSE_ON_EXEC = 1


class Descriptor(int):
    """A file descriptor that a `with` block closes. Given a path, it opens that with `O_PATH`."""

    def __new__(cls, source: int | str) -> Descriptor:
        return super().__new__(cls, os.open(source, os.O_PATH) if isinstance(source, str) else source)

    def __enter__(self) -> int:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self)


# Portable builds of Python, such as conda's and uv's, have no binding for these three.
def open_pidfd(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)


def kill_by_pidfd(pidfd: int, number: int = SIGKILL) -> None:
    try:
        syscall("pidfd_send_signal", pidfd, number, None, 0)
    except ProcessLookupError:
        return


def pid_of(pidfd: int) -> int:
    """As this process sees it. It is not positive if that one has gone, or if this is no pidfd."""
    return proc_field(read_proc(f"/proc/self/fdinfo/{pidfd}"), b"Pid")


def memory_file(name: str) -> int:
    return syscall("memfd_create", name.encode(), _CLOSE_ON_EXEC)


def read_proc(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


class ProcStat:
    """The fields of a process's or a thread's `stat` file in /proc. Raises OSError if it has gone."""

    __slots__ = (
        "arguments",
        "faults",
        "flags",
        "ignored_signals",
        "name",
        "parent",
        "reaped_ticks",
        "resident_pages",
        "session",
        "start_tick",
        "state",
        "system_ticks",
        "terminal",
        "threads",
        "user_ticks",
        "virtual_bytes",
    )

    def __init__(self, folder: str) -> None:
        # The name may hold anything, even spaces and brackets.
        head, _, tail = read_proc(folder + "/stat").rpartition(b")")
        fields = tail.split()  # proc(5) numbers the first of these 3
        if not fields:
            raise ProcessLookupError(errno.ESRCH, "it has just ended", folder)
        self.name = head.partition(b"(")[2]
        self.state = fields[0]  # a letter, such as b"R", b"S" or b"Z"
        self.parent = int(fields[1])
        self.session = int(fields[3])
        self.terminal = int(fields[4])  # the controlling terminal's device number, or 0
        self.flags = int(fields[6])
        self.faults = int(fields[7]) + int(fields[8])  # minor ones, with those of reaped children
        self.user_ticks = int(fields[11])
        self.system_ticks = int(fields[12])
        self.reaped_ticks = int(fields[13]) + int(fields[14])  # the CPU time of reaped children
        self.threads = int(fields[17])
        self.start_tick = int(fields[19])
        self.virtual_bytes = int(fields[20])
        self.resident_pages = int(fields[21])
        self.ignored_signals = int(fields[30])  # signal N is bit N - 1
        self.arguments = fields[45:47]  # the addresses at which the command line starts and ends


def proc_field(text: bytes, name: bytes) -> int:
    """The number on the `name:` line of a /proc file, or 0 if there is none. Not for the first line."""
    start = text.find(b"\n" + name + b":")
    return int(text[start + len(name) + 2 : start + 80].split(None, 1)[0]) if start >= 0 else 0


def status_field(thread: int, name: bytes) -> int:
    return proc_field(read_proc(f"/proc/{thread}/status"), name)


def has_pending_signals(pid: int) -> bool:
    """Whether any that were sent to the whole process have yet to be delivered."""
    try:
        return bool(read_proc(f"/proc/{pid}/status").partition(b"\nShdPnd:")[2].split(None, 1)[0].strip(b"0"))
    except (OSError, IndexError):
        return False  # it has gone


def cpu_seconds_of(pid: int) -> float | None:
    """Of all its threads, to the nanosecond. None if it has gone."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the kernel's id of a process's CPU clock
    except OSError:
        return None


def borrow_descriptor(process: int, descriptor: int) -> int:
    with Descriptor(open_pidfd(process)) as handle:
        return syscall("pidfd_getfd", handle, descriptor & _LAST_DESCRIPTOR, 0)


def share_memory(first: int, second: int) -> bool:
    return syscall("kcmp", first, second, _SAME_MEMORY, 0, 0) == 0


def send_signal(pid: int, number: int) -> bool:
    """False if there is no such process."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    return True


def interrupt(pid: int) -> None:
    """Send SIGINT to its main thread, which is the one that Python raises KeyboardInterrupt in."""
    try:
        syscall("tgkill", pid, pid, SIGINT)
    except ProcessLookupError:
        return


def poll_one(descriptor: int, wanted: int, milliseconds: float | None = 0) -> int:
    """The events that it has, or 0 if none came in time."""
    watch = select.poll()
    watch.register(descriptor, wanted)
    return next((events for _, events in watch.poll(milliseconds)), 0)


def wait_for_exit(pid: int) -> None:
    """Wait until a process has exited. It need not be our child, and is not reaped."""
    try:
        process = open_pidfd(pid)
    except OSError as error:
        if error.errno in (errno.ESRCH, errno.ENOENT, errno.EINVAL):  # by kernel version: it has gone
            return
        raise
    with Descriptor(process):
        poll_one(process, select.POLLIN, None)


def erase_command_line(name: bytes) -> None:
    """Have `ps` show this name alone for this process."""
    import ctypes

    start, end = map(int, ProcStat("/proc/self").arguments)
    ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)


def fill_closed_streams() -> None:
    """Fill any of descriptors 0 to 2 that is closed, or the next that we open would be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def close_all_but(*kept: int) -> None:
    """Close every descriptor above 2 that is not in `kept`."""
    first = 3
    for descriptor in (*sorted(kept), _LAST_DESCRIPTOR):
        if descriptor > first:
            syscall("close_range", first, descriptor - 1, 0)
        first = max(first, descriptor + 1)
