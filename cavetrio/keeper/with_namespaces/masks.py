"""Keeps a view's masks mounted: placeholders over hidden paths, read-only binds, and pins."""

from __future__ import annotations

import errno
import itertools
import os
import stat

from ...linux import mounts
from ...linux.mounts import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY
from ...linux.pathnames import ancestors, nearest
from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor
from ...linux.statx import Status
from ...wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.blueprint import BindMode, Identity, Masks, Stamp

_FROZEN = NO_SETUID | NO_DEVICES | READ_ONLY
_SPARE_COVERS = 64
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


class MaskMounts:
    """The mounts that enforce one view's masks.

    Make it in a new view, before the scratch space is mounted: that covers the store of placeholders.
    """

    def __init__(self, binds: dict[str, BindMode]) -> None:
        mounts.mount_new("tmpfs", layout.SCRATCH, NO_SETUID | NO_DEVICES, "nr_inodes=0")
        self._store = os.open(layout.SCRATCH, os.O_PATH)
        self._device = os.fstat(self._store).st_dev
        self._root = os.open("/", os.O_PATH)
        self._binds = binds
        self._names = map(str, itertools.count())
        # Each writable tree as it is without masks, to pin names in and to make exceptions from.
        self._pristine = {
            path: self._keep_copy(locate_exactly(self._root, path))
            for path in binds
            if binds[path] == "write"
        }
        self._blanks = {is_folder: self._make(is_folder=is_folder) for is_folder in (False, True)}
        self._covers: dict[
            int, tuple[str, Identity]
        ] = {}  # by a placeholder's inode, its name and what it hides
        self._bound: dict[Identity, str] = {}  # files that are bound on themselves, and as which kind of mask
        self._applied: dict[str, tuple[str, Stamp]] = {}
        self._has_strays = False  # a mask was not where it had been put, so its file may have moved
        self._pins: dict[str, Stamp] | None = {}  # None while older ones are in place too
        self._pinning: list[str] = []  # the copies that hold the pins

    def forget(self) -> None:
        """Forget the masks, once the trees have been mounted again without them."""
        self._applied.clear()

    def apply(self, masks: Masks) -> bool:
        """Mount these masks. False if some path's folder has moved, and so has no mask yet."""
        frozen = {
            path: (kind, stamp) for kind in ("read_only", "writable") for path, stamp in masks[kind].items()
        }
        wanted = dict(sorted(frozen.items())) | {
            path: ("hidden", stamp) for path, stamp in masks["hidden"].items()
        }
        before = self._applied
        missed = [
            path for path, mask in wanted.items() if before.get(path) != mask and not self._add(path, *mask)
        ]
        if masks["complete"]:
            gone = [path for path in before if wanted.get(path, ("",))[0] != before[path][0]]
            if gone or self._has_strays:
                self._remove(gone, wanted, masks)
                missed = [path for path in missed if not self._add(path, *wanted[path])]
        else:
            self._has_strays |= not before.keys() <= wanted.keys()
        for path in missed:
            del wanted[path]
        self._has_strays |= bool(missed) and not before.keys().isdisjoint(missed)
        self._applied = wanted
        if masks["complete"] and not missed and len(self._covers) > 2 * len(masks["hidden"]) + _SPARE_COVERS:
            self._drop_unused_covers()
        return self._pin(masks["pinned"], complete=masks["complete"]) and not missed

    def _drop_unused_covers(self) -> None:
        """Drop the placeholders that the kernel has silently unmounted, as their files were replaced."""
        with open("/proc/self/mountinfo", "rb") as table:
            in_use = {os.fsdecode(line.split(b" ")[3][1:]) for line in table}
        for inode, (name, _) in list(self._covers.items()):
            if name not in in_use:
                is_folder = stat.S_ISDIR(os.stat(name, dir_fd=self._store).st_mode)
                (os.rmdir if is_folder else os.unlink)(name, dir_fd=self._store)
                del self._covers[inode]

    def _find(self, root: int, path: str, stamp: Stamp, *, is_tree: bool = False) -> Descriptor | None:
        """Open a path that is to be masked, or return None if its folder no longer has it.

        Raises LookupError if that folder is not there. The folder above a tree is the view's own, and not the
        host's.
        """
        parent, name = os.path.split(path)
        try:
            with Descriptor(locate_exactly(root, parent or "/")) as folder:
                if not is_tree and Status("", folder).identity != stamp[1]:
                    raise LookupError(path)
                try:
                    return Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
                except FileNotFoundError:
                    return None
        except OSError as error:
            if error.errno not in _NOT_THERE:
                raise
            raise LookupError(path) from None

    def _mask_of(self, found: Status) -> tuple[str | None, Identity]:
        """Which kind of mask this is the top of, if any, and the file beneath."""
        if found.identity[0] == self._device and found.identity[1] in self._covers:
            return "hidden", self._covers[found.identity[1]][1]
        return self._bound.get(found.identity) if found.is_mount else None, found.identity

    def _add(self, path: str, kind: str, stamp: Stamp) -> bool:
        try:
            if (target := self._find(self._root, path, stamp, is_tree=path in self._binds)) is None:
                return True
            with target:
                return self._cover(path, target, kind, stamp)
        except LookupError:
            return False
        except FileNotFoundError:  # it has just been replaced, and the guard will say so
            return False

    def _cover(self, path: str, target: int, kind: str, stamp: Stamp) -> bool:
        found = Status("", target)
        present, identity = self._mask_of(found)
        if present == "hidden":
            if kind == "hidden":
                self._imitate(self._covers[found.identity[1]][0], stamp)
            return kind == "hidden"
        if kind == "hidden":
            name = self._make(is_folder=stat.S_ISDIR(found.mode))
            self._covers[os.stat(name, dir_fd=self._store).st_ino] = name, identity
            self._imitate(name, stamp)
            _bind(self._stored(name), target, _FROZEN | NO_EXEC)
        elif present != kind:
            self._bound[identity] = kind
            if kind == "read_only":
                _bind(Descriptor(os.dup(target)), target, _FROZEN)
            elif (tree := nearest(path, self._pristine)) and (
                source := self._in_copy(tree, self._pristine[tree], path, stamp)
            ):
                _bind(source, target, 0)
        return True

    def _imitate(self, placeholder: str, stamp: Stamp) -> None:
        """Give a placeholder its file's size, time and executable bit, so that Git sees no change."""
        mode, size, modified = stamp[3:]
        if not stat.S_ISDIR(os.stat(placeholder, dir_fd=self._store).st_mode):
            with Descriptor(os.open(placeholder, os.O_WRONLY, dir_fd=self._store)) as file:
                os.ftruncate(file, size)
                os.fchmod(file, mode & stat.S_IXUSR)
        os.utime(placeholder, ns=(modified, modified), dir_fd=self._store)

    def _remove(self, paths: list[str], wanted: dict[str, tuple[str, Stamp]], masks: Masks) -> None:
        """Unmount the masks that no file needs any more, wherever their files have moved to."""
        needed = {(kind, stamp[0]) for kind, stamp in wanted.values()}
        holding = {folder for path in masks["hidden"] for folder in ancestors(path)}

        def unmask(path: str) -> bool:
            has_found = False
            while path not in self._binds:
                try:
                    target = Descriptor(locate_exactly(self._root, path, link=True))
                except OSError:
                    break
                with target:
                    kind, identity = self._mask_of(Status("", target))
                    is_needed = (kind, identity) in needed or wanted.get(path, ("",))[0] == kind
                    # Unmounting a read-only folder would take the placeholders in it along.
                    if not kind or is_needed or (kind != "hidden" and path in holding):
                        break
                    mounts.detach(f"/proc/self/fd/{target}")
                    has_found = True
            return has_found

        lost = [path for path in sorted(paths, reverse=True) if not unmask(path)]
        if lost or self._has_strays:
            with open("/proc/self/mountinfo", "rb") as table:
                points = set(map(mounts.mount_point, table.read().splitlines()))
            for path in sorted(points - wanted.keys(), reverse=True):
                if nearest(path, self._binds):
                    unmask(path)
        self._has_strays = False

    def _pin(self, pins: dict[str, Stamp], *, complete: bool) -> bool:
        """Keep these names from being renamed or removed, by mounting on them.

        A mount anywhere in the namespace has that effect. So the pins go in a copy of the tree that no worker
        can reach, where they have no other.
        """
        if pins == self._pins:
            return True
        old, copies, has_found_all = self._pinning, {}, True
        for path in sorted(pins, reverse=True):  # a pin covers what is beneath it
            if (tree := nearest(os.path.dirname(path), self._pristine)) is None:
                continue
            if tree not in copies:
                copies[tree] = self._keep_copy(self._stored(self._pristine[tree]))
            try:
                if target := self._in_copy(tree, copies[tree], path, pins[path]):
                    with target:
                        _bind(
                            self._stored(self._blanks[stat.S_ISDIR(os.fstat(target).st_mode)]),
                            target,
                            _FROZEN,
                        )
            except (LookupError, FileNotFoundError):
                has_found_all = False
        is_whole = complete and has_found_all
        self._pins, self._pinning = pins if is_whole else None, [*copies.values(), *([] if is_whole else old)]
        for name in old if is_whole else ():
            with self._stored(name) as copy:
                mounts.detach(f"/proc/self/fd/{copy}")
            os.rmdir(name, dir_fd=self._store)
        return has_found_all

    def _in_copy(self, tree: str, copy: str, path: str, stamp: Stamp) -> Descriptor | None:
        if path == tree:
            return self._stored(copy)
        with self._stored(copy) as top:
            return self._find(top, path.removeprefix(tree), stamp)

    def _keep_copy(self, tree: int) -> str:
        """Mount a tree in the store, and close its descriptor."""
        name = self._make(is_folder=stat.S_ISDIR(os.fstat(tree).st_mode))
        mounts.bind(tree, self._stored(name))
        return name

    def _make(self, *, is_folder: bool) -> str:
        (os.mkdir if is_folder else os.mknod)(name := next(self._names), 0, dir_fd=self._store)
        return name

    def _stored(self, name: str) -> Descriptor:
        return Descriptor(os.open(name, os.O_PATH, dir_fd=self._store))


def _bind(source: Descriptor, target: int, flags: int) -> None:
    mounts.bind(source, os.dup(target), flags)
