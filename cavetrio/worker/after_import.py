"""Adjusts a module once it is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

Hook = Callable[[ModuleType], None]


class _AfterImport:
    """An import finder that adjusts some modules each time that they have loaded."""

    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.hooks else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.hooks[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_FINDER = _AfterImport()


def after_import(name: str, hook: Hook) -> None:
    """A module has one hook, which is called at once if it is loaded already."""
    if not _FINDER.hooks:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.hooks[name] = hook
    if name in sys.modules:
        hook(sys.modules[name])
