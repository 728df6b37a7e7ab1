"""Answers the calls that only look a path up, so that they agree with `open` on where it leads.

No promise rests on this: a `stat` from a folder's descriptor is not even referred to the keeper.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat

from ...linux.libc import syscall
from ...linux.pathnames import read_link
from ...linux.remote_memory import read_string
from .. import arguments
from ..arguments import EMPTY_PATH, NO_FOLLOW
from .path_rules import DELETED
from .places import Places, exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ...linux.seccomp import Notification
    from .tracing import Tracer

# What is asked, and the arguments with the folder, the path and the flags.
LOOKUP_CALLS: dict[str, tuple[str, int | None, int, int | None]] = {
    "stat": ("stat", None, 0, None),
    "lstat": ("stat", None, 0, None),
    "newfstatat": ("stat", 0, 1, 3),
    "statx": ("statx", 0, 1, 2),
    "statfs": ("statfs", None, 0, None),
    "access": ("access", None, 0, None),
    "faccessat": ("access", 0, 1, None),
    "faccessat2": ("access", 0, 1, 3),
    "readlink": ("readlink", None, 0, None),
    "readlinkat": ("readlink", 0, 1, None),
    "chdir": ("chdir", None, 0, None),
}
_STAT_SIZE = 128 if os.uname().machine == "aarch64" else 144
_STATX_SIZE, _STATFS_SIZE = 256, 120
# The first names of the paths that may lead to a private folder or a stand-in. An absolute one's is empty.
_LEADING_AWAY = frozenset((b"", b"..", b"tmp", b"var", b"dev", b"etc", b"sys"))


class NearbyLookups:
    """Lets the look-ups that stay beneath the working directory go on, without finding out whose they are."""

    def __init__(self) -> None:
        self._leading_away = _LEADING_AWAY

    def note_kept_names(self, names: Iterable[str]) -> None:
        """These are the host's own, in some cell's private folder."""
        self._leading_away = _LEADING_AWAY | {os.fsencode(name) for name in names}

    def let_go_on(self, path_index: int, call: Notification) -> bool:
        path = read_string(call.thread, call.arguments[path_index])
        if path.removeprefix(b"./").partition(b"/")[0] in self._leading_away:
            call.texts[call.arguments[path_index]] = os.fsdecode(path)
            return False
        call.proceed()
        return True


def look_up(places: Places, tracer: Tracer, call: Notification, name: str) -> None:
    question, folder_index, path_index, flags_index = LOOKUP_CALLS[name]
    written = arguments.read_text(call, path_index)
    if not written or (question != "readlink" and places.is_ordinary(written)):
        return call.proceed()
    path = places.absolute(call, folder_index, written)
    if _is_anothers_process(places, path):
        return call.answer(errno.ENOENT)
    if (
        question == "readlink"
        and not places.redirects.moved(path)
        and _show_link(places, call, path, path_index)
    ):
        return None
    if places.is_ordinary(path) and not places.starts_in_a_copy(call):
        return call.proceed()
    if (actual := places.elsewhere(path, folders=False)) is None:
        if written[0] == "/" and not places.is_in_view(path):
            return call.answer(errno.ENOENT)
        if os.path.lexists(path) or (actual := places.elsewhere(path, folders=True)) is None:
            return call.proceed()
    flags = NO_FOLLOW if name == "lstat" or question == "readlink" else 0
    flags |= arguments.integer(call, flags_index) if flags_index else 0
    real = places.follow(actual, follow=not flags & NO_FOLLOW or path.endswith("/"))
    if not real.startswith("/") or real.startswith("/proc/"):
        return call.answer(errno.EACCES)  # the keeper sees more there than its caller may
    with exactly(real) as file:
        if path.endswith("/") and not stat.S_ISDIR(os.fstat(file).st_mode):
            return call.answer(errno.ENOTDIR)
        if question == "chdir":
            return tracer.repeat(call, {path_index: os.fsencode(real)}, path)
        return _describe(places, call, question, file, path_index)


def _describe(places: Places, call: Notification, question: str, file: int, path_index: int) -> None:
    following = call.arguments[path_index + 1 :]
    if question == "access":
        syscall("faccessat2", file, b"", following[0], EMPTY_PATH)
        return call.answer()
    if question == "readlink":
        if not stat.S_ISLNK(os.fstat(file).st_mode):
            return call.answer(errno.EINVAL)
        return _give_link(call, places.redirects.shown(os.readlink("", dir_fd=file)), path_index)
    found = ctypes.create_string_buffer(_STATX_SIZE)
    if question == "statx":
        syscall("statx", file, b"", EMPTY_PATH, following[1], ctypes.addressof(found))
        call.write(following[2], found.raw)
    elif question == "stat":
        syscall("fstat", file, ctypes.addressof(found))
        call.write(following[0], found.raw[:_STAT_SIZE])
    else:
        syscall("fstatfs", file, ctypes.addressof(found))
        call.write(following[0], found.raw[:_STATFS_SIZE])
    return call.answer()


def _give_link(call: Notification, target: str, path_index: int) -> None:
    if (room := arguments.integer(call, path_index + 2)) <= 0:
        raise OSError(errno.EINVAL, "no room")
    call.write(call.arguments[path_index + 1], text := os.fsencode(target)[:room])
    call.answer(value=len(text))


def _show_link(places: Places, call: Notification, path: str, path_index: int) -> bool:
    """Answer for a link that leads to a private folder, with the path that the caller knows."""
    for own in ("/proc/self/", "/proc/thread-self/"):
        path = path.replace(own, f"/proc/{call.thread}/", 1) if path.startswith(own) else path
    real = read_link(path) or ""
    if (shown := places.redirects.shown(real)) != real:
        _give_link(call, shown, path_index)
    return shown != real


def _is_anothers_process(places: Places, path: str) -> bool:
    number = path.removeprefix("/proc/").partition("/")[0]
    return number.isdigit() and int(number) not in places.backend.tree


def name_working_folder(places: Places, call: Notification) -> None:
    """Answer `getcwd`."""
    real = arguments.start_of(call, None)
    if (shown := places.redirects.shown(real)) == real or real.endswith(DELETED):
        return call.proceed()
    if len(text := os.fsencode(shown) + b"\0") > call.arguments[1]:
        return call.answer(errno.ERANGE)
    call.write(call.arguments[0], text)
    return call.answer(value=len(text))
