"""Making and joining namespaces."""

from __future__ import annotations

import os

from .libc import syscall

MOUNT = 0x0002_0000
CGROUP = 0x0200_0000
UTS = 0x0400_0000
IPC = 0x0800_0000
USER = 0x1000_0000
PID = 0x2000_0000
NETWORK = 0x4000_0000


def unshare(kinds: int) -> None:
    syscall("unshare", kinds)


def join(namespace: int) -> None:
    """Join by descriptor. A pid namespace takes in the caller's next children, not the caller."""
    syscall("setns", namespace, 0)


def open_own(name: str) -> int:
    return os.open(f"/proc/self/ns/{name}", os.O_RDONLY)


def write_setting(path: str, value: str) -> None:
    with open(path, "wb", buffering=0) as setting:
        setting.write(value.encode())


def enter_user_namespace(existing: int | None = None) -> None:
    """Gain every capability over the namespaces that belong to it, and lose all those over the host."""
    if existing is not None:
        join(existing)
        os.close(existing)
        return
    user, group = os.geteuid(), os.getegid()
    unshare(USER)
    write_setting("/proc/self/setgroups", "deny")
    write_setting("/proc/self/uid_map", f"{user} {user} 1")
    write_setting("/proc/self/gid_map", f"{group} {group} 1")
