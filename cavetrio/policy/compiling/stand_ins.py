"""The files that the sandbox makes up, in place of the host's."""

from __future__ import annotations

import os
from contextlib import suppress

from ...wire import layout
from .baseline import USER


def made_up_files(*, has_namespaces: bool, home: str) -> dict[str, bytes]:
    """Generate stand-ins for the files that would describe the host's users and network."""
    user, group = os.geteuid(), os.getegid()
    name = layout.HOST_NAME if has_namespaces else os.uname().nodename
    texts = {
        "/etc/passwd": f"{USER}:x:{user}:{group}:{USER}:{home}:/bin/sh\n",
        "/etc/group": f"{USER}:x:{group}:\n",
        "/etc/hostname": f"{name}\n",
        "/etc/hosts": f"127.0.0.1 localhost {name}\n::1 localhost\n",
        "/etc/resolv.conf": "nameserver 127.0.0.1\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        # A commit needs an author. And a hidden file's placeholder matches it only in size and time.
        "/etc/gitconfig": (
            f"[user]\nname = {USER}\nemail = {USER}@{layout.HOST_NAME}.invalid\n"
            "[core]\ncheckStat = minimal\ntrustCtime = false\n"
            "[gc]\nworktreePruneExpire = never\n"  # the other worktrees are out of sight, not gone
            "[add]\nignoreErrors = true\n"  # a hidden file must not keep the others from being added
        ),
        # Each cell lowers these to its own limit.
        **dict.fromkeys(layout.MEMORY_LIMITS, f"{_hosts_memory_limit()}\n"),
        "/sys/fs/cgroup/cgroup.controllers": "cpu memory\n",
    }
    return {path: text.encode() for path, text in texts.items()}


def _hosts_memory_limit() -> int:
    """The machine's memory or, in a container, that one's share."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in layout.MEMORY_LIMITS:
        with suppress(OSError, ValueError), open(path) as file:  # "max" is no limit
            limits.append(int(file.read()))
    return min(limits)
