"""The keeper's end of one cell's link to its guard, which watches the cell's host folders from the host."""

from __future__ import annotations

import _socket
import _thread
import errno
import itertools
import os
import select
import time

from ..linux.pathnames import nearest
from ..linux.processes import ProcStat, poll_one
from ..wire import guard_messages as messages
from ..wire import packets
from ..wire.watched import WATCHED
from . import arguments, size_notes
from .level import binds_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..linux.seccomp import Notification
    from ..linux.sockets import Socket
    from ..wire.blueprint import Blueprint, Masks, Verb, View
    from ..wire.message import Message

_VERBS: dict[str, Verb] = {
    **dict.fromkeys(("open", "openat", "creat"), "write"),
    **dict.fromkeys(("mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat"), "make"),
    **dict.fromkeys(("link", "linkat"), "link"),
    **dict.fromkeys(("rename", "renameat", "renameat2"), "rename"),
    **dict.fromkeys(("unlink", "unlinkat", "rmdir"), "remove"),
}
_GITS_OWN = ("/config", "/config.worktree", "/commondir")
_QUIET_MS = 50  # without a write, before the writers are looked at
_SWEEP_TRIES, _SWEEP_PAUSE = 40, 0.0005
_MOST_FOLDERS = 10_000
_MOST_WRITERS = 1024  # that are remembered between sweeps


