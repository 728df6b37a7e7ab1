"""Sets aside what a call adds to a repository for the host to run, such as `.git/commondir`.

A mount cannot cover a name that is not there, and Git needs to make other names in the same folder. So at
the namespaces level such a name can be made, and is renamed once the call has stopped.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable

from ..linux.pathnames import lineage
from ..linux.paths import locate_exactly
from ..linux.processes import Descriptor

# Of every sandbox in this process. What one call has made must not pass for the user's with the next.
_under_way: set[Vigil] = set()
os.register_at_fork(after_in_child=_under_way.clear)


class Vigil:
    """Lasts for one call or session. `is_undisturbed` says cheaply that no guarded path has come since."""

    def __init__(
        self, vacant: frozenset[str], guarded: Iterable[str], is_undisturbed: Callable[[], bool]
    ) -> None:
        self._vacant = vacant
        others = [each for each in _under_way.copy() if each._vacant is not vacant or each._taken]
        watched = frozenset[str]().union(*(each._vacant | each._taken for each in others))
        self._taken: frozenset[str] = watched.intersection(guarded) if watched else watched
        self._is_undisturbed = is_undisturbed
        self._unreported: list[tuple[str, str]] = []
        _under_way.add(self)

    def check(self) -> None:
        if self in _under_way and (self._taken or not self._is_undisturbed()):
            outcomes = ((path, _set_aside(path)) for path in sorted(self._vacant | self._taken))
            self._unreported += [(path, outcome) for path, outcome in outcomes if outcome]

    def end(self) -> None:
        """Once nothing of the call runs."""
        self.check()
        _under_way.discard(self)

    def report(self) -> list[tuple[str, str]]:
        """Each path that was found since the last report, and what became of it."""
        found, self._unreported = self._unreported, []
        return found


def _set_aside(path: str) -> str | None:
    """It is never deleted: the user may have made it while the call ran."""
    folder, name = os.path.split(path)
    aside = f"{name}.set-aside-{os.urandom(4).hex()}"
    try:
        try:
            _rename(folder, name, aside)
        except PermissionError:
            _unlock(folder)
            _rename(folder, name, aside)
    except FileNotFoundError:
        return None
    except OSError as error:
        return (
            f"nothing can. Remove it before you use the repository, as renaming it failed: {error.strerror}"
        )
    return f"make it on the host, between calls. The host would run it, so it was renamed to {aside!r}"


def _locate(folder: str) -> Descriptor:
    with Descriptor("/") as root:
        return Descriptor(locate_exactly(root, folder))


def _rename(folder: str, name: str, new_name: str) -> None:
    with _locate(folder) as found:
        os.lstat(name, dir_fd=found)
        os.rename(name, new_name, src_dir_fd=found, dst_dir_fd=found)


def _unlock(folder: str) -> None:
    """Give the owner back what a `chmod` in the call has taken."""
    for each in reversed(lineage(folder)):
        needed = stat.S_IXUSR | (stat.S_IWUSR if each == folder else 0)
        with _locate(each) as found:
            status = os.fstat(found)
            if status.st_uid == os.geteuid() and needed & ~status.st_mode:
                os.chmod(f"/proc/self/fd/{found}", status.st_mode | needed)
