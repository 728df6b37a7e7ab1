"""Scratch space as folders under the host's temporary folder."""

from __future__ import annotations

import os
import stat

from ...wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.blueprint import Blueprint

_BLOCK = 512


def make_base(blueprint: Blueprint) -> str:
    """A private folder for all of a keeper's files, where no grant lets one call reach another's."""
    reachable = tuple(path + "/" for path in (*dict(blueprint["binds"]), *blueprint["workspaces"]))
    for parent in map(os.path.realpath, blueprint["temporary_folders"]):
        if not (parent + "/").startswith(reachable) and os.access(parent, os.W_OK | os.X_OK):
            base = f"{parent}/{layout.SCRATCH_PREFIX}{os.urandom(5).hex()}"
            os.mkdir(base, 0o700)
            return base
    raise RuntimeError(
        "every temporary folder is granted or read-only: point $TMPDIR at one outside the grants"
    )


def size_of(folder: str) -> int:
    total, pending = 0, [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    total += max(status.st_blocks * _BLOCK, layout.BYTES_FOR_EACH_FILE) // (
                        status.st_nlink if stat.S_ISREG(status.st_mode) and status.st_nlink else 1
                    )
                    pending += [entry.path] if stat.S_ISDIR(status.st_mode) else []
        except OSError:
            continue  # it is changing, or locked; the meter also counts what the processes write
    return total


def remove_tree(top: str) -> None:
    """For a tree that no process is changing. It may be of any depth, and its folders of any mode."""
    try:
        os.chmod(top, 0o700)
    except FileNotFoundError:
        return
    pending = [top]
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
                continue
            os.chmod(entry.path, 0o700)
            pending.append(f"{top}/{os.urandom(8).hex()}")
            os.rename(entry.path, pending[-1])  # to the top, so that no path grows too long
        if folder != top:
            os.rmdir(folder)
    os.rmdir(top)
