"""What calls have left in the host's folders, remembered for later sandboxes and processes.

It is a folder of small files, one for each file or repository, with a line for each fact. The facts are
digests and commit ids, never contents. Where that folder cannot be written, they last as the process does.
"""

from __future__ import annotations

import functools
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from ...policy.compiling.guard_defaults import ledger_folder

if TYPE_CHECKING:
    from ...wire.blueprint import Identity

# "own": a call gave the file these contents. "stashed": a call put a file of the user's in this repository.
Word = Literal["own", "stashed"]

_KEPT_FOR = 90 * 24 * 3600  # seconds since a file's last new fact

_unwritten: dict[Identity, list[str]] = {}


def _path(subject: Identity) -> str:
    return "{}/{:x}-{:x}-{:x}".format(ledger_folder(), *subject)


def facts(subject: Identity) -> list[str]:
    """The facts noted about a file or a repository, the oldest first."""
    lines: list[str] = []
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        open(_path(subject), errors="replace") as file,
    ):
        lines = file.read().splitlines()
    return lines + _unwritten.get(subject, [])


def note(subject: Identity, *new: str) -> None:
    known = set(facts(subject))
    if not (lines := [fact for fact in dict.fromkeys(new) if fact not in known]):
        return
    try:
        os.makedirs(ledger_folder(), 0o700, exist_ok=True)
        _prune(ledger_folder())
        with open(_path(subject), "ab", buffering=0) as file:  # one write, so that processes can share it
            file.write("".join(f"{line}\n" for line in lines).encode())
    except OSError:
        _unwritten.setdefault(subject, []).extend(lines)


@functools.cache
def _prune(folder: str) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.stat().st_mtime < time.time() - _KEPT_FOR:
                    os.unlink(entry.path)


def _digest(data: bytes) -> str:
    import hashlib  # slow to import, and most folders never need it

    return hashlib.sha256(data).hexdigest()


def note_contents(subject: Identity, word: Word, data: bytes) -> None:
    note(subject, f"{word} {_digest(data)}")


def has_contents(subject: Identity, word: Word, data: bytes) -> bool:
    return bool(known := facts(subject)) and f"{word} {_digest(data)}" in known
