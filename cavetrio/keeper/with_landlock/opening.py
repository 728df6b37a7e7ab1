"""Opens for a worker what Landlock cannot grant it: its own /proc, terminals, our files, guarded trees."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import select
import stat
import struct
import time

from ...linux import processes
from ...linux.pathnames import trace
from ...linux.processes import Descriptor
from .. import arguments
from . import proc_files
from .places import CheckedName, Places, exactly, path_of, reopen, require
from .redirects import PROC_STAND_INS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from ..cell_broker import CellBroker
    from .shortcuts import Shortcuts
    from .tracing import Tracer

# The arguments with the folder, the path, the flags and the mode.
OPEN_CALLS = {"open": (None, 0, 1, 2), "openat": (0, 1, 2, 3), "creat": (None, 0, None, 1)}

_CREAT_FLAGS = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_TERMINAL_NUMBER = 0x8004_5430  # TIOCGPTN
_MOST_TERMINALS = 64
_PIPE_PAUSE = 0.005
_SPLICE_NONBLOCK = 2


class Opener:
    """The handler of one cell's `open` calls."""

    def __init__(self, broker: CellBroker, places: Places, shortcuts: Shortcuts, tracer: Tracer) -> None:
        self._broker = broker
        self._places = places
        self._shortcuts = shortcuts
        self._tracer = tracer
        # A descriptor of a closed one is dead, even if its name is reused.
        self._terminals: dict[str, int] = {}

    def forget(self) -> None:
        while self._terminals:
            os.close(self._terminals.popitem()[1])

    def open(self, call: Notification, name: str) -> None:
        folder_index, path_index, flags_index, mode_index = OPEN_CALLS[name]
        flags = _CREAT_FLAGS if flags_index is None else call.arguments[flags_index] & 0x7FFF_FFFF
        places, access = self._places, flags & os.O_ACCMODE
        if not flags & os.O_PATH:
            if access == os.O_ACCMODE:
                # Neither to read nor to write, so Landlock would check nothing.
                return call.answer(errno.EACCES)
            if flags & os.O_TRUNC and not access:
                return call.answer(errno.EACCES)  # before ABI 3, Landlock would see only a read
        try:
            path = places.path_in(call, folder_index, path_index)
        except OSError as error:
            return places.leave_to_landlock(call, error, reading=not access)
        if flags & os.O_PATH:
            return self._locate(call, path, path_index)
        permissions = call.arguments[mode_index] & 0o1777
        if places.is_ordinary(path):
            is_left = places.is_left_to_landlock(
                reading=not access, writing=bool(access or flags & os.O_CREAT)
            )
            if is_left and not places.starts_in_a_copy(call):
                return call.proceed()
            if self._shortcuts.open(call, path, flags, permissions):
                return None
        if not path.startswith("/"):
            return call.answer(errno.ENOTDIR)  # it starts at a pipe or the like
        return self._open_path(call, path, flags, permissions)

    def _locate(self, call: Notification, path: str, path_index: int) -> None:
        """Answer an `open` with O_PATH. It gives no more than `stat` does, and cannot be handed over."""
        if (actual := self._places.elsewhere(path, folders=False)) is None:
            return call.proceed()
        if not os.path.lexists(actual.rstrip("/")):
            return call.answer(errno.ENOENT)
        return self._tracer.repeat(call, {path_index: os.fsencode(actual)}, path)

    def _open_path(
        self, call: Notification, path: str, flags: int, permissions: int, *, is_first: bool = True
    ) -> None:
        places, reading = self._places, not flags & os.O_ACCMODE
        writing = not reading or bool(flags & os.O_CREAT)
        plain, moved = os.path.normpath(path), places.redirects.moved(path)
        if (plain + "/").startswith(("/proc/", "/dev/")) and not moved:
            if link := arguments.own_link(call, plain):
                return self._open_again(call, link, flags)
            if plain.startswith("/proc"):
                return self._open_in_proc(call, plain, flags, is_first)
            if plain == "/dev/tty" and not places.trusts_landlock(reading=reading):
                return self._open_terminal(call, self._controlling_terminal(call), flags)
            if plain == "/dev/ptmx" or plain in self._terminals:
                return self._open_terminal(call, plain, flags)
        if not writing and (copy := places.redirects.stand_in(os.path.normpath(moved or path), folders=True)):
            with exactly(copy) as file:
                return _hand_over(call, file, flags)
        if not (writing or moved or places.is_in_view(path)):
            return call.answer(errno.ENOENT)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        wants_folder = path.endswith("/")
        follow = wants_folder or not (flags & os.O_NOFOLLOW or is_exclusive)
        try:
            real = places.resolve(path, follow=follow)
        except OSError as error:
            if moved:
                raise
            return places.leave_to_landlock(call, error, reading=reading)
        needs_help = places.needs_help(path, real, reading=reading, writing=writing)
        if not (needs_help or places.starts_in_a_copy(call)):
            return call.proceed()
        if is_first and follow and real != plain and (own := _way_into_proc(moved or path)):
            return self._open_path(
                call, arguments.past_own_link(call, own), flags, permissions, is_first=False
            )
        if wants_folder and flags & os.O_CREAT:
            return call.answer(errno.EISDIR)
        if not flags & os.O_CREAT:
            os.lstat(real)  # as under Landlock, a missing file is not a refusal
        if self._broker.guard and not writing:
            self._broker.guard.note_if_hidden(real)
        with places.reach(real, writing=False) as place:
            return self._open_place(call, place, flags, permissions)

    def _open_place(self, call: Notification, place: CheckedName, flags: int, permissions: int) -> None:
        try:
            found = place.find()
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            require(place.mode, writing=True)
            permissions &= ~self._places.umask_of(call)
            call.check_waiting()
            try:
                made = os.open(place.name, flags | os.O_EXCL, permissions, dir_fd=place.folder)
            except FileExistsError:  # another process came first
                found = place.find()
            else:
                return _give(call, made, flags)
        with found:
            if flags & os.O_CREAT and flags & os.O_EXCL:
                raise OSError(errno.EEXIST, "it exists")
            require(place.mode, writing=bool(flags & os.O_ACCMODE))
            return self._open_found(call, found, place.mode, flags, permissions)

    def _open_found(
        self, call: Notification, file: int, mode: str | None, flags: int, permissions: int
    ) -> None:
        kind = os.fstat(file).st_mode
        if (stat.S_ISCHR(kind) or stat.S_ISBLK(kind)) and mode != "device":
            raise OSError(errno.EACCES, "a device in a granted folder")
        if stat.S_ISDIR(kind) and flags & os.O_CREAT:
            raise OSError(errno.EISDIR, "a folder")
        if stat.S_ISFIFO(kind) and not flags & (os.O_NONBLOCK | os.O_RDWR):
            pipe = os.dup(file)
            try:
                return self._broker.in_a_thread(call, lambda: _open_pipe(call, pipe, flags))
            except OSError:
                os.close(pipe)
                raise
        is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        return _hand_over(call, file, flags, permissions & ~self._places.umask_of(call) if is_nameless else 0)

    def _open_again(self, call: Notification, link: str, flags: int) -> None:
        """Open /dev/stdout or its like, whose file may be one that we opened."""
        places, writing = self._places, bool(flags & os.O_ACCMODE)
        with Descriptor(link) as file:
            real = path_of(file)
            if real in self._terminals:
                return self._open_terminal(call, real, flags)
            if real.startswith("pipe:") and not places.trusts_landlock(reading=not writing):
                return _hand_over(call, file, flags)
            if not real.startswith("/") or not places.needs_help(
                real, real, reading=not writing, writing=writing
            ):
                return places.leave_to_landlock(call, reading=not writing)
            return self._open_found(call, file, places.check_file(file, writing=writing), flags, 0o600)

    def _open_in_proc(self, call: Notification, path: str, flags: int, is_first: bool) -> None:
        places, tree = self._places, self._places.backend.tree
        if path == "/proc":  # the list of ids, which `stat` would find one by one
            with exactly(path) as folder:
                return _hand_over(call, folder, flags)
        first, rest = proc_files.split(call, path)
        if first.isdigit() and len(rest) == 2 and rest[0] == "fd":
            with proc_files.find_pipe(tree, int(first), rest[1]) as pipe:
                return _hand_over(call, pipe, flags)
        if flags & os.O_ACCMODE:
            raise OSError(errno.EACCES, "read-only")
        if first.isdigit() and rest and (own := f"/proc/self/{rest[-1]}") in PROC_STAND_INS:
            with exactly(places.redirects.own_copy(own)) as file:
                return _hand_over(call, file, flags)
        if first.isdigit() and {"exe", "cwd", "root"} & set(rest):
            is_left = places.trusts_landlock(reading=True) and not places.starts_in_a_copy(call)
            if is_left or not (is_first and int(first) in tree):
                return places.leave_to_landlock(call, reading=True)
            link, *inside = rest[2:] if rest[0] == "task" else rest
            target = os.path.join(os.readlink(f"/proc/{first}/{link}"), *inside)
            return self._open_path(call, target, flags, 0o600, is_first=False)
        with proc_files.find(call, tree, first, rest) as file:
            return _hand_over(call, file, flags)

    def _controlling_terminal(self, call: Notification) -> str:
        """The path of the caller's terminal. To us, /dev/tty would mean our own."""
        device = processes.ProcStat(f"/proc/{call.thread}").terminal
        for name, file in self._terminals.items():
            if os.fstat(file).st_rdev == device:
                return name
        raise OSError(errno.ENXIO, "it has none")

    def _open_terminal(self, call: Notification, path: str, flags: int) -> None:
        if path in self._terminals:
            return _hand_over(call, self._terminals[path], flags)
        for closed in [name for name, file in self._terminals.items() if not os.fstat(file).st_nlink]:
            os.close(self._terminals.pop(closed))
        if len(self._terminals) >= _MOST_TERMINALS:
            raise OSError(errno.ENOSPC, "too many terminals")
        with Descriptor(os.open(path, flags & ~os.O_CREAT | os.O_NOCTTY)) as master:
            slave = "/dev/pts/{}".format(*struct.unpack("I", fcntl.ioctl(master, _TERMINAL_NUMBER, bytes(4))))
            if slave in self._terminals:
                os.close(self._terminals.pop(slave))
            self._terminals[slave] = os.open(slave, os.O_PATH)
            _give(call, os.dup(master), flags)


