"""The sleeping copy that holds a session's state, and all that a fork would get wrong about it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` turns each mask into enums, which is slow
import _thread
import gc
import io
import os
import stat
import sys
from _socket import socket, socketpair
from contextlib import suppress

from ..linux import prctl
from ..wire import layout, packets
from ..wire.frames import CHANNEL
from .open_files import open_descriptors

# Threads of these pools do not survive a fork, and the library waits for them for ever.
_FATAL_THREADS = ("polars", "rayon", "tokio", "async-executor")
_IDLE_THREADS = ("polars-ooc",)  # importing polars starts this cleaner, which nothing waits for
_ALL_SIGNALS = _signal.valid_signals()
_OMP_PAUSE_SOFT = 1


class Snapshot:
    def __init__(self, rescue: socket) -> None:
        self._rescue = rescue
        self._copy = 0
        self._known_threads: set[str] = set()
        self.obstacle = ""  # why there is no copy: "threads" or "fork"

    def replace(self) -> bool:
        """Returns False here, and True in the copy if it is ever woken."""
        self._discard()  # first: where subprocesses are not allowed, only a lone process may fork
        self.obstacle = "" if self._prepare_threads() else "threads"
        if self.obstacle:
            return False
        # What a fork shares or resets, rather than copies.
        descriptors = open_descriptors()
        positions = _positions(descriptors)
        random = sys.modules.get("random")
        random_state = random and random.getstate()
        had_threads = _thread._count() > 0
        if not self._fork(descriptors):
            return False
        for descriptor, position in positions.items():
            with suppress(OSError):  # a library closed it after the fork, as matplotlib does its fonts
                os.lseek(descriptor, position, os.SEEK_SET)
        if random:
            random.setstate(random_state)
        if had_threads:
            _recover_from_threads()
        return True

    def _discard(self) -> None:
        with suppress(ChildProcessError):  # a step has reaped it
            if self._copy and not os.waitpid(self._copy, os.WNOHANG)[0]:
                os.kill(self._copy, _signal.SIGKILL)
                os.waitpid(self._copy, 0)
        self._copy = 0

    def _prepare_threads(self) -> bool:
        """Stop the native pools that can start again by themselves. False if one that cannot is left."""
        threads = os.listdir("/proc/self/task")[1:]
        if len(threads) <= _thread._count():
            return True
        names = map(_name_of, threads)
        if any(name.startswith(_FATAL_THREADS) and not name.startswith(_IDLE_THREADS) for name in names):
            return False
        if not self._known_threads.issuperset(threads):  # looking for the runtime takes a millisecond
            _pause_openmp()
            self._known_threads = set(threads)
        return True

    def _fork(self, descriptors: dict[int, os.stat_result]) -> bool:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)  # no handler may run in the copy
        prctl.set_name(layout.SAVED_STATE)
        try:
            self._copy = os.fork()
        except OSError:
            self.obstacle = "fork"
        is_copy = not (self._copy or self.obstacle)
        if is_copy:
            self._sleep_until_needed(descriptors)
        elif self._copy:
            with suppress(OSError):
                os.setpgid(self._copy, self._copy)  # a step may kill its own process group
        prctl.set_name("python")
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return is_copy

    def _sleep_until_needed(self, descriptors: dict[int, os.stat_result]) -> None:
        try:
            del descriptors[self._rescue.fileno()]
            _hang_up(descriptors)
            self._rescue.setblocking(True)
            _, (channel,) = packets.receive_bytes(self._rescue, 1)
            os.dup2(channel, CHANNEL, inheritable=False)
            os.close(channel)
            while _signal.sigtimedwait(_ALL_SIGNALS, 0):
                pass
        except BaseException:
            os._exit(0)


def _positions(descriptors: dict[int, os.stat_result]) -> dict[int, int]:
    positions = {}
    for descriptor, status in descriptors.items():
        if stat.S_ISREG(status.st_mode):
            with suppress(OSError):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _hang_up(descriptors: dict[int, os.stat_result]) -> None:
    """Swap the copy's pipes and connections for dead ones.

    Held open, they would keep a step's `close` from reaching the other end. And after a rollback, the
    answer to the killed step's request would be taken for the answer to the next.
    """
    live = [
        descriptor
        for descriptor, status in descriptors.items()
        if stat.S_ISFIFO(status.st_mode) or (stat.S_ISSOCK(status.st_mode) and not _wakes_a_loop(descriptor))
    ]
    if live:
        dead, peer = socketpair()
        peer.close()
        for descriptor in set(live) - {dead.fileno()}:
            with suppress(OSError):  # a thread closed it just before the fork
                os.dup2(dead.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
        dead.close()


def _wakes_a_loop(descriptor: int) -> bool:
    """An event loop's own pair of sockets has no addresses, and never blocks."""
    try:
        if os.get_blocking(descriptor):
            return False
        probe = socket(fileno=descriptor)
        try:
            return bool(probe.getsockname() == probe.getpeername() == "")
        finally:
            probe.detach()
    except OSError:
        return False


def _name_of(thread: str) -> str:
    try:
        with open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            return name.read()
    except OSError:
        return ""


def _pause_openmp() -> None:
    """GNU's runtime would wait for ever for the threads that a fork leaves behind. Wheels bring their own."""
    import ctypes

    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line[line.index("/") : -1] for line in maps if "/libgomp" in line}
    for path in paths:
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _recover_from_threads() -> None:
    """The fork left them behind, perhaps holding a stream's lock, or due to do an executor's work."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):
            if isinstance(buffer := stream.buffer, io.BufferedWriter):  # type: ignore[union-attr]
                buffer.__init__(buffer.raw)  # type: ignore[misc]
    if executors := sys.modules.get("concurrent.futures.thread"):
        for each in gc.get_objects():
            if issubclass(type(each), executors.ThreadPoolExecutor):
                each._threads, each._idle_semaphore = set(), sys.modules["threading"].Semaphore(0)
                each._work_queue = type(each._work_queue)()
