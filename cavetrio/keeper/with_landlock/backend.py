"""A cell's processes and folders, seen from its thread."""

from __future__ import annotations

import _socket
import _thread
import os
import time

from ...linux.paths import have_changed
from ...linux.processes import Descriptor
from ...linux.sockets import Socket
from ...wire import layout, packets
from ..base_root import files_of_cell
from ..level import binds_of, fingerprint
from .loopback import Loopback
from .path_rules import PathRules
from .process_tree import ProcessTree
from .redirects import PRIVATE_FOLDERS, Redirects
from .scratch import remove_tree, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from ...wire.blueprint import Blueprint, Masks
    from ...wire.keeper_messages import OpenCell

_FOLDERS = {"workspace": None, "home": "HOME", "tmp": "TMPDIR", **dict.fromkeys(PRIVATE_FOLDERS.values())}
_DEFAULTS = {"HOME": layout.HOME, "TMPDIR": layout.TEMPORARY}
_SHARE_FOR_WALKING = 0.03  # of a core


class LandlockBackend:
    """The `CellBackend` of the `landlock` level: marked processes, and folders on the host."""

    def __init__(
        self, blueprint: Blueprint, order: OpenCell, base: str, mark: int, parent: int, shared: list[int]
    ) -> None:
        """`shared` is what another cell's `share` returned, or empty."""
        view = order.view
        self.tree = ProcessTree(mark)
        self.processes, self.reap = self.tree.processes, self.tree.reap
        self.brokering = _thread.allocate_lock()  # held while the keeper acts for one of them
        self.on_renewal: Callable[[], None] = lambda: None
        self.base_root = base + "/root"
        self.own_folder = f"{base}/{mark % 1_000_000:x}"  # short, as a socket's path has room for 107 bytes
        self._parent = parent
        self._disk = order.plan["scratch"]
        self._is_guest = bool(shared)
        home = os.readlink(f"/proc/self/fd/{shared[0]}") if shared else self.own_folder
        packets.close_all(shared)
        self.folder = home + "/s"
        self.name_server = home + "/names"
        self.loopback = Loopback(home + "/loopback", is_shared=self._is_guest)
        self._folders = [f"{self.folder}/{name}" for name in _FOLDERS]
        self.workspace = self.folder + "/workspace"
        self.environment = {
            variable: f"{self.folder}/{name}"
            for name, variable in _FOLDERS.items()
            if variable and blueprint["environment"][variable] == _DEFAULTS[variable]
        }
        self.lists_programs = blueprint["executable"] is not None
        own_root = self.own_folder + "/root"
        self.path_rules = PathRules(blueprint, view, self._folders, [self.base_root, own_root])
        self.redirects = Redirects(
            blueprint,
            self.path_rules,
            scratch=self.folder,
            base_root=self.base_root,
            own_root=own_root,
            own_files=files_of_cell(blueprint, order.plan, self.environment.get("HOME")),
        )
        self._base_root_time = _time_of(self.base_root + "/etc")
        self.host_folders = [
            self.folder,
            *(path for path, mode in binds_of(blueprint, view).items() if mode == "write"),
        ]
        os.mkdir(self.own_folder, 0o700)
        self._is_full, self._next_walk = False, 0.0
        if not self._is_guest:
            self._make_folders()

    def _make_folders(self) -> None:
        for folder in (self.folder, *self._folders):
            os.mkdir(folder, 0o700)
        self._when_new = self._fingerprint()

    def _fingerprint(self) -> list[object]:
        return fingerprint([self.folder, *self._folders])

    def handles(self) -> list[int]:
        handles = [os.dup(self._parent), os.open(self.own_folder, os.O_PATH)]
        if self._is_guest:
            return handles
        name_server = Socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        with Descriptor(
            self.own_folder
        ) as folder:  # the temporary folder's path may be too long for a socket
            name_server.bind(f"/proc/self/fd/{folder}/{os.path.basename(self.name_server)}")
        return [*handles, name_server.detach()]

    def kill(self, *, but: Collection[int] = ()) -> None:
        self.tree.kill(but=but)
        with self.brokering:
            pass  # what the keeper had begun for them is now done too, and it begins nothing for the dead

    def ruleset(self) -> tuple[int, list[tuple[str, int]]]:
        # A cleaner of the temporary folder changes one of these, and the cell is then not used.
        own_times = [self._base_root_time, _time_of(self.folder)]
        with self.brokering:
            return self.path_rules.ruleset(), own_times

    def apply_masks(self, masks: Masks) -> bool:
        """Put masks in force. A masked file is known by its identity too, so it is found even if moved."""
        with self.brokering:
            self.path_rules.update(masks)
        return True

    def loopback_address(self) -> str:
        return self.loopback.address

    def share(self) -> list[int]:
        with self.brokering:
            self.loopback.share()
        return [os.open(self.own_folder, os.O_PATH)]

    def disk_usage(self, *, exactly: bool) -> tuple[int, bool]:
        """Walk the scratch space for what the meter, which counts it among the host's folders, can miss."""
        if exactly or time.monotonic() >= self._next_walk:
            began = time.thread_time()
            self._is_full = sum(map(size_of, self._folders)) >= self._disk
            self._next_walk = time.monotonic() + (time.thread_time() - began) / _SHARE_FOR_WALKING
        return 0, self._is_full

    def renew(self) -> bool:
        with self.brokering:
            self.on_renewal()
            if not self._is_guest:
                self.loopback.renew()
        self._is_full = False
        if have_changed([self._base_root_time]):
            raise FileNotFoundError("something has cleaned the temporary folder")
        if self._is_guest:
            return self.path_rules.has_outgrown_rules
        if self._fingerprint() == self._when_new and not any(map(os.listdir, self._folders)):
            return self.path_rules.has_outgrown_rules
        remove_tree(self.folder)
        self._make_folders()
        return True

    def close(self) -> None:
        self.kill()
        self.reap()
        with self.brokering:
            self.on_renewal()
            self.path_rules.close()
        remove_tree(self.own_folder)


def _time_of(folder: str) -> tuple[str, int]:
    return folder, os.stat(folder).st_mtime_ns
