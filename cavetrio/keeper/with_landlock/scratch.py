"""Scratch space as folders under the host's temporary folder."""

from __future__ import annotations

import fcntl
import os
import stat

from ...linux.processes import Descriptor
from ...wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.blueprint import Blueprint

_BLOCK = 512
_UNNOTICED = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME


def choose_base(blueprint: Blueprint) -> str:
    """A private folder for all of a keeper's files, where no grant lets one call reach another's.

    Another policy may grant the temporary folder, so ours has a secret name in one that cannot be listed.
    """
    reachable = tuple(path + "/" for path in (*dict(blueprint["binds"]), *blueprint["workspaces"]))
    for parent in map(os.path.realpath, blueprint["temporary_folders"]):
        if not (parent + "/").startswith(reachable) and os.access(parent, os.W_OK | os.X_OK):
            return f"{parent}/{layout.SCRATCH_PREFIX}{os.urandom(4).hex()}/{os.urandom(6).hex()}"
    raise RuntimeError(
        "every temporary folder is granted or read-only: point $TMPDIR at one outside the grants"
    )


def make_base(base: str) -> None:
    os.mkdir(os.path.dirname(base), 0o300)
    os.mkdir(base, 0o700)
    # Held until the keeper exits. systemd-tmpfiles leaves a locked folder alone, however old its files are.
    fcntl.flock(os.open(base, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_SH)


def folder_times(top: str) -> list[tuple[str, int]]:
    """The modification time of each folder in a tree. One of them changes if anything is removed."""
    return [(folder, os.stat(folder).st_mtime_ns) for folder, _, _ in os.walk(top)]


def size_of(folder: str) -> int:
    total, pending = 0, [folder]
    while pending:
        try:
            path = pending.pop()
            with Descriptor(os.open(path, _UNNOTICED)) as opened, os.scandir(opened) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    total += max(status.st_blocks * _BLOCK, layout.BYTES_FOR_EACH_FILE) // (
                        status.st_nlink if stat.S_ISREG(status.st_mode) and status.st_nlink else 1
                    )
                    pending += [f"{path}/{entry.name}"] if stat.S_ISDIR(status.st_mode) else []
        except OSError:
            continue  # it is changing, or locked; the meter also counts what the processes write
    return total


def remove_base(base: str) -> None:
    """Remove the keeper's folder. It is renamed first, as cells' threads may still be at work in it."""
    cover = os.path.dirname(base)
    if os.path.lexists(base):
        moved = f"{cover}/{os.urandom(6).hex()}"
        os.rename(base, moved)
        try:
            remove_tree(moved)  # before the cover, while its name is still a secret
        except OSError:  # a thread's last system call was already under way
            remove_tree(moved)
    remove_tree(cover)


def remove_tree(top: str) -> None:
    """Remove a tree of any depth, whose folders may have any mode.

    A session's command has a keeper of its own, and may still be swapping folders for symlinks. It cannot
    reach `top` itself, so each folder is moved there, and checked, before it is entered.
    """
    if not os.path.lexists(top):
        return
    pending = [top]
    while pending:
        folder = pending.pop()
        _unlock(folder)
        for entry in list(os.scandir(folder)):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
                continue
            _unlock(entry.path)
            pending.append(f"{top}/{os.urandom(8).hex()}")
            os.rename(entry.path, pending[-1])  # so that no path grows too long, either
        if folder != top:
            os.rmdir(folder)
    os.rmdir(top)


def _unlock(folder: str) -> None:
    with Descriptor(os.open(folder, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)) as found:
        os.chmod(f"/proc/self/fd/{found}", 0o700)
