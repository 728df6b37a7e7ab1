"""Lets steps import what the session has installed, and deals with modules that this has outdated."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from typing import TYPE_CHECKING

from .venv import make_venv, venv_variables

if TYPE_CHECKING:
    from ..wire.venv import Venv

_FORGOTTEN = (
    "cavetrio: {} was installed after its import. Import it again to get the new version; "
    "names and objects from before keep the old one.\n"
)
_KEPT = (
    "cavetrio: {} was installed after its import, and compiled code cannot be loaded twice. Steps keep the "
    "OLD version. Use the new one from a new `python` process, or install it first in a new session.\n"
)


class Installs:
    """A watch on the session's site-packages.

    It is also an import finder that finds nothing. So an install is noticed before any of it is imported,
    and whatever is loaded at that moment is older.
    """

    def __init__(self, venv: Venv) -> None:
        self._venv = venv
        self._site = f"{venv['folder']}/{venv['site']}"
        self._changed_at: int | None = None
        self._seen: set[tuple[str, int]] = set()  # each distribution's folder, and its RECORD's time
        self._is_refreshing = False
        sys.meta_path.insert(0, self)
        if venv["starts_programs"] and make_venv(venv):
            os.environ.update(venv_variables(venv, os.environ))
            sys.executable = f"{venv['folder']}/bin/python"

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None:
            self.refresh()

    def refresh(self) -> None:
        """Take in what has been installed since the last time. If nothing has, this costs one `stat`."""
        with suppress(OSError):  # there is no environment yet, or an installer is still at work
            changed_at = os.stat(self._site).st_mtime_ns
            if changed_at != self._changed_at and not self._is_refreshing:
                self._is_refreshing = True
                try:
                    self._take_in()
                finally:
                    self._is_refreshing = False
                self._changed_at = changed_at

    def _take_in(self) -> None:
        if self._site not in sys.path:
            places = (at for at, path in enumerate(sys.path) if path in self._venv["libraries"])
            sys.path.insert(next(places, len(sys.path)), self._site)
        new, is_complete = {}, True
        for name in (name for name in os.listdir(self._site) if name.endswith(".dist-info")):
            try:
                key = name, os.stat(record := f"{self._site}/{name}/RECORD").st_mtime_ns
                if key not in self._seen:
                    with open(record, errors="replace") as lines:
                        new[name] = [line.partition(",")[0] for line in lines]
                    self._seen.add(key)
            except OSError:
                is_complete = False
        if new:
            importlib.invalidate_caches()
            self._retire({name: self._outdated_by(name, files) for name, files in new.items()})
        if any(path.endswith(".pth") for files in new.values() for path in files):
            self._read_path_files()
        if not is_complete:
            raise FileNotFoundError("a distribution has no RECORD yet")

    def _outdated_by(self, distribution: str, files: list[str]) -> list[str]:
        """The names of the loaded modules that a new distribution replaces."""
        roots = _import_names(files)
        starts = tuple(f"{root}." for root in roots)
        loaded = [name for name in list(sys.modules) if name in roots or name.startswith(starts)]
        # uv does not see the host's libraries, and installs the same versions again.
        is_hosts = any(os.path.isdir(f"{path}/{distribution}") for path in self._venv["libraries"])
        return (
            [] if is_hosts and not any(_file_of(name).startswith(self._site) for name in loaded) else loaded
        )

    def _retire(self, outdated: dict[str, list[str]]) -> None:
        """Forget these modules, by distribution. None goes unless all can, as they depend on each other."""
        if not (modules := [name for names in outdated.values() for name in names]):
            return
        is_compiled = any(_file_of(name).endswith(tuple(EXTENSION_SUFFIXES)) for name in modules)
        for name in () if is_compiled else modules:
            module, (parent, _, own_name) = sys.modules.pop(name, None), name.rpartition(".")
            if parent not in modules and getattr(sys.modules.get(parent), own_name, self) is module:
                delattr(sys.modules[parent], own_name)  # or `from namespace import name` would find it
        named = ", ".join(sorted(name.removesuffix(".dist-info") for name in outdated if outdated[name]))
        os.write(2, os.fsencode((_KEPT if is_compiled else _FORGOTTEN).format(named)))

    def _read_path_files(self) -> None:
        """As at an interpreter's start. What they add, such as an editable project, precedes the host's."""
        import site

        before = list(sys.path)
        site.addsitedir(self._site)
        after_site = before.index(self._site) + 1
        added = [path for path in sys.path if path not in before]
        sys.path[:] = [*before[:after_site], *added, *before[after_site:]]


def _import_names(files: list[str]) -> set[str]:
    """The outermost packages and modules among a distribution's files. Namespace packages are shared."""
    listed, names = set(files), set()
    for path in (path for path in files if path.endswith((".py", ".so")) and not path.startswith(".")):
        parts = path.split("/")
        depths = (at for at in range(1, len(parts)) if "/".join([*parts[:at], "__init__.py"]) in listed)
        names.add(".".join(part.partition(".")[0] for part in parts[: next(depths, len(parts))]))
    return names


def _file_of(name: str) -> str:
    try:
        return str(
            object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
        )  # wakes no lazy one
    except (AttributeError, KeyError):
        return ""
