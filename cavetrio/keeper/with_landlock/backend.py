"""A cell's processes and folders, seen from its thread."""

from __future__ import annotations

import _socket
import _thread
import os
import time

from ...linux.paths import have_changed
from ...linux.processes import Descriptor
from ...linux.sockets import Socket
from ...wire import layout
from ..level import binds_of, fingerprint
from .path_rules import Territory
from .process_tree import Family
from .scratch import remove_tree, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from ...wire.blueprint import Blueprint, Masks, View

_FOLDERS = {"workspace": None, "home": "HOME", "tmp": "TMPDIR", "shm": None}
_DEFAULTS = {"HOME": layout.HOME, "TMPDIR": layout.TEMPORARY}
_SHARE_FOR_WALKING = 0.03  # of a core


class LandlockSite:
    def __init__(
        self, blueprint: Blueprint, view: View, base: str, mark: int, warden: int, borrowed: int | None
    ) -> None:
        self.family = Family(mark)
        self.processes, self.reap = self.family.processes, self.family.reap
        self.brokering = _thread.allocate_lock()  # held while the keeper acts for one of them
        self.on_renewal: Callable[[], None] = lambda: None
        self.skeleton = base + "/skeleton"
        self.door = f"{base}/{mark % 1_000_000:x}"  # short, as a socket's path has room for 107 bytes
        self.name_server = self.door + "/names"
        self._warden = warden
        self._disk = blueprint["limits"]["disk"]
        self._is_borrowed = borrowed is not None
        self.folder = self.door + "/s"
        if borrowed is not None:
            self.folder = os.readlink(f"/proc/self/fd/{borrowed}")
            os.close(borrowed)
        self._folders = [f"{self.folder}/{name}" for name in _FOLDERS]
        self.workspace = self.folder + "/workspace"
        self.environment = {
            variable: f"{self.folder}/{name}"
            for name, variable in _FOLDERS.items()
            if variable and blueprint["environment"][variable] == _DEFAULTS[variable]
        }
        self.territory = Territory(blueprint, view, self._folders, self.skeleton)
        self._folder_times: list[tuple[str, int]] = []
        self._skeleton_time = _time_of(self.skeleton + "/etc")
        self.host_folders = [
            self.folder,
            *(path for path, mode in binds_of(blueprint, view).items() if mode == "write"),
        ]
        os.mkdir(self.door, 0o700)
        self._is_full, self._next_walk = False, 0.0
        if not self._is_borrowed:
            self._make_folders()

    def _make_folders(self) -> None:
        for folder in (self.folder, *self._folders):
            os.mkdir(folder, 0o700)
        self._when_new = fingerprint(self._folders)

    def handles(self) -> list[int]:
        name_server = Socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        with Descriptor(self.door) as door:  # the temporary folder's path may be too long for a socket
            name_server.bind(f"/proc/self/fd/{door}/{os.path.basename(self.name_server)}")
        return [os.dup(self._warden), name_server.detach(), os.open(self.door, os.O_PATH)]

    def kill(self, *, but: Collection[int] = ()) -> None:
        self.family.kill(but=but)
        with self.brokering:
            pass  # what the keeper had begun for them is now done too, and it begins nothing for the dead

    def ruleset(self) -> tuple[int, list[tuple[str, int]]]:
        # A cleaner of the temporary folder changes one of these, and the cell is then not used.
        own_times = [self._skeleton_time, _time_of(self.folder)]
        with self.brokering:
            ruleset, times = self.territory.ruleset()
        self._folder_times = times + own_times
        return ruleset, self._folder_times

    def apply_masks(self, masks: Masks) -> bool:
        """The keeper knows a masked file by its identity too, so each is found wherever it has moved to."""
        with self.brokering:
            self.territory.update(masks)
        return True

    def lend(self) -> int:
        return os.open(self.folder, os.O_PATH)

    def disk_usage(self, *, exactly: bool) -> tuple[int, bool]:
        """The meter counts the bytes, among the host's. A walk adds what its figures can miss."""
        if exactly or time.monotonic() >= self._next_walk:
            began = time.thread_time()
            self._is_full = sum(map(size_of, self._folders)) >= self._disk
            self._next_walk = time.monotonic() + (time.thread_time() - began) / _SHARE_FOR_WALKING
        return 0, self._is_full

    def renew(self) -> bool:
        with self.brokering:
            self.on_renewal()
        self._is_full = False
        if have_changed([self._skeleton_time]):
            raise FileNotFoundError("something has cleaned the temporary folder")
        if self._is_borrowed:
            return self.territory.has_outgrown_rules
        if fingerprint(self._folders) == self._when_new and not any(map(os.listdir, self._folders)):
            # The rules name each file beside a hidden one.
            return self.territory.has_outgrown_rules or have_changed(self._folder_times)
        remove_tree(self.folder)
        self._make_folders()
        return True

    def close(self) -> None:
        self.kill()
        self.reap()
        with self.brokering:
            self.on_renewal()
            self.territory.close()
        remove_tree(self.door)


def _time_of(folder: str) -> tuple[str, int]:
    return folder, os.stat(folder).st_mtime_ns
