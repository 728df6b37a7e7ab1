"""Makes, moves and removes names for a worker, in the trees where Landlock gives it no right to."""

from __future__ import annotations

import errno
import os
import stat

from ...linux.libc import syscall
from ...linux.processes import Descriptor
from .. import arguments
from .places import Places, exactly, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification

    Shortcut = Callable[[Notification, str, list[str], int], bool]

_HERE = arguments.HERE
_REMOVE_FOLDER = 0x200
_FOLLOW = 0x400
_NO_REPLACE_OR_EXCHANGE = 0b11

# Each call as its most general twin, whose arguments are given as an index into the call's own, or a constant
# in a tuple.
NAME_CALLS: dict[str, tuple[str, tuple[int | tuple[int], ...]]] = {
    "mkdir": ("mkdirat", ((_HERE,), 0, 1)),
    "mkdirat": ("mkdirat", (0, 1, 2)),
    "mknod": ("mknodat", ((_HERE,), 0, 1)),
    "mknodat": ("mknodat", (0, 1, 2)),
    "rmdir": ("unlinkat", ((_HERE,), 0, (_REMOVE_FOLDER,))),
    "unlink": ("unlinkat", ((_HERE,), 0, (0,))),
    "unlinkat": ("unlinkat", (0, 1, 2)),
    "symlink": ("symlinkat", ((_HERE,), 1, 0)),
    "symlinkat": ("symlinkat", (1, 2, 0)),
    "link": ("linkat", ((_HERE,), 0, (_HERE,), 1, (0,))),
    "linkat": ("linkat", (0, 1, 2, 3, 4)),
    "rename": ("renameat2", ((_HERE,), 0, (_HERE,), 1, (0,))),
    "renameat": ("renameat2", (0, 1, 2, 3, (0,))),
    "renameat2": ("renameat2", (0, 1, 2, 3, 4)),
}


def change_name(places: Places, shortcut: Shortcut, call: Notification, name: str) -> None:
    twin, sources = NAME_CALLS[name]
    call.arguments = tuple(each[0] if isinstance(each, tuple) else call.arguments[each] for each in sources)
    last = call.arguments[-1] & 0xFFFF_FFFF
    starts = (0, 2) if twin in ("linkat", "renameat2") else (0,)
    is_ours = len(starts) == 2 and not places.landlock_can_move
    try:
        paths = [places.path_in(call, at, at + 1) for at in starts]
        is_ours = is_ours or (
            twin == "symlinkat" and _target_of(places, call) != arguments.read_text(call, 2)
        )
        is_ordinary = all(map(places.is_ordinary, paths))
    except OSError as error:
        return places.leave_to_landlock(call, error)
    if is_ordinary and not is_ours and places.is_left_to_landlock(reading=False, writing=True):
        return call.proceed()
    if is_ordinary and shortcut(call, twin, paths, last):
        return None
    try:
        reals = [places.resolve(path, follow=False) for path in paths]
        if twin == "linkat":
            with _source_of_link(places, call, paths[0]) as file:
                reals[0] = path_of(file)
    except OSError as error:
        if any(map(places.redirects.moved, paths)):
            raise
        return places.leave_to_landlock(call, error)
    pairs = zip(paths, reals, strict=True)
    if not is_ours and not any(places.needs_help(path, real, writing=True) for path, real in pairs):
        return call.proceed()
    if twin not in ("unlinkat", "renameat2") and os.path.lexists(reals[-1]):
        raise OSError(errno.EEXIST, "it exists")  # comes before any refusal, as `mkdir -p` expects
    if any(os.path.basename(path.rstrip("/")) in ("", ".", "..") for path in paths):
        return places.leave_to_landlock(call)  # no such call can succeed
    if any(places.path_rules.is_fixed(real) and os.path.lexists(real) for real in reals):
        raise OSError(errno.EBUSY, "a rule depends on it")
    if len({*map(os.path.dirname, reals)}) > 1 and any(
        map(places.path_rules.would_escape, reals, reals[::-1])
    ):
        raise OSError(errno.EXDEV, "it holds a hidden or read-only file")
    # The kernel is given any final slash, by which the caller insists on a folder.
    names = [os.path.basename(path.rstrip("/")) + "/" * path.endswith("/") for path in paths]
    with places.reach_name(reals[-1]) as place:
        if twin == "linkat":
            with _source_of_link(places, call, paths[0]) as file:
                places.check_file(file, writing=True)
                call.check_waiting()
                os.link(f"/proc/self/fd/{file}", names[1], dst_dir_fd=place.folder)
        elif twin == "renameat2":
            with places.reach_name(reals[0]) as source:
                rename_within(call, source.folder, names[0], place.folder, names[1], last)
        else:
            make_or_remove(places, call, twin, place.folder, names[0], last)
    return call.answer()


def _source_of_link(places: Places, call: Notification, path: str) -> Descriptor:
    flags = arguments.integer(call, 4)
    if flags & ~(_FOLLOW | arguments.EMPTY_PATH):
        raise OSError(errno.EINVAL, "unknown flags")
    if flags & _FOLLOW and (link := arguments.own_link(call, path)):
        return Descriptor(link)  # it may have no name yet
    return exactly(places.resolve(path, follow=bool(flags & _FOLLOW) or path.endswith("/")))


def rename_within(call: Notification, source: int, old: str, target: int, new: str, flags: int) -> None:
    """Rename between two folders that have been checked."""
    if flags & ~_NO_REPLACE_OR_EXCHANGE:
        raise OSError(errno.EINVAL, "a whiteout")
    call.check_waiting()
    syscall("renameat2", source, os.fsencode(old), target, os.fsencode(new), flags)


def _target_of(places: Places, call: Notification) -> str:
    """What a new symlink is to hold. The kernel follows it, so one into or out of /tmp needs a real path.

    A link in the host's folders that would dangle is kept as it is, as when an archive is unpacked.
    """
    written, redirects = arguments.read_text(call, 2), places.redirects
    folder = os.path.dirname(places.resolve(places.path_in(call, 0, 1), follow=False))
    if written.startswith("/"):
        moved = redirects.moved(written)
    else:
        moved = redirects.across(redirects.shown(folder), written)
    is_temporary = folder.startswith(places.backend.folder)
    return moved if moved and (is_temporary or os.path.lexists(moved)) else written


def make_or_remove(places: Places, call: Notification, twin: str, folder: int, name: str, last: int) -> None:
    """Change a name in a folder that has been checked."""
    target = _target_of(places, call) if twin == "symlinkat" else ""
    call.check_waiting()
    if twin == "mkdirat":
        os.mkdir(name, last & 0o1777 & ~places.umask_of(call), dir_fd=folder)
    elif twin == "mknodat":
        if stat.S_IFMT(last & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise OSError(errno.EPERM, "a device")
        os.mknod(name, last & 0o171777 & ~places.umask_of(call), dir_fd=folder)
    elif twin == "symlinkat":
        os.symlink(target, name, dir_fd=folder)
    elif last & ~_REMOVE_FOLDER:
        raise OSError(errno.EINVAL, "unknown flags")
    else:
        (os.rmdir if last else os.unlink)(name, dir_fd=folder)
