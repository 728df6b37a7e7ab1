"""A cell's size-capped filesystem in memory: workspace, home, temporary folders and shared memory."""

from __future__ import annotations

import os

from ...linux import mounts
from ...wire import layout
from ..level import fingerprint
from .root import PLAIN, Underlay

FOLDERS = (layout.WORKSPACE, layout.HOME, layout.TEMPORARY, *layout.SHARED_FOLDERS.values())
_FEWEST_FILES = 1024


class Scratch:
    """One cell's tmpfs, and the places where it is mounted."""

    def __init__(self, size: int, shown_at: dict[str, str], shared: int | None = None) -> None:
        """`shared` is what another cell's `share` returned."""
        files = max(size // layout.BYTES_FOR_EACH_FILE, _FEWEST_FILES)
        self._options = f"size={max(size, 1)},nr_inodes={files},mode=755"  # size=0 would mean no cap
        self._shown_at = shown_at
        self._is_shared = shared is not None
        self._underlays = [Underlay(place) for place in shown_at]
        self._mount(shared)

    def share(self) -> int:
        root = os.open(layout.SCRATCH, os.O_PATH)
        try:
            return mounts.clone(root)
        finally:
            os.close(root)

    def renew(self) -> bool:
        """Replace the filesystem if the last call left any trace on it, and say whether it did."""
        if self._is_shared or self._fingerprint() == self._when_new:
            return False
        for place in (*self._shown_at, layout.SCRATCH):
            mounts.detach(place)
        self._mount()
        return True

    def usage(self) -> tuple[int, bool]:
        """The bytes in use, and whether it is full."""
        space = os.statvfs(layout.SCRATCH)
        return (space.f_blocks - space.f_bfree) * space.f_bsize, not (space.f_bfree and space.f_ffree)

    def _mount(self, shared: int | None = None) -> None:
        if shared is None:
            mounts.mount_new("tmpfs", layout.SCRATCH, PLAIN | mounts.NO_ACCESS_TIMES, self._options)
            for folder in FOLDERS:
                os.mkdir(folder)
        else:
            mounts.attach(shared, os.open(layout.SCRATCH, os.O_PATH))
        for place, source in self._shown_at.items():
            os.chmod(source, 0o1777)
            mounts.bind(os.open(source, os.O_PATH), os.open(place, os.O_PATH))
        for underlay in self._underlays:
            underlay.show_again()  # grants keep their host paths, beneath /tmp too
        self._when_new = self._fingerprint()

    def _fingerprint(self) -> list[object]:
        # The clock may not have moved since they were made, so the attributes are looked at too.
        attributes = [(os.listxattr(folder), os.stat(folder).st_atime_ns) for folder in FOLDERS]
        return [os.statvfs(layout.SCRATCH), fingerprint((layout.SCRATCH, *FOLDERS)), attributes]
