"""Tells where the host finds code and settings to run, so that no hint proposes to make them writable."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterable
from typing import Literal

from ...linux.pathnames import ancestors, is_beneath, lineage, nearest
from ..compiling import baseline
from ..compiling.plan import Plan

Kind = Literal["python", "node", "rust", "system", "home", "programs", "sources"]

_SYSTEM = ("/etc", "/usr", "/boot", "/nix", "/snap", "/run/systemd", "/var/lib/dpkg", "/var/spool/cron")
_PACKAGE_LISTS = ("/var/lib/apt", "/var/cache/apt")
_PROJECTS_IN_SYSTEM = "/usr/src"  # where containers keep the application
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec")  # what the programs of a `bin` folder load
_MODULE_ENDINGS = (".py", ".pyc", ".pth", ".so")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_TOOLCHAINS: dict[str, Kind] = {"node_modules": "node", ".npm": "node", ".cargo": "rust", ".rustup": "rust"}


def _spellings(paths: Iterable[str]) -> set[str]:
    return {spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath)}


class HostCode:
    """The places where the host finds code, as they stand when a plan first needs a hint."""

    def __init__(self, plan: Plan) -> None:
        interpreter, staged = plan.interpreter, plan.staged
        self._homes = _spellings([os.path.expanduser("~")])
        programs = _spellings([*os.get_exec_path(), *filter(os.path.isabs, plan.search_path)])
        beside = (
            os.path.join(os.path.dirname(folder), name)
            for folder in programs
            if folder.endswith("/bin")
            for name in _BESIDE_PROGRAMS
        )
        # A project's folder is searched for code, and yet its subfolders may hold plain data.
        projects = {folder for folder in programs if is_beneath(os.getcwd(), folder)}
        self._searched = projects | _spellings(
            [
                *(path for path in sys.path if isinstance(path, str)),
                *(rule.value for rule in plan.rules.roots),
                *(os.path.dirname(path) for path in plan.protected if path.endswith(".py")),
                *([staged.root] if staged and staged.files else []),
            ]
        )
        python = [*interpreter.read, site.getusersitepackages(), *filter(None, [interpreter.environment])]
        listed: tuple[tuple[Kind, Iterable[str]], ...] = (
            ("sources", [*plan.protected, *(staged.files if staged else ())]),
            ("programs", [*(programs - projects), *beside, *plan.programs]),
            ("programs", [path for each in plan.toolchains for path in each.parts.paths]),
            ("system", [*_SYSTEM, *_PACKAGE_LISTS, *baseline.system_paths()]),
            ("system", [path for parts in plan.software.program_files for path in parts.paths]),
            ("python", python),
        )
        self._trees = {path: kind for kind, paths in listed for path in _spellings(paths)}
        self._above = {folder for path in self._trees for folder in ancestors(path)}
        self._above.update(*map(lineage, self._searched | self._homes))

    def kind_at(self, path: str, by_spelling: bool) -> Kind | None:
        names = path.split("/")
        kind: Kind | None = "python" if not _PACKAGE_FOLDERS.isdisjoint(names) else self._tree_at(path)
        if not kind and any(path.startswith(f"{home.rstrip('/')}/.") for home in self._homes):
            # An application that lives in such a folder keeps its data there too.
            root = nearest(path, self._searched)
            kind = None if root and "/." in root else "home"
        if kind:
            return next(filter(None, map(_TOOLCHAINS.get, names)), kind)
        if path in self._homes:
            return "home"
        return "sources" if path in self._above or self._is_importable(path, by_spelling) else None

    def _tree_at(self, path: str) -> Kind | None:
        tree = nearest(path, self._trees)
        if tree is None or (tree == "/usr" and path.startswith(f"{_PROJECTS_IN_SYSTEM}/")):
            return None
        return self._trees[tree]

    def _is_importable(self, path: str, by_spelling: bool) -> bool:
        if not nearest(path, self._searched):
            return False
        if path.endswith((*_MODULE_ENDINGS, "/__pycache__")):
            return True
        return not by_spelling and os.path.isfile(f"{path}/__init__.py")


def host_code_at(plan: Plan, path: str, *, by_spelling: bool = False) -> Kind | None:
    """The kind of host code that a write grant of `path` would cover, if any.

    With `by_spelling`, the answer does not depend on what the host has at `path`.
    """
    if "host code" not in plan.memo:
        plan.memo["host code"] = HostCode(plan)
    spellings = [path] if by_spelling else dict.fromkeys([os.path.realpath(path), path])
    return next(filter(None, (plan.memo["host code"].kind_at(each, by_spelling) for each in spellings)), None)
