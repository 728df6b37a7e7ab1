"""Landlock rulesets that handle every file right and scope of a given ABI."""

from __future__ import annotations

import os
import stat
import struct

from .libc import syscall
from .paths import locate_exactly
from .processes import Descriptor

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_FOLDER = 1 << 3
REMOVE_FOLDER = 1 << 4
REMOVE_FILE = 1 << 5
MAKE_FOLDER = 1 << 7
MAKE_FILE = 1 << 8
MAKE_SOCKET = 1 << 9
MAKE_FIFO = 1 << 10
MAKE_SYMLINK = 1 << 12
REFER = 1 << 13
TRUNCATE = 1 << 14
DEVICE_IOCTL = 1 << 15

READ = READ_FILE | READ_FOLDER
_MAKE = MAKE_FOLDER | MAKE_FILE | MAKE_SOCKET | MAKE_FIFO | MAKE_SYMLINK
WRITE = READ | WRITE_FILE | TRUNCATE | REMOVE_FOLDER | REMOVE_FILE | _MAKE | REFER
DEVICE = READ | WRITE_FILE | TRUNCATE | DEVICE_IOCTL
_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | DEVICE_IOCTL

# (first ABI, number of file rights). The seventeenth, reaching a pathname socket, is never granted.
_FILE_RIGHTS = ((9, 17), (5, 16), (3, 15), (2, 14), (1, 13))
_FIRST_SCOPED_ABI = 6
_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11
_PATH_BENEATH = 1
_ASK_VERSION = 1


def kernel_abi() -> int:
    """The running kernel's Landlock ABI, or 0 if it has none."""
    try:
        return syscall("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def make_ruleset(abi: int, rules: list[tuple[str, int]]) -> int:
    """A ruleset that allows each path its rights, and nothing else. Whoever holds it can widen it."""
    handled = (1 << next(count for first, count in _FILE_RIGHTS if abi >= first)) - 1
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= _FIRST_SCOPED_ABI else 0
    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    try:
        with Descriptor("/") as root:
            for path, rights in rules:
                _add_rule(ruleset, root, path, rights & handled)
    except BaseException:
        os.close(ruleset)
        raise
    return ruleset


def _add_rule(ruleset: int, root: int, path: str, rights: int) -> None:
    try:
        found = locate_exactly(root, path, link=True)  # a symlink on the way could lead the rule anywhere
    except FileNotFoundError:
        return  # it has just gone, and so has no rights
    with Descriptor(found) as target:
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _FOR_FILES
        syscall("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, target), 0)


def enforce(ruleset: int) -> None:
    """Confine this thread and its future children, and close the ruleset."""
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
