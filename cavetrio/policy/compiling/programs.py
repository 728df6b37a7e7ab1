"""What else the kernel must be allowed to execute in order to start a program."""

from __future__ import annotations

import os
import struct

_PT_INTERP = 3
_HEAD = 4096
_MOST_INTERPRETERS = 5  # as in the kernel


def find_program(name: str, search_path: tuple[str, ...]) -> list[str]:
    """Each file that `name` may mean. A launcher on the path may hand over to its namesake further down."""
    candidates = [name] if "/" in name else [f"{folder}/{name}" for folder in search_path]
    return [path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)]


def helpers_of(name: str) -> list[str]:
    """The other programs that this one needs. Only Git has any, which it starts from its own folder."""
    folders = ("/usr/lib/git-core", "/usr/libexec/git-core") if name == "git" else ()
    parts = ("git", "git-remote-http", "git-remote-https", "git-upload-pack", "git-receive-pack")
    return [path for part in parts for path in find_program(part, folders)]


def interpreters_of(program: str) -> list[str]:
    """A script's interpreter, that one's dynamic loader, and so on."""
    chain: list[str] = []
    while len(chain) < _MOST_INTERPRETERS and os.path.isfile(program := _interpreter_of(program)):
        chain.append(program)
    return chain


def _interpreter_of(program: str) -> str:
    try:
        with open(program, "rb") as file:
            head = file.read(_HEAD)
            if head.startswith(b"#!"):
                return _absolute(b"".join(head[2:].split(b"\n")[0].split()[:1]))
            if head.startswith(b"\x7fELF\x02"):
                table, entry_size, entries = struct.unpack_from("<32xQ14xHH", head)
                for index in range(entries):
                    file.seek(table + index * entry_size)
                    kind, offset, size = struct.unpack("<I4xQ16xQ", file.read(40))
                    if kind == _PT_INTERP:
                        file.seek(offset)
                        return _absolute(file.read(min(size, _HEAD)).split(b"\0")[0])
    except (OSError, struct.error, ValueError):
        return ""  # the kernel will refuse to start it
    return ""


def _absolute(path: bytes) -> str:
    return os.fsdecode(path) if path.startswith(b"/") else ""
