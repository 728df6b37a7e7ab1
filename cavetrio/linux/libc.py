"""The C library, for the calls that `os` lacks. Every failure raises."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype = ctypes.c_long
# As pointers, numbers fill their whole register, and bytes go by address.
_syscall.argtypes = [ctypes.c_void_p] * 7
_UNUSED = (0,) * 6

# Calls since Linux 5.1 have one number everywhere. Older ones are listed as (x86-64, aarch64).
_COLUMN = int(os.uname().machine == "aarch64")
_NUMBERS = {
    "capset": (126, 91)[_COLUMN],
    "kcmp": (312, 272)[_COLUMN],
    "mount": (165, 40)[_COLUMN],
    "pivot_root": (155, 41)[_COLUMN],
    "prctl": (157, 167)[_COLUMN],
    "seccomp": (317, 277)[_COLUMN],
    "setns": (308, 268)[_COLUMN],
    "tgkill": (234, 131)[_COLUMN],
    "umount2": (166, 39)[_COLUMN],
    "unshare": (272, 97)[_COLUMN],
    "connect": (42, 203)[_COLUMN],
    "renameat2": (316, 276)[_COLUMN],
    "utimensat": (280, 88)[_COLUMN],
    "mq_notify": (244, 184)[_COLUMN],
    "memfd_create": (319, 279)[_COLUMN],
    "statx": (332, 291)[_COLUMN],
    "fstat": (5, 80)[_COLUMN],
    "fstatfs": (138, 44)[_COLUMN],
    "inotify_init1": (294, 26)[_COLUMN],
    "inotify_add_watch": (254, 27)[_COLUMN],
    "ptrace": (101, 117)[_COLUMN],
    "pidfd_send_signal": 424,
    "pidfd_open": 434,
    "open_tree": 428,
    "move_mount": 429,
    "close_range": 436,
    "openat2": 437,
    "pidfd_getfd": 438,
    "faccessat2": 439,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}


def syscall(name: str, *arguments: int | bytes | None) -> int:
    """Make a system call. Bytes are passed by address, and the kernel must only read them."""
    result: int = _syscall(_NUMBERS[name], *arguments, *_UNUSED[len(arguments) :])
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def address_of(data: bytes) -> int:
    """For a structure that points at `data`, which the caller keeps alive."""
    return ctypes.c_void_p.from_buffer_copy(ctypes.c_char_p(data)).value or 0


def flush_c_streams() -> None:
    _libc.fflush(None)
