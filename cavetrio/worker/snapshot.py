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
from ..wire.frames import ASK_COPY, CAN_STAND_IN, CHANNEL, HAS_STALE_FILES
from . import pools
from .interrupts import idle_executor_threads
from .native_threads import hangs_a_fork, native_threads, pause_openmp
from .open_files import open_descriptors
from .stale_files import CannotResume, WrittenFiles

_ALL_SIGNALS = _signal.valid_signals()
_REPORT = b'{"type":"saved","steps":%d,"obstacle":"%b","children":%d,"closed":%d}'


class Snapshot:
    def __init__(self, rescue: socket) -> None:
        self._rescue = rescue
        self._copy = 0
        self._known_threads: set[str] = set()
        # Why there is no copy ("pool", "fork"), or why it would lack something ("threads").
        self._obstacle = ""
        self._has_children = False
        self._has_closed_files = False

    def report(self, steps: int) -> bytes:
        """The frame that says that the state after so many steps is saved."""
        has_closed_files, self._has_closed_files = self._has_closed_files, False
        return _REPORT % (steps, self._obstacle.encode(), self._has_children, has_closed_files)

    def replace(self) -> bool:
        """Returns False here, and True in the copy if it is ever woken."""
        self._discard()  # first: where subprocesses are not allowed, only a lone process may fork
        self._has_children = _has_children()
        threads = native_threads()
        self._obstacle = "pool" if any(map(hangs_a_fork, threads.values())) else ""
        if self._obstacle:
            return False
        if not self._known_threads.issuperset(threads):  # looking for the runtime takes a millisecond
            pause_openmp()
            self._known_threads = set(threads)
        # What a fork shares or resets, rather than copies.
        descriptors = open_descriptors()
        positions, written = _positions(descriptors), WrittenFiles(descriptors)
        random = sys.modules.get("random")
        random_state = random and random.getstate()
        had_threads = _thread._count() > 0
        is_collecting = gc.isenabled()
        gc.disable()  # in the copy, no finalizer may run until what is stale has been closed
        is_copy = self._fork(descriptors, written)
        if is_copy:
            if had_threads:
                _free_stream_locks()
            self._close_stale_files(written)
        if is_collecting:
            gc.enable()
        if not is_copy:
            # Libraries that expect forks have just ended their threads. The copy lacks any that are left.
            is_busy = had_threads and _thread._count() > len(idle_executor_threads())
            if not self._obstacle and (is_busy or (threads and native_threads())):
                self._obstacle = "threads"
            return False
        for descriptor, position in positions.items():
            with suppress(OSError):  # a library closed it after the fork, as matplotlib does its fonts
                os.lseek(descriptor, position, os.SEEK_SET)
        if random:
            random.setstate(random_state)
        pools.restart_after_fork(pools.find_pools())
        return True

    def _close_stale_files(self, written: WrittenFiles) -> None:
        try:
            closed = written.close_stale()
        except (CannotResume, OSError):
            os._exit(0)  # the session goes on in a new interpreter
        if closed:
            self._has_closed_files = True
            with suppress(OSError):
                os.write(2, os.fsencode(f"cavetrio: no longer open for writing: {', '.join(closed)}\n"))

    def _discard(self) -> None:
        with suppress(ChildProcessError):  # a step has reaped it
            if self._copy and not os.waitpid(self._copy, os.WNOHANG)[0]:
                os.kill(self._copy, _signal.SIGKILL)
                os.waitpid(self._copy, 0)
        self._copy = 0

    def _fork(self, descriptors: dict[int, os.stat_result], written: WrittenFiles) -> bool:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)  # no handler may run in the copy
        prctl.set_name(layout.SAVED_STATE)
        try:
            self._copy = os.fork()
        except OSError:
            self._obstacle = "fork"
        is_copy = not (self._copy or self._obstacle)
        if is_copy:
            self._sleep_until_needed(descriptors, written)
        elif self._copy:
            with suppress(OSError):
                os.setpgid(self._copy, self._copy)  # a step may kill its own process group
        prctl.set_name("python")
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return is_copy

    def _sleep_until_needed(self, descriptors: dict[int, os.stat_result], written: WrittenFiles) -> None:
        try:
            del descriptors[self._rescue.fileno()]
            _hang_up(descriptors)
            self._rescue.setblocking(True)
            while (message := packets.receive_bytes(self._rescue, 1))[0] == ASK_COPY:
                self._rescue.send(HAS_STALE_FILES if written.any_is_stale() else CAN_STAND_IN)
            (channel,) = message[1]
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


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _free_stream_locks() -> None:
    """A thread that the fork left behind may have held one."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):
            if isinstance(buffer := stream.buffer, io.BufferedWriter):  # type: ignore[union-attr]
                buffer.__init__(buffer.raw)  # type: ignore[misc]
