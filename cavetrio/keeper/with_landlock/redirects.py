"""What stands in for mounts: the paths that lead a cell's programs somewhere other than the host's do."""

from __future__ import annotations

import os

from ...linux.pathnames import ancestors, lineage
from ...wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.blueprint import Blueprint
    from .path_rules import PathRules

# The folders that each call has to itself, and their names in its scratch space.
PRIVATE_FOLDERS = {place: os.path.basename(source) for place, source in layout.SHARED_FOLDERS.items()}
# These describe the host, so each call gets the same stand-in. With them, runtimes find the memory limit.
PROC_STAND_INS = {
    "/proc/self/cgroup": b"0::/\n",
    "/proc/self/mounts": b"none / none rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 ro 0 0\n",
    "/proc/self/mountinfo": b"1 1 0:1 / / rw - none none rw\n"
    b"2 1 0:2 / /sys/fs/cgroup ro - cgroup2 cgroup2 ro\n",
}


class Redirects:
    """One cell's private folders and stand-in files, by the paths that its programs use for them."""

    def __init__(
        self,
        blueprint: Blueprint,
        path_rules: PathRules,
        *,
        scratch: str,
        base_root: str,
        own_root: str,
        own_files: dict[str, bytes],
    ) -> None:
        """`own_files` differ from the base root's. They are written beneath `own_root` when first needed."""
        self._own_root, self._own_files = own_root, own_files | PROC_STAND_INS
        self._roots = roots = path_rules.roots
        self._private = {
            place: f"{scratch}/{name}"
            for place, name in PRIVATE_FOLDERS.items()
            if not path_rules.is_granted(place)
        }
        self._beneath_private = tuple(place + "/" for place in self._private)
        self._places = {**{real: place for place, real in self._private.items()}, base_root: "", own_root: ""}
        self._start_of_places = tuple(self._places)
        in_base_root = {each for folder in blueprint["folders"] for each in lineage(folder)}
        above_roots = {folder for root in roots for folder in ancestors(root)}
        # Where each one's copy lies. A folder's lists only the way to the grants.
        self._files = self._shown(path_rules, dict.fromkeys(blueprint["files"], base_root))
        self._files |= dict.fromkeys(own_files.keys() & self._files.keys(), own_root)
        self._folders = dict.fromkeys(above_roots, own_root) | dict.fromkeys(in_base_root, base_root)
        self._folders = self._shown(path_rules, self._folders)
        self._folders.pop("/proc", None)
        self._links = blueprint["links"]
        # A grant keeps its host path, beneath /tmp too.
        self._kept = {*roots, *above_roots, *in_base_root, *self._files, *self._links}
        self.kept_names = {name for folder, name in map(os.path.split, self._kept) if folder in self._private}
        self._with_stand_ins = {os.path.dirname(path) for path in (*self._files, *self._folders)}

    @staticmethod
    def _shown(path_rules: PathRules, copies: dict[str, str]) -> dict[str, str]:
        return {path: root for path, root in copies.items() if not path_rules.shows_the_hosts(path)}

    def _private_place(self, path: str) -> str | None:
        """The private folder that a path enters by its spelling, if any."""
        if (path + "/").startswith(self._beneath_private):
            for place in self._private:
                if (path + "/").startswith(place + "/"):
                    name = path[len(place) + 1 :].partition("/")[0]
                    return None if f"{place}/{name}" in self._kept else place
        return None

    def moved(self, path: str) -> str | None:
        """Where an absolute path leads, if a private folder makes the kernel's own answer wrong."""
        plain = os.path.normpath(path)
        entered, reached = self._private_place(path), self._private_place(plain)
        if entered != reached:
            path = plain + "/" * path.endswith("/")
        if reached:
            return self._private[reached] + path[len(reached) :]
        return path if entered else None

    def across(self, folder: str, relative: str) -> str | None:
        """Where a relative path leads, if it enters or leaves a private folder on the way from `folder`."""
        plain = os.path.normpath(f"{folder}/{relative}")
        if self._private_place(folder) == self._private_place(plain):
            return None
        return self.moved(plain) or plain

    def stand_in(self, plain: str, *, folders: bool) -> str | None:
        """The sandbox's own copy of a file, or of a folder above the grants."""
        root = self._files.get(plain) or (self._folders.get(plain) if folders else None)
        return self.own_copy(plain) if root == self._own_root else root and root + plain.rstrip("/")

    def own_copy(self, plain: str) -> str:
        if not os.path.lexists(self._own_root + plain):
            self._make(plain)
        return self._own_root + plain

    def _make(self, plain: str) -> None:
        if plain in self._own_files:
            os.makedirs(self._own_root + os.path.dirname(plain), 0o755, exist_ok=True)
            with open(os.open(self._own_root + plain, os.O_WRONLY | os.O_CREAT, 0o444), "wb") as file:
                file.write(self._own_files[plain])
            return
        for root in self._roots:
            if root.startswith(plain + "/") and os.path.isdir(root):
                os.makedirs(self._own_root + root, 0o755, exist_ok=True)
        os.makedirs(self._own_root + plain, 0o755, exist_ok=True)

    def is_on_the_way(self, plain: str) -> bool:
        """Whether it is a folder or a symlink that the grants are reached through."""
        return plain in self._folders or plain in self._links

    def has_stand_ins(self, folder: str) -> bool:
        return folder in self._with_stand_ins

    def shown(self, real: str) -> str:
        """A real path as the cell's programs know it."""
        if real.startswith(self._start_of_places):
            for folder, place in self._places.items():
                if (real + "/").startswith(folder + "/"):
                    return place + real[len(folder) :] or "/"
        return real

    def is_in_a_copy(self, real: str) -> bool:
        """Whether it lies among the stand-ins, where a folder only shows what the host's leads to."""
        return (shown := self.shown(real)) != real and not self._private_place(shown)
