"""Makes, moves and removes names for a worker, in the trees where Landlock gives it no right to."""

from __future__ import annotations

import errno
import os
import stat

from ...linux.libc import syscall
from .. import arguments
from .places import Places, descriptor_link, exactly, folder_of, umask_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_HERE = -100 & 0xFFFF_FFFF  # AT_FDCWD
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


def change_name(places: Places, call: Notification, name: str) -> None:
    twin, sources = NAME_CALLS[name]
    call.arguments = tuple(each[0] if isinstance(each, tuple) else call.arguments[each] for each in sources)
    last = call.arguments[-1] & 0xFFFF_FFFF
    paths = [arguments.full_path(call, at, at + 1) for at in ((0, 2) if len(sources) == 5 else (0,))]
    if not any(places.may_need_help(path, writing=True) for path in paths):
        return call.proceed()
    follows = twin == "linkat" and bool(last & _FOLLOW)
    reals = [places.resolve(path, follow=False) for path in paths]
    if follows:
        reals[0] = places.resolve(descriptor_link(call, paths[0]) or paths[0], follow=True)
    if not any(places.needs_help(path, real, writing=True) for path, real in zip(paths, reals, strict=True)):
        return call.proceed()
    if twin in ("mkdirat", "mknodat", "symlinkat") and os.path.lexists(reals[0]):
        raise OSError(errno.EEXIST, "it exists")  # comes before any refusal, as `mkdir -p` expects
    for real in reals:
        if places.territory.is_fixed(real) and os.path.lexists(real):
            raise OSError(errno.EBUSY, "a rule depends on it")
        places.check(real, writing=True)
        places.check(os.path.dirname(real), writing=True)
    if len({*map(os.path.dirname, reals)}) > 1 and any(map(places.territory.carries_an_exception, reals)):
        raise OSError(errno.EXDEV, "it holds a hidden or read-only file")
    call.check_waiting()
    if len(reals) == 2:
        _move_or_link(twin, reals[0], reals[1], last)
    else:
        _make_or_remove(call, twin, reals[0], last)
    call.answer()


def _make_or_remove(call: Notification, twin: str, real: str, last: int) -> None:
    folder, name = folder_of(real)
    with folder:
        if twin == "mkdirat":
            os.mkdir(name, last & 0o1777 & ~umask_of(call), dir_fd=folder)
        elif twin == "mknodat":
            if stat.S_IFMT(last & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
                raise OSError(errno.EPERM, "a device")
            os.mknod(name, last & 0o171777 & ~umask_of(call), dir_fd=folder)
        elif twin == "symlinkat":
            os.symlink(arguments.read_text(call, 2), name, dir_fd=folder)
        else:
            (os.rmdir if last & _REMOVE_FOLDER else os.unlink)(name, dir_fd=folder)


def _move_or_link(twin: str, old: str, new: str, flags: int) -> None:
    new_folder, new_name = folder_of(new)
    with new_folder:
        if twin == "linkat":
            with exactly(old) as file:
                os.link(f"/proc/self/fd/{file}", new_name, dst_dir_fd=new_folder)
            return
        if flags & ~_NO_REPLACE_OR_EXCHANGE:
            raise OSError(errno.EINVAL, "a whiteout")
        old_folder, old_name = folder_of(old)
        with old_folder:
            syscall("renameat2", old_folder, os.fsencode(old_name), new_folder, os.fsencode(new_name), flags)
