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
from ...linux.pathnames import lineage, trace
from ...linux.processes import Descriptor
from .. import arguments
from ..rights import SHOWN_IN_PROC
from .places import CheckedName, Places, exactly, path_of, require, umask_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint
    from ..cell_broker import CellBroker

# The arguments with the folder, the path, the flags and the mode.
OPEN_CALLS = {"open": (None, 0, 1, 2), "openat": (0, 1, 2, 3), "creat": (None, 0, None, 1)}

_CREAT_FLAGS = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_ONLY_FOR_LOOKING_UP = os.O_CREAT | os.O_NOFOLLOW
_ABOUT_THE_HOST = ("net", "mounts", "mountinfo", "mountstats", "cgroup", "ns")
_TERMINAL_NUMBER = 0x8004_5430  # TIOCGPTN
_MOST_TERMINALS = 64
_PIPE_PAUSE = 0.005
_SPLICE_NONBLOCK = 2


class Opener:
    """The handler of one cell's `open` calls."""

    def __init__(self, blueprint: Blueprint, broker: CellBroker, places: Places) -> None:
        self._broker = broker
        self._for_writing, self._for_reading = places, places.for_reading()
        self._base_root = {
            *blueprint["files"],
            *(each for folder in blueprint["folders"] for each in lineage(folder)),
        } - {"/"}
        # A descriptor of a closed one is dead, even if its name is reused.
        self._terminals: dict[str, int] = {}

    def forget(self) -> None:
        while self._terminals:
            os.close(self._terminals.popitem()[1])

    def open(self, call: Notification, name: str) -> None:
        folder_index, path_index, flags_index, mode_index = OPEN_CALLS[name]
        flags = _CREAT_FLAGS if flags_index is None else call.arguments[flags_index] & 0x7FFF_FFFF
        if flags & os.O_PATH:
            return call.proceed()  # it gives no more than `stat` does
        if flags & os.O_ACCMODE == os.O_ACCMODE:
            return call.answer(errno.EACCES)  # neither to read nor to write, so Landlock would check nothing
        if flags & os.O_TRUNC and not flags & os.O_ACCMODE:
            return call.answer(errno.EACCES)  # before ABI 3, Landlock would see only a read
        try:
            path = arguments.past_own_link(call, arguments.full_path(call, folder_index, path_index))
        except OSError as error:
            return self._places(flags).leave_to_landlock(call, error)
        if not path.startswith("/"):
            return call.answer(errno.ENOTDIR)  # it starts at a pipe or the like
        return self._open_path(call, path, flags, call.arguments[mode_index] & 0o1777)

    def _places(self, flags: int) -> Places:
        return self._for_writing if flags & os.O_ACCMODE else self._for_reading

    def _open_path(
        self, call: Notification, path: str, flags: int, permissions: int, *, is_first: bool = True
    ) -> None:
        places, writing = self._places(flags), bool(flags & (os.O_ACCMODE | os.O_CREAT))
        plain = os.path.normpath(path)
        if plain.startswith(("/proc/", "/dev/")) and not places.is_moved(plain):
            if link := arguments.own_link(call, plain):
                return self._open_again(call, link, flags)
            if plain.startswith("/proc/"):
                return self._open_in_proc(call, plain, flags, is_first)
            if plain == "/dev/tty" and not places.trusts_landlock:
                return self._open_terminal(call, self._controlling_terminal(call), flags)
            if plain == "/dev/ptmx" or plain in self._terminals:
                return self._open_terminal(call, plain, flags)
        if (
            plain in self._base_root
            and not writing
            and not places.is_moved(plain)
            and not places.path_rules.shows_the_hosts(plain)
        ):
            with exactly(places.backend.base_root + plain) as file:
                return _hand_over(call, file, flags)
        if not places.may_need_help(plain, writing=writing):
            return call.proceed()
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        wants_folder = path.endswith("/")
        follow = wants_folder or not (flags & os.O_NOFOLLOW or is_exclusive)
        try:
            real = places.resolve(path, follow=follow)
        except OSError as error:
            return places.leave_to_landlock(call, error)
        if not places.needs_help(plain, real, writing=writing):
            return call.proceed()
        if is_first and follow and real != plain and (own := _way_into_proc(path)):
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
            permissions &= ~umask_of(call)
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
        return _hand_over(call, file, flags, permissions & ~umask_of(call) if is_nameless else 0)

    def _open_again(self, call: Notification, link: str, flags: int) -> None:
        """Open /dev/stdout or its like, whose file may be one that we opened."""
        places, writing = self._places(flags), bool(flags & os.O_ACCMODE)
        with Descriptor(link) as file:
            real = path_of(file)
            if real in self._terminals:
                return self._open_terminal(call, real, flags)
            if real.startswith("pipe:") and not places.trusts_landlock:
                return _hand_over(call, file, flags)
            if not real.startswith("/") or not places.needs_help(real, real, writing=writing):
                return places.leave_to_landlock(call)
            return self._open_found(call, file, places.check_file(file, writing=writing), flags, 0o600)

    def _open_in_proc(self, call: Notification, path: str, flags: int, is_first: bool) -> None:
        """Open a path in /proc.

        A Landlock rule there would show every process of the host, and the other calls' command lines.
        """
        first, *rest = path.split("/")[2:]
        if first in ("self", "thread-self"):
            process = str(processes.status_field(call.thread, b"Tgid"))
            first, rest = process, rest if first == "self" else ["task", str(call.thread), *rest]
        if rest == ["cgroup"] and first.isdigit() and not flags & os.O_ACCMODE:
            with exactly(os.devnull) as empty:  # DuckDB does not start if it cannot be read
                return _hand_over(call, empty, flags)
        if first.isdigit() and len(rest) == 2 and rest[0] == "fd":
            return self._open_anothers_pipe(call, int(first), rest[1], flags)
        if flags & os.O_ACCMODE or any(name in _ABOUT_THE_HOST for name in rest if first != "sys"):
            raise OSError(errno.EACCES, "not shown")
        if first not in SHOWN_IN_PROC and not first.isdigit():
            raise OSError(errno.EACCES, "not shown")
        places, tree = self._places(flags), self._for_reading.backend.tree
        if {"exe", "cwd", "root"} & set(rest) and first != "sys":
            if places.trusts_landlock or not (is_first and first.isdigit() and int(first) in tree):
                return places.leave_to_landlock(call)
            target = os.path.join(os.readlink(f"/proc/{first}/{rest[0]}"), *rest[1:])
            return self._open_path(call, target, flags, 0o600, is_first=False)
        with exactly("/".join(["/proc", first, *rest])) as file:
            # Asked after the file is found, which stays that process's even if its number is reused.
            if first.isdigit() and int(first) not in tree:
                raise OSError(errno.ENOENT, "not this call's")
            if first == "sys" and not os.fstat(file).st_mode & stat.S_IROTH:
                raise OSError(errno.EACCES, "for root alone")
            _hand_over(call, file, flags)

    def _open_anothers_pipe(self, call: Notification, pid: int, number: str, flags: int) -> None:
        """Open a nameless pipe that another of the call's processes holds, as a session's shell does."""
        with exactly(f"/proc/{pid}/fd") as folder:  # which stays that process's even if its number is reused
            if pid not in self._for_reading.backend.tree:
                raise OSError(errno.ENOENT, "not this call's")
            with Descriptor(os.open(number, os.O_PATH, dir_fd=folder)) as file:
                if not os.readlink(f"/proc/self/fd/{file}").startswith("pipe:"):
                    raise OSError(errno.EACCES, "not shown")
                _hand_over(call, file, flags)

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


def _reopen(file: int, flags: int, permissions: int = 0) -> int:
    """Open the very file that has been examined. For a symlink, this fails as O_NOFOLLOW does."""
    return os.open(f"/proc/self/fd/{file}", flags & ~_ONLY_FOR_LOOKING_UP | os.O_NOCTTY, permissions)


def _hand_over(call: Notification, file: int, flags: int, permissions: int = 0) -> None:
    call.check_waiting()
    _give(call, _reopen(file, flags, permissions), flags)


def _open_pipe(call: Notification, pipe: int, flags: int) -> None:
    """Open a FIFO once it has another end. A blocking `open` would go on waiting after the call's end."""
    with Descriptor(pipe):
        while True:
            call.check_waiting()
            try:
                opened = _reopen(pipe, flags | os.O_NONBLOCK)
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
    call.give(opened, close_on_exec=bool(flags & os.O_CLOEXEC))
