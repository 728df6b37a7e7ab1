"""Opens for a worker what Landlock cannot grant it: its own /proc, terminals, the skeleton, guarded trees."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct

from ...linux import processes
from ...linux.processes import Descriptor
from .. import arguments
from ..rights import SHOWN_IN_PROC
from .places import Places, descriptor_link, exactly, folder_of, path_of, umask_of
from .territory import lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint
    from ..ward import Ward

# The arguments with the folder, the path, the flags and the mode.
OPEN_CALLS = {"open": (None, 0, 1, 2), "openat": (0, 1, 2, 3), "creat": (None, 0, None, 1)}

_CREAT_FLAGS = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_ONLY_FOR_LOOKING_UP = os.O_CREAT | os.O_NOFOLLOW
_ABOUT_THE_HOST = ("net", "mounts", "mountinfo", "mountstats", "cgroup", "ns")
_TERMINAL_NUMBER = 0x8004_5430  # TIOCGPTN
_MOST_TERMINALS = 64


class Opener:
    def __init__(self, blueprint: Blueprint, ward: Ward, places: Places) -> None:
        self._ward = ward
        self._places = places
        self._skeleton = {
            *blueprint["files"],
            *(each for folder in blueprint["folders"] for each in lineage(folder)),
        }
        self._terminals: dict[
            str, int
        ] = {}  # a descriptor of a closed one is dead, even if its name is reused

    def forget(self) -> None:
        while self._terminals:
            os.close(self._terminals.popitem()[1])

    def open(self, call: Notification, name: str) -> None:
        folder_index, path_index, flags_index, mode_index = OPEN_CALLS[name]
        flags = _CREAT_FLAGS if flags_index is None else call.arguments[flags_index] & 0x7FFF_FFFF
        if flags & os.O_PATH:
            return call.proceed()  # it gives no more than `stat` does
        if flags & os.O_TRUNC and flags & os.O_ACCMODE not in (os.O_WRONLY, os.O_RDWR):
            return call.answer(errno.EACCES)  # before ABI 3, Landlock would see only a read
        writing = bool(flags & (os.O_ACCMODE | os.O_CREAT))
        places, path = self._places, arguments.full_path(call, folder_index, path_index)
        plain = os.path.normpath(path)
        if plain.startswith(("/proc/", "/dev/")) and not places.is_moved(plain):
            if link := descriptor_link(call, plain):
                return self._open_again(call, link, flags)
            if plain.startswith("/proc/"):
                return self._open_in_proc(call, plain, flags)
            if plain == "/dev/ptmx" or plain in self._terminals:
                return self._open_terminal(call, plain, flags)
        if (
            plain in self._skeleton
            and not writing
            and not places.is_moved(plain)
            and not places.territory.shows_the_hosts(plain)
        ):
            with exactly(places.site.skeleton + plain) as file:
                return _hand_over(call, file, flags)
        if not places.may_need_help(plain, writing=writing):
            return call.proceed()
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        real = places.resolve(path, follow=not (flags & os.O_NOFOLLOW or is_exclusive))
        if not places.needs_help(plain, real, writing=writing):
            return call.proceed()
        permissions = call.arguments[mode_index] & 0o1777
        return self._open_real(call, real, flags, permissions)

    def _open_real(self, call: Notification, real: str, flags: int, permissions: int) -> None:
        places = self._places
        try:
            found = exactly(real)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            places.check(real, writing=True)
            folder, name = folder_of(real)
            try:
                with folder:
                    made = os.open(
                        name, flags | os.O_EXCL | os.O_NOCTTY, permissions & ~umask_of(call), dir_fd=folder
                    )
            except FileExistsError:  # another process came first
                found = exactly(real)
            else:
                return _give(call, made, flags)
        with found:
            mode = places.check(real, writing=bool(flags & os.O_ACCMODE))
            if flags & os.O_CREAT and flags & os.O_EXCL:
                raise OSError(errno.EEXIST, "it exists")
            kind = os.fstat(found).st_mode
            if (stat.S_ISCHR(kind) or stat.S_ISBLK(kind)) and mode != "device":
                raise OSError(errno.EACCES, "a device in a granted folder")
            if stat.S_ISFIFO(kind):
                return self._ward.in_a_thread(call, lambda: _open_pipe(call, real, flags))
            is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
            return _hand_over(call, found, flags, permissions & ~umask_of(call) if is_nameless else 0)

    def _open_again(self, call: Notification, link: str, flags: int) -> None:
        """/dev/stdout and its like, whose file may be one that we opened."""
        with Descriptor(link) as file:
            real = path_of(file)
        if real in self._terminals:
            return self._open_terminal(call, real, flags)
        if real.startswith("/") and self._places.needs_help(real, real, writing=bool(flags & os.O_ACCMODE)):
            return self._open_real(call, real, flags & ~os.O_CREAT, 0)
        return self._places.leave_to_landlock(call)

    def _open_in_proc(self, call: Notification, path: str, flags: int) -> None:
        """A rule on /proc would show every process of the host, and the other calls' command lines."""
        first, *rest = path.split("/")[2:]
        if first in ("self", "thread-self"):
            process = str(processes.status_field(call.thread, b"Tgid"))
            first, rest = process, rest if first == "self" else ["task", str(call.thread), *rest]
        if flags & os.O_ACCMODE or any(name in _ABOUT_THE_HOST for name in rest if first != "sys"):
            raise OSError(errno.EACCES, "not shown")
        if first not in SHOWN_IN_PROC and not first.isdigit():
            raise OSError(errno.EACCES, "not shown")
        if {"exe", "cwd", "root"} & set(rest) and first != "sys":
            return self._places.leave_to_landlock(call)
        with exactly("/".join(["/proc", first, *rest])) as file:
            # Asked after the file is found, which stays that process's even if its number is reused.
            if first.isdigit() and int(first) not in self._places.site.family:
                raise OSError(errno.ENOENT, "not this call's")
            if first == "sys" and not os.fstat(file).st_mode & stat.S_IROTH:
                raise OSError(errno.EACCES, "for root alone")
            _hand_over(call, file, flags)

    def _open_terminal(self, call: Notification, path: str, flags: int) -> None:
        if path in self._terminals:
            return _hand_over(call, self._terminals[path], flags)
        if len(self._terminals) >= _MOST_TERMINALS:
            raise OSError(errno.ENOSPC, "too many terminals")
        with Descriptor(os.open(path, flags & ~os.O_CREAT | os.O_NOCTTY)) as master:
            slave = "/dev/pts/{}".format(*struct.unpack("I", fcntl.ioctl(master, _TERMINAL_NUMBER, bytes(4))))
            if slave in self._terminals:
                os.close(self._terminals.pop(slave))
            self._terminals[slave] = os.open(slave, os.O_PATH)
            _give(call, os.dup(master), flags)


def _hand_over(call: Notification, file: int, flags: int, permissions: int = 0) -> None:
    """Open the very file that has been examined. For a symlink, this fails as O_NOFOLLOW does."""
    _give(
        call,
        os.open(f"/proc/self/fd/{file}", flags & ~_ONLY_FOR_LOOKING_UP | os.O_NOCTTY, permissions),
        flags,
    )


def _open_pipe(call: Notification, real: str, flags: int) -> None:
    """It waits for its other end."""
    with exactly(real) as file:
        _hand_over(call, file, flags)


def _give(call: Notification, opened: int, flags: int) -> None:
    call.give(opened, close_on_exec=bool(flags & os.O_CLOEXEC))
