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
from ..linux.processes import read_proc
from ..wire import layout, packets
from ..wire.frames import ASK_COPY, CAN_STAND_IN, CHANNEL, HAS_STALE_FILES
from . import pools
from .interrupts import idle_executor_threads
from .native_threads import hangs_a_fork, lasting_threads, native_threads, pause_openmp, restart_themselves
from .open_files import open_descriptors
from .stale_files import CannotResume, WrittenFiles

_ALL_SIGNALS = _signal.valid_signals()
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_REPORT = b'{"type":"saved","steps":%d,"obstacle":"%b","children":%d,"closed":%d,"cut":%d}'


class Snapshot:
    """A session's saved state: a fork of the worker that sleeps until a rollback wakes it."""

    def __init__(self, rescue: socket) -> None:
        self._rescue = rescue
        self._copy = 0
        self._known_threads: set[str] = set()
        self._pool_threads: set[str] = set()  # those that a copy could not do without
        # The inodes of the worker's own pipes and sockets, and of those that are dead already.
        self._nothing_to_cut = {os.fstat(each).st_ino for each in (1, 2, rescue.fileno())}
        # Why there is no copy ("pool", "fork"), or what it would lack ("threads", "children", "pipes").
        self._obstacle = ""
        self._has_children = False
        self._has_closed_files = self._has_cut = False

    def report(self, steps: int) -> bytes:
        """The frame that says that the state after so many steps is saved."""
        losses = self._has_closed_files, self._has_cut
        self._has_closed_files = self._has_cut = False
        return _REPORT % (steps, self._obstacle.encode(), self._has_children, *losses)

    def replace(self) -> bool:
        """Fork a new copy in place of the last. Returns False here, and True in the copy if it is woken."""
        self._discard()  # first: where subprocesses are not allowed, only a lone process may fork
        self._has_children, exit_codes = _look_at_children()
        threads = native_threads()
        has_pool = any(map(hangs_a_fork, threads.values())) or not self._pool_threads.isdisjoint(threads)
        self._obstacle = "pool" if has_pool else ""
        if self._obstacle:
            return False
        if not self._known_threads.issuperset(threads):  # looking for the runtime takes a millisecond
            pause_openmp()
            self._known_threads = set(threads)
        # What a fork shares or resets, rather than copies.
        descriptors = open_descriptors()
        positions, written = _positions(descriptors), WrittenFiles(descriptors)
        pipes = self._pipes_among(descriptors)
        random = sys.modules.get("random")
        random_state = random and random.getstate()
        had_threads = _thread._count() > 0
        is_collecting = gc.isenabled()
        gc.disable()  # in the copy, no finalizer may run until what is stale has been closed
        is_copy = self._fork(pipes, written)
        if is_copy:
            _restore(positions)
            if had_threads:
                _free_stream_locks()
            self._close_stale_files(written)
        if is_collecting:
            gc.enable()
        if not is_copy:
            self._obstacle = self._obstacle or self._find_lack(threads, had_threads, pipes)
            return False
        self._has_cut = bool(pipes) or self._has_children
        if random:
            random.setstate(random_state)
        pools.restart_after_fork(pools.find_pools(), exit_codes)
        return True

    def _pipes_among(self, descriptors: dict[int, os.stat_result]) -> list[int]:
        """Those of the descriptors that are pipes or connections."""
        return [
            descriptor
            for descriptor, status in descriptors.items()
            if (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode))
            and status.st_ino not in self._nothing_to_cut
            and not _wakes_a_loop(descriptor)
        ]

    def _find_lack(self, threads: dict[str, str], had_threads: bool, pipes: list[int]) -> str:
        """What the new copy lacks. If that is a pool which it would wait for, the copy is given up."""
        # Libraries that expect forks have just ended their threads.
        left = lasting_threads(threads) if threads else set()
        if left and not restart_themselves():
            self._pool_threads = left
            self._discard()
            return "pool"
        if left or (had_threads and _thread._count() > len(idle_executor_threads())):
            return "threads"
        return "children" if self._has_children else "pipes" if pipes else ""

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

    def _fork(self, pipes: list[int], written: WrittenFiles) -> bool:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)  # no handler may run in the copy
        prctl.set_name(layout.SAVED_STATE)
        try:
            self._copy = os.fork()
        except OSError:
            self._obstacle = "fork"
        is_copy = not (self._copy or self._obstacle)
        if is_copy:
            self._sleep_until_needed(pipes, written)
        elif self._copy:
            with suppress(OSError):
                os.setpgid(self._copy, self._copy)  # a step may kill its own process group
        prctl.set_name("python")
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return is_copy

    def _sleep_until_needed(self, pipes: list[int], written: WrittenFiles) -> None:
        try:
            if pipes:
                self._nothing_to_cut.add(_hang_up(pipes))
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
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            with suppress(OSError):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _restore(positions: dict[int, int]) -> None:
    for descriptor, position in positions.items():
        with suppress(OSError):  # a library closed it after the fork, as matplotlib does its fonts
            os.lseek(descriptor, position, os.SEEK_SET)


def _hang_up(pipes: list[int]) -> int:
    """Swap the copy's pipes and connections for a dead socket, and return its inode.

    Held open, they would keep a step's `close` from reaching the other end. And after a rollback, the
    answer to the killed step's request would be taken for the answer to the next.
    """
    dead, peer = socketpair()
    peer.close()
    for descriptor in set(pipes) - {dead.fileno()}:
        with suppress(OSError):  # a thread closed it just before the fork
            os.dup2(dead.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
    inode = os.fstat(dead.fileno()).st_ino
    dead.close()
    return inode


def _wakes_a_loop(descriptor: int) -> bool:
    """Whether this is one of an event loop's own sockets, which have no addresses and never block."""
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


def _look_at_children() -> tuple[bool, dict[int, int]]:
    """Whether there are any, and the exit codes of those that have ended, by pid. None is reaped."""
    try:
        first = os.waitid(os.P_ALL, 0, _PEEK)
    except ChildProcessError:
        return False, {}
    ended = [first]
    if first:
        with suppress(OSError):  # a thread has reaped one, or the kernel keeps no such list
            for pid in read_proc(f"/proc/self/task/{os.getpid()}/children").split():
                ended.append(os.waitid(os.P_PID, int(pid), _PEEK))
    return True, {
        each.si_pid: each.si_status if each.si_code == os.CLD_EXITED else -each.si_status
        for each in ended
        if each
    }


def _free_stream_locks() -> None:
    """Free the standard streams' locks, which a thread that the fork left behind may have held."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):
            if isinstance(buffer := stream.buffer, io.BufferedWriter):  # type: ignore[union-attr]
                buffer.__init__(buffer.raw)  # type: ignore[misc]
