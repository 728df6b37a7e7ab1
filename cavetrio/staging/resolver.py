"""Finds the file behind a module's name as Python's path finder would, by listing folders."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, FrozenImporter
from typing import Literal, NamedTuple

from ..policy.installed.parts import listing
from .editables import Editables
from .files import StagedFiles

_SUFFIXES = (*EXTENSION_SUFFIXES, ".py")

Kind = Literal["source", "editable", "library"]


class Folder(NamedTuple):
    """A folder in which imports are looked up."""

    path: str
    kind: Kind
    base: str  # the entry of sys.path that leads here
    only: str = ""  # the one name that may be found here


class Module(NamedTuple):
    """A module that has been found by its name."""

    name: str
    kind: Kind
    file: str | None = None  # None for a namespace package or a built-in module
    folders: tuple[Folder, ...] = ()  # of a package
    base: str = ""


class Resolver:
    """A finder of modules by name, which reads folders and runs nothing."""

    def __init__(self, files: StagedFiles, search: list[Folder], editables: Editables) -> None:
        self.files = files
        self.search = search
        self.hooked = editables.modules
        self.modules: dict[str, Module | None] = {"cavetrio": Module("cavetrio", "library")}
        self._listings: dict[str, frozenset[str]] = {}

    def chain(self, name: str) -> list[Module]:
        """The modules that importing `name` loads, outermost first, as far as they exist."""
        found: list[Module] = []
        dotted = ""
        for part in name.split("."):
            dotted = f"{dotted}.{part}" if found else part
            if dotted not in self.modules:
                self.modules[dotted] = self._find(dotted, found[-1] if found else None)
            module = self.modules[dotted]
            if module is None:
                break
            found.append(module)
        return found

    def library(self, name: str) -> Module | None:
        """The installed or standard module of this top-level name."""
        if name == "cavetrio" or _is_built_in(name):
            return Module(name, "library")
        module = self._among(name, [folder for folder in self.search if folder.kind == "library"])
        return module if module and module.file else None

    def _find(self, name: str, parent: Module | None) -> Module | None:
        if _is_built_in(name):
            return Module(name, "library")
        module = self._among(name, list(parent.folders) if parent else self.search)
        if module and module.file:
            return module
        if name in self.hooked:
            return self._through_hook(name, parent) or module
        if module is None and any(hooked.startswith(f"{name}.") for hooked in self.hooked):
            return Module(name, "editable")
        return module

    def _through_hook(self, name: str, parent: Module | None) -> Module | None:
        """Find a module that an editable install's import hook provides.

        Workers run no hooks, so it is shown where a plain entry of `sys.path` finds it.
        """
        actual = self.hooked[name]
        tail = "/" + name.replace(".", "/")
        base = actual.removesuffix(tail) if actual.endswith(tail) else os.path.dirname(actual)
        if parent and parent.file and parent.folders:
            base = parent.base
        shown = base + tail
        suffix = "" if os.path.isdir(actual) else ".py"
        if not os.path.exists(actual + suffix):
            return None
        if shown != actual:
            self.files.aliases = {shown + suffix: actual + suffix} | self.files.aliases
        if suffix:
            return Module(name, "editable", shown + suffix, (), base)
        return Module(
            name, "editable", self._file(shown, "__init__"), (Folder(shown, "editable", base),), base
        )

    def _among(self, name: str, folders: list[Folder]) -> Module | None:
        leaf = name.rpartition(".")[2]
        portions: list[Folder] = []
        for folder in folders:
            if folder.only not in ("", leaf):
                continue
            path = os.path.join(folder.path, leaf)
            known = leaf in self._names(folder.path) or path in self.files.aliases
            inner = Folder(path, folder.kind, folder.base) if known else None
            if inner and (file := self._file(path, "__init__")):
                return Module(name, folder.kind, file, (inner,), folder.base)
            if file := self._file(folder.path, leaf):
                return Module(name, folder.kind, file, (), folder.base)
            if inner and os.path.isdir(self.files.on_host(path)):
                portions.append(inner)
        if not portions:
            return None
        installed = any(portion.kind == "library" for portion in portions)
        return Module(name, "library" if installed else portions[0].kind, None, tuple(portions))

    def _file(self, folder: str, stem: str) -> str | None:
        names = self._names(folder)
        for suffix in _SUFFIXES:
            if stem + suffix in names:
                path = os.path.join(folder, stem + suffix)
                if os.path.isfile(self.files.on_host(path)):
                    return path
        return None

    def _names(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            self._listings[folder] = frozenset(listing(self.files.on_host(folder)))
        return self._listings[folder]


def _is_built_in(name: str) -> bool:
    return (
        name in sys.builtin_module_names or name == "__main__" or FrozenImporter.find_spec(name) is not None
    )
