"""Decides what a call sees of /proc.

A Landlock rule there would show every process of the host, and the other calls' command lines.
"""

from __future__ import annotations

import errno
import os
import stat

from ...linux import processes
from ...linux.processes import Descriptor
from ..rights import SHOWN_IN_PROC
from .places import exactly, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification
    from .process_tree import ProcessTree

_ABOUT_THE_HOST = ("net", "mounts", "mountinfo", "mountstats", "cgroup", "ns")


def split(call: Notification, path: str) -> tuple[str, list[str]]:
    """A path's first name in /proc, with a number for `self`, and the names after that."""
    first, *rest = path.split("/")[2:]
    if first in ("self", "thread-self"):
        process = str(processes.status_field(call.thread, b"Tgid"))
        return process, rest if first == "self" else ["task", str(call.thread), *rest]
    return ("1", [first]) if first == "mounts" else (first, rest)


def find(call: Notification, tree: ProcessTree, first: str, rest: list[str]) -> Descriptor:
    """A file that the call may read."""
    if first not in SHOWN_IN_PROC and not first.isdigit():
        raise OSError(errno.ENOENT, "not shown")
    if first != "sys" and any(name in _ABOUT_THE_HOST for name in rest):
        raise OSError(errno.ENOENT, "not shown")
    # Another's memory may hold a program that has yet to be checked.
    if "mem" in rest and first != "sys" and int(first) != processes.status_field(call.thread, b"Tgid"):
        raise OSError(errno.EACCES, "not its own")
    file = exactly("/".join(["/proc", first, *rest]))
    # Asked after the file is found, which stays that process's even if its number is reused.
    is_anothers = first.isdigit() and int(first) not in tree
    if is_anothers or (first == "sys" and not os.fstat(file).st_mode & stat.S_IROTH):
        os.close(file)
        raise OSError(errno.ENOENT if is_anothers else errno.EACCES, "not this call's")
    return file


def find_pipe(tree: ProcessTree, pid: int, number: str) -> Descriptor:
    """A nameless pipe that another of the call's processes holds, as a session's shell asks for."""
    with exactly(f"/proc/{pid}/fd") as folder:  # which stays that process's even if its number is reused
        if pid not in tree:
            raise OSError(errno.ENOENT, "not this call's")
        file = Descriptor(os.open(number, os.O_PATH, dir_fd=folder))
    if not path_of(file).startswith("pipe:"):
        os.close(file)
        raise OSError(errno.EACCES, "not shown")
    return file
