"""Builds the files that a worker sees: a base root once for each plan, and a view of it for each cell."""

from __future__ import annotations

import os
import stat

from ...linux import mounts, namespaces
from ...linux.mounts import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY
from ...linux.paths import locate_exactly
from ...wire import layout
from ..base_root import write_base_root
from ..level import binds_of
from ..rights import SHOWN_IN_PROC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.blueprint import BindMode, Blueprint, View

# Folders of the keeper's own root.
_HOST = "/host"
_BASE_ROOT = "/root"
_VIEW = "/view"
_PLACEHOLDERS = "/placeholders"
_BLANK_FILE, _BLANK_FOLDER = _PLACEHOLDERS + "/file", _PLACEHOLDERS + "/folder"

PLAIN = NO_SETUID | NO_DEVICES
_FLAGS = {
    "read": PLAIN | READ_ONLY,
    "staged": PLAIN | READ_ONLY,
    "write": PLAIN,
    "device": NO_SETUID | NO_EXEC | READ_ONLY,  # still takes writes, but not a new mode or owner
}


def build_base_root(blueprint: Blueprint) -> None:
    """Build the base root in memory, and move the keeper there. Nothing is written to disk."""
    mounts.stop_propagation()
    mounts.mount_new("tmpfs", "/dev", PLAIN, "mode=755")  # any folder would do: the pivot uncovers it
    for folder in (_HOST, _BASE_ROOT, _VIEW, _PLACEHOLDERS, "/proc"):
        os.mkdir("/dev" + folder)
    mounts.pivot("/dev", "." + _HOST)
    mounts.mount_new("proc", "/proc", PLAIN | NO_EXEC)
    write_base_root(blueprint, _BASE_ROOT)


def enter_view(blueprint: Blueprint, view: View, own_files: dict[str, bytes]) -> None:
    """Move this process to a mount namespace with the plan's files and `own_files`, as yet without masks."""
    namespaces.unshare(namespaces.MOUNT)
    mounts.bind(_locate(_BASE_ROOT), _locate(_VIEW), _FLAGS["read"])
    mounts.mount_new("tmpfs", _PLACEHOLDERS, PLAIN)
    builder = _ViewBuilder(blueprint["workspaces"])
    for path, content in own_files.items():
        builder.replace(path, content)
    workspace = view["workspace"]
    for path, mode in binds_of(blueprint, view).items():
        if path == view["repository"] or (workspace and path == workspace[0]):
            builder.make_room(path)
        builder.show(path, mode)
    builder.add_kernel_filesystems()
    builder.close()
    mounts.pivot(_VIEW)


class Underlay:
    """What a folder holds, kept so that it can be shown again once the folder has been mounted over."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._names = os.listdir(self.descriptor)

    def show_again(self) -> None:
        for name in self._names:
            target = f"{self._path}/{name}"
            mode = os.lstat(name, dir_fd=self.descriptor).st_mode
            is_new = not os.path.lexists(target)  # a shared scratch space has its owner's mount points
            if stat.S_ISLNK(mode):
                if is_new:
                    os.symlink(os.readlink(name, dir_fd=self.descriptor), target)
                continue
            if is_new:
                (os.mkdir if stat.S_ISDIR(mode) else os.mknod)(target)
            mounts.bind(locate_exactly(self.descriptor, name), os.open(target, os.O_PATH | os.O_NOFOLLOW))


def _locate(path: str) -> int:
    return os.open(path, os.O_PATH)


class _ViewBuilder:
    """The builder of one cell's view, which mounts its paths on the base root."""

    def __init__(self, workspaces: list[str]) -> None:
        self._workspaces = workspaces
        self._host = _locate(_HOST)
        self._base_root = _locate(_BASE_ROOT)
        self._view = _locate(_VIEW)
        os.mknod(_BLANK_FILE, 0)
        os.mkdir(_BLANK_FOLDER, 0)

    def close(self) -> None:
        # A descriptor of the host's tree would be a way out of the view.
        for descriptor in (self._host, self._base_root, self._view):
            os.close(descriptor)

    def show(self, path: str, mode: BindMode) -> None:
        source = self._base_root if mode == "staged" else self._host
        try:
            found = locate_exactly(source, path)
        except FileNotFoundError:
            if mode == "read" and os.path.lexists(_BASE_ROOT + path) and path not in self._workspaces:
                return  # such as a toolchain that has been removed since the sandbox opened
            raise
        mounts.bind(found, locate_exactly(self._view, path), _FLAGS[mode])

    def replace(self, path: str, content: bytes) -> None:
        """Cover one of the base root's files."""
        with open(copy := f"{_PLACEHOLDERS}/{os.path.basename(path)}", "wb") as file:
            file.write(content)
        mounts.bind(_locate(copy), locate_exactly(self._view, path), _FLAGS["read"])

    def make_room(self, workspace: str) -> None:
        """Make the workspace's mount point in this cell alone: in the base root, other calls would see it."""
        parent = workspace
        while not os.path.lexists(_VIEW + parent):
            parent = os.path.dirname(parent)
        if parent == workspace:
            return
        underlay = Underlay(_VIEW + parent)
        mounts.mount_new("tmpfs", _VIEW + parent, PLAIN, "mode=755")
        underlay.show_again()
        os.makedirs(_VIEW + workspace)
        cover = _locate(_VIEW + parent)
        mounts.restrict(cover, READ_ONLY, recursive=False)
        os.close(cover)
        os.close(underlay.descriptor)

    def add_kernel_filesystems(self) -> None:
        mounts.mount_new("devpts", _VIEW + "/dev/pts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666,max=64")
        mounts.mount_new("proc", _VIEW + "/proc", PLAIN | NO_EXEC | READ_ONLY)
        for entry in list(os.scandir(_VIEW + "/proc")):
            if not (entry.name in SHOWN_IN_PROC or entry.name.isdigit() or entry.is_symlink()):
                self._blank_out("/proc/" + entry.name)

    def _blank_out(self, path: str) -> None:
        target = locate_exactly(self._view, path, link=True)
        blank = _BLANK_FOLDER if stat.S_ISDIR(os.fstat(target).st_mode) else _BLANK_FILE
        mounts.bind(_locate(blank), target, _FLAGS["read"])


def private_folders(blueprint: Blueprint, view: View) -> dict[str, str]:
    """Those of /tmp and its like that the policy has not replaced with the host's."""
    shown = [path + "/" for path in binds_of(blueprint, view)]
    return {
        place: source
        for place, source in layout.SHARED_FOLDERS.items()
        if not (place + "/").startswith(tuple(shown))
    }