class GuardLink:
    """One cell's link to its guard: it reports writes, asks about guarded paths and takes masks.

    `apply` puts masks in force, and says whether each path was found. `cell` is the cell's own link.
    """

    def __init__(
        self,
        link: Socket,
        cell: Socket,
        blueprint: Blueprint,
        view: View,
        apply: Callable[[Masks], bool],
        notes: int,
    ) -> None:
        self._notes = size_notes.Sender(notes)
        self._link = link
        self._cell = cell
        self._apply = apply
        binds = binds_of(blueprint, view)
        self._trees = tuple(path + "/" for path in binds if binds[path] == "write")
        self._read_grants = [path for path in binds if binds[path] == "read" and path.startswith(self._trees)]
        self._secret_words = blueprint["secret_words"]
        self._note_masks(view["masks"])
        self._lock = _thread.allocate_lock()  # held while a write is let through, and during a sweep
        # The threads whose writes may not be over, with the CPU time that the last sweep found.
        self._writers: dict[int, int | None] = {}
        self._is_writing = self._is_renaming = self._has_just_written = self._is_closed = False
        self._asked: dict[int, tuple[Notification, Callable[[], object]]] = {}
        self._closed = _thread.allocate_lock()  # the thread waits for `close` before it lets go of the link
        self._closed.acquire()
        self._ids = itertools.count()
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        _thread.start_new_thread(self._run, ())

    def _note_masks(self, masks: Masks) -> None:
        self._hidden = masks["hidden"]
        self._covered = {*masks["hidden"], *masks["read_only"], *self._read_grants}
        self._covered_folders: dict[str, bool] = {}  # whether each that has been asked about is covered
        # By name as well, since a folder may have moved a moment before the masks have followed it.
        self._names = {path.rpartition("/")[2] for path in (*self._covered, *masks["pinned"])}

    def screen(self, call: Notification, name: str, carry_on: Callable[[], object]) -> None:
        """Run `carry_on`, which answers the call, once the guard knows what it must of it."""
        verb = _VERBS.get(name)
        flags = WATCHED[name][0][2] if verb == "write" else None
        is_read = isinstance(flags, int) and not call.arguments[flags] & (os.O_ACCMODE | os.O_CREAT)
        if verb is None or is_read or not self._trees:
            carry_on()
            return
        try:
            paths = [arguments.full_path(call, folder, index) for folder, index, _ in WATCHED[name]]
        except OSError:
            paths = []
        with self._lock:
            self._note_writer(call.thread)
            if verb == "rename" and not self._is_renaming:
                self._announce(messages.Renaming())
                self._is_renaming = True
            how = call.arguments[flags] if isinstance(flags, int) else os.O_TRUNC
            if verb != "make" and not (how & os.O_EXCL or self._is_closed):
                for path in paths:
                    discards = path is paths[-1] and verb != "link" and bool(how & os.O_TRUNC)
                    self._notes.note(call.thread, path, self._is_metered, discards=discards)
            if question := self._question(call, name, verb, paths):
                self._asked[number := next(self._ids)] = call, carry_on
                if self._tell(messages.Question(number, *question)):
                    return
                del self._asked[number]  # the masks still hold, and what it makes is judged afterwards
            carry_on()

    def _note_writer(self, thread: int) -> None:
        if not self._is_writing:
            self._announce(messages.Writing())
            self._is_writing, self._is_renaming = True, False
            os.eventfd_write(self._alarm, 1)
        self._writers[thread], self._has_just_written = None, True

    def _announce(self, message: Message) -> None:
        if self._is_closed or not self._tell(message):
            raise OSError(errno.EIO, "the guard has gone")

    def _is_metered(self, real: str) -> bool:
        return (real + "/").startswith(self._trees) and not nearest(real, self._hidden)

    def _question(
        self, call: Notification, name: str, verb: Verb, paths: list[str]
    ) -> tuple[Verb, str, str | None] | None:
        """What to ask the guard, if anything. No promise rests on it, as the call's memory may change."""
        if name == "renameat2" and arguments.integer(call, 4):
            verb = "link"  # it replaces nothing, or else is an exchange, which a mask refuses
        if any(self._concerns(verb, os.path.normpath(path)) for path in paths):
            return verb, paths[-1], paths[0] if len(paths) > 1 else None
        return None

    def _concerns(self, verb: Verb, path: str) -> bool:
        if not (path + "/").startswith(self._trees):
            return False
        folder, _, name = path.rpartition("/")
        known = self._covered_folders  # masks come on another thread, which replaces this
        if folder not in known:
            if len(known) >= _MOST_FOLDERS:
                known.clear()
            known[folder] = nearest(folder or "/", self._covered) is not None
        if name in self._names or known[folder]:
            return True
        if verb == "remove":
            return False
        if path.endswith(_GITS_OWN) or (".env" in path and ".env" in "/".join(path.rsplit("/", 2)[1:])):
            return True
        return "/." in path and any(map(path.__contains__, self._secret_words))

    def note_if_hidden(self, path: str) -> None:
        """Tell the guard if this real path, which a process is about to read, is hidden."""
        if self._hidden and nearest(path, self._hidden) and self._has_room():
            self._tell(messages.ReadRefused(path))

    def _has_room(self) -> bool:
        """Whether to send a message that could wait. Most of the buffer is kept for those that cannot."""
        return not self._is_closed and bool(poll_one(self._link.fileno(), select.POLLOUT) & select.POLLOUT)

    def _tell(self, message: Message) -> bool:
        try:
            packets.send(self._link, message, flags=_socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True

    def _run(self) -> None:
        try:
            self._serve()
        except Exception:  # the guard has hung up, or masks could not be applied
            with self._lock:
                if not self._is_closed:
                    self._cell.shutdown(_socket.SHUT_RDWR)  # nothing may run unguarded
        finally:
            self._closed.acquire()
            with self._lock:
                self._link.close()
                os.close(self._alarm)

    def _serve(self) -> None:
        events = select.poll()
        events.register(self._link, select.POLLIN)
        events.register(self._alarm, select.POLLIN)
        due = 0.0
        while True:
            wait = max(due - time.monotonic(), 0) * 1000 if self._is_writing else None
            ready = dict(events.poll(wait))
            if self._alarm in ready:
                os.eventfd_read(self._alarm)
            if self._link.fileno() in ready:
                self._obey(packets.receive(self._link)[0])
            if self._is_writing and time.monotonic() >= due:
                due = time.monotonic() + _QUIET_MS / 1000
                has_just_written, self._has_just_written = self._has_just_written, False
                if not has_just_written or len(self._writers) > _MOST_WRITERS:
                    self._sweep()

    def _obey(self, order: Message) -> None:
        match order:
            case messages.NewMasks():
                self._note_masks(order.masks)
                packets.send(self._link, messages.Applied(order.number, self._apply(order.masks)))
            case messages.Hide():
                self._apply(order.masks)
            case messages.CheckWriters():
                for _ in range(_SWEEP_TRIES):
                    if self._sweep():
                        break
                    time.sleep(_SWEEP_PAUSE)
                packets.send(self._link, messages.WritersChecked())
            case messages.Decision():
                self._answer(order.number, order.error)

    def _answer(self, number: int, error: int | None) -> None:
        with self._lock:
            call, carry_on = self._asked.pop(number)
            try:
                self._note_writer(call.thread)
                carry_on() if error is None else call.answer(error)
            except (OSError, ValueError, OverflowError) as failure:
                call.fail(failure)

    def _sweep(self) -> bool:
        """Forget the writers whose system calls are over. False if it is worth trying again at once."""
        with self._lock:
            for thread, before in list(self._writers.items()):
                self._writers[thread] = now = _time_if_running(thread)
                if now is None or before not in (None, now):
                    del self._writers[thread]
            if self._is_writing and not (self._writers or self._asked) and self._has_room():
                self._is_writing = not self._tell(messages.Quiet())
            return not self._writers or bool(self._asked)

    def close(self) -> None:
        """Close the link.

        Call it once the cell's processes have gone, and before the cell's own is closed.
        """
        with self._lock:
            self._is_closed = True
            self._notes.close()
            self._link.shutdown(_socket.SHUT_RDWR)
        self._closed.release()


def _time_if_running(thread: int) -> int | None:
    """A thread's ticks in user mode, which stand still in a system call. None if it is gone or asleep."""
    try:
        stat = ProcStat(f"/proc/{thread}/task/{thread}")
    except OSError:
        return None
    return stat.user_ticks if stat.state in b"RD" else None
