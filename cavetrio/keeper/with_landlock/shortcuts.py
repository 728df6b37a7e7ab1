"""Does the commonest file calls in few steps, for files that nothing links with a mask.

Each method returns False, having done nothing, if the call needs the general code. The kernel resolves the
path once, and what is judged and then used is the very file or folder that it found.
"""

from __future__ import annotations

import errno
import os
import stat

from ...linux.paths import locate
from .names import make_or_remove, rename_within
from .places import Places, path_of, reopen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_UNUSUAL_FLAGS = os.O_PATH | (os.O_TMPFILE & ~os.O_DIRECTORY)
_NEW = os.O_CREAT | os.O_EXCL


class Shortcuts:
    """The quick way through one cell's calls on ordinary files."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._plain_mode = places.path_rules.plain_mode

    def open(self, call: Notification, path: str, flags: int, permissions: int) -> bool:
        """`path` is absolute, and leads where it seems to."""
        if flags & _UNUSUAL_FLAGS:
            return False
        if flags & _NEW == _NEW:
            return self._create(call, path, flags, permissions)
        try:
            file = locate(path, flags & (os.O_NOFOLLOW | os.O_DIRECTORY))
        except FileNotFoundError:
            if flags & os.O_CREAT:
                return self._create(call, path, flags, permissions)
            if os.access(path, os.F_OK, follow_symlinks=False):
                return False  # a link that dangles for us may not for the caller
            call.answer(errno.ENOENT)
            return True
        except OSError:
            return False
        try:
            status = os.fstat(file)
            mode, is_writing = self._plain_mode(path_of(file), status), flags & os.O_ACCMODE
            is_usual = stat.S_ISREG(status.st_mode) or (
                stat.S_ISDIR(status.st_mode) and not flags & os.O_CREAT
            )
            if not is_usual or not (mode == "write" or (mode == "read" and not is_writing)):
                return False
            if is_writing:
                call.check_waiting()
            is_program = is_writing and status.st_mode & 0o111
            call.give(reopen(file, flags), close_on_exec=flags & os.O_CLOEXEC, at_once=not is_program)
            return True
        finally:
            os.close(file)

    def _create(self, call: Notification, path: str, flags: int, permissions: int) -> bool:
        if not (place := self._writable_name(path, is_new=True)):
            return False
        folder, name = place
        try:
            permissions &= ~self._places.umask_of(call)
            call.check_waiting()
            made = os.open(name, flags | os.O_EXCL, permissions, dir_fd=folder)
        except FileExistsError:
            return False
        finally:
            os.close(folder)
        call.give(made, close_on_exec=flags & os.O_CLOEXEC, at_once=not permissions & 0o111)
        return True

    def _writable_name(
        self, path: str, *, is_new: bool, may_be_folder: bool = True
    ) -> tuple[int, str] | None:
        """An open folder and a name in it, which the cell may make, replace or remove."""
        parent, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            return None
        try:
            folder = locate(parent, os.O_DIRECTORY)
        except OSError:
            return None
        real, status = "/", None
        try:
            real = f"{path_of(folder)}/{name}"
            status = None if is_new else os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            pass
        except OSError:
            real = "/"
        is_refused = status and not may_be_folder and stat.S_ISDIR(status.st_mode)
        rules = self._places.path_rules
        if not is_refused and self._plain_mode(real, status) == "write" and not rules.is_fixed_by_name(real):
            return folder, name
        os.close(folder)
        return None

    def change_name(self, call: Notification, twin: str, paths: list[str], last: int) -> bool:
        """The arguments are as `names.change_name` has arranged them."""
        if twin == "linkat":
            return False
        is_move, found = twin == "renameat2", []
        try:
            for path in paths:
                is_new = not is_move and twin != "unlinkat"
                if not (place := self._writable_name(path, is_new=is_new, may_be_folder=not is_move)):
                    return False
                found.append(place)
            if is_move:
                rename_within(call, *found[0], *found[1], last)
            else:
                make_or_remove(self._places, call, twin, *found[0], last)
        finally:
            for folder, _ in found:
                os.close(folder)
        call.answer()
        return True
