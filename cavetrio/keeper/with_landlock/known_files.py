"""Knows the masked files by identity, in case they or their folders move before the guard has said so."""

from __future__ import annotations

import os

from ...linux.pathnames import ancestors
from ...linux.statx import status_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ...wire.blueprint import Masks

    Inode = tuple[int, int]

_MOST_HELD = 256


def _inode(path: str, folder: int | None = None) -> Inode | None:
    try:
        status = os.lstat(path, dir_fd=folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class KnownFiles:
    """One cell's masked files, indexed by identity."""

    def __init__(self) -> None:
        self.files: dict[
            Inode, tuple[str | None, int]
        ] = {}  # the mode, if it is not only pinned, and the birth
        self._carriers: dict[str, set[Inode | None]] = {"hidden": set(), "read": set()}
        self._held: dict[Inode, int] = {}

    @property
    def has_any(self) -> bool:
        return bool(self.files)

    def update(self, masks: Masks, shielded: Iterable[str]) -> None:
        if masks["complete"]:
            self.files, self._carriers = {}, {"hidden": set(), "read": set()}
        kinds = (None, masks["pinned"]), ("read", masks["read_only"]), ("hidden", masks["hidden"])
        for mode, stamps in kinds:
            for path, ((device, inode, birth), *_) in stamps.items():
                self.files[device, inode] = mode, birth
                if not birth:
                    self._hold(path, (device, inode))
            above = {folder for path in stamps for folder in ancestors(path)}
            self._carriers[mode or "read"] |= {*map(_inode, above)} - {None}
        self.files |= {inode: ("hidden", 0) for inode in map(_inode, shielded) if inode}
        for unneeded in self._held.keys() - self.files.keys():
            os.close(self._held.pop(unneeded))

    def _hold(self, path: str, inode: Inode) -> None:
        """Keep a file open, so that no new file gets its inode number where there is no time of birth."""
        if inode not in self._held and len(self._held) < _MOST_HELD:
            try:
                self._held[inode] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            except OSError:
                return

    def _find(self, path: str, folder: int | None) -> tuple[str | None, int] | None:
        known = self.files.get(_inode(path, folder))  # type: ignore[arg-type]
        if known and known[1]:
            found = status_of(path) if folder is None else status_of(path, folder)
            if found and found.identity[2] != known[1]:
                return None
        return known

    def mode_of(self, path: str, folder: int | None) -> str | None:
        known = self._find(path, folder)
        return known[0] if known else None

    def is_masked(self, path: str) -> bool:
        return self.has_any and self._find(path, None) is not None

    def holds(self, folder: str, mode: str) -> bool:
        """Whether the folder lies above a "hidden" file, or above a "read"-only or pinned one."""
        return self.has_any and _inode(folder) in self._carriers[mode]

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
