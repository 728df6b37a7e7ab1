"""Capabilities within the sandbox's user namespace."""

from __future__ import annotations

import struct

from . import prctl
from .libc import syscall

SYS_CHROOT = 18
SYS_ADMIN = 21

_HEADER = struct.pack("Ii", 0x2008_0522, 0)
_NONE = bytes(24)
_ROOT_IS_ORDINARY_FOR_GOOD = 0b11
_SETPCAP = 8


def _limit_to(capabilities: tuple[int, ...]) -> None:
    bits = sum(1 << each for each in capabilities)
    syscall("capset", _HEADER, struct.pack("6I", bits, bits, bits, 0, 0, 0))


def keep_across_exec(*kept: int) -> None:
    """Leave this process, and the program that it starts next, with `kept` alone, even as root."""
    _limit_to((*kept, _SETPCAP))
    prctl.set_secure_bits(_ROOT_IS_ORDINARY_FOR_GOOD)
    with open("/proc/sys/kernel/cap_last_cap", "rb") as last:
        for capability in range(int(last.read()) + 1):
            prctl.drop_from_bounding_set(capability)
    _limit_to(kept)
    for capability in kept:
        prctl.raise_ambient(capability)


def give_up() -> None:
    """Drop this process's capabilities outside a user namespace, where only root has any."""
    prctl.forbid_new_privileges()  # or root's next program would get them back
    drop_all()


def drop_all() -> None:
    syscall("capset", _HEADER, _NONE)