def _way_into_proc(path: str) -> str | None:
    """The path from where a symlink takes it to /proc/self, which to us would mean our own."""
    ways = (os.path.join(step, *reversed(left)) for step, left in trace(path) if step == "/proc/self")
    return next(ways, None)


def _hand_over(call: Notification, file: int, flags: int, permissions: int = 0) -> None:
    call.check_waiting()
    _give(call, reopen(file, flags, permissions), flags)


def _open_pipe(call: Notification, pipe: int, flags: int) -> None:
    """Open a FIFO once it has another end. A blocking `open` would go on waiting after the call's end."""
    with Descriptor(pipe):
        while True:
            call.check_waiting()
            try:
                opened = reopen(pipe, flags | os.O_NONBLOCK)
                break
            except OSError as error:
                if error.errno != errno.ENXIO:  # no reader yet
                    raise
            time.sleep(_PIPE_PAUSE)
    try:
        if not flags & os.O_WRONLY:
            _wait_for_a_writer(call, opened)
        os.set_blocking(opened, True)
    except OSError:
        os.close(opened)
        raise
    _give(call, opened, flags)


def _wait_for_a_writer(call: Notification, reader: int) -> None:
    events = select.poll()
    events.register(reader, select.POLLIN)
    tee = ctypes.CDLL(None).tee
    spare_reader, spare_writer = os.pipe()
    with Descriptor(spare_reader), Descriptor(spare_writer):
        # `poll` misses a writer that is silent. `tee` takes nothing, and returns 0 only if there is none.
        while not tee(reader, spare_writer, 1, _SPLICE_NONBLOCK) and not events.poll(_PIPE_PAUSE * 1000):
            call.check_waiting()


def _give(call: Notification, opened: int, flags: int) -> None:
    call.give(opened, close_on_exec=flags & os.O_CLOEXEC)
