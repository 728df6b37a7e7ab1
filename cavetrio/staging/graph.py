"""Walks the import graph: stages every file in it, and lists the libraries that can be imported early."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .files import StagedFiles, escape
from .includes import package_data
from .resolver import Module, Resolver
from .scan import Import, Scan, scan

# These print or open a browser when imported, or there is nothing to gain.
_NEVER_EARLY = frozenset(
    {"this", "antigravity", "__hello__", "__phello__", "__future__", "idlelib", "turtledemo", "cavetrio"}
)
# Importing these changes how later imports behave.
_ENDS_OPENING = (
    "gevent.monkey",
    "eventlet",
    "pyximport",
    "dotenv.autoload",
    "sitecustomize",
    "usercustomize",
)


class ImportGraph:
    """The import graph of the user's modules, whose files are staged as they are added."""

    def __init__(self, files: StagedFiles, resolver: Resolver) -> None:
        self.files = files
        self.resolver = resolver
        self.scans: dict[str, Scan] = {}
        self.bases: dict[str, None] = {}  # the path entries in use, in order
        self._visited: set[tuple[str, str | None]] = set()

    def scan(self, path: str, reason: str) -> Scan:
        if path not in self.scans:
            self.scans[path] = scan(self.files.add(path, reason), path)
        return self.scans[path]

    def add(self, modules: list[Module], reason: str) -> None:
        pending = [(module, reason) for module in modules]
        while pending:
            module, reason = pending.pop()
            if module.kind == "library" or (module.name, module.file) in self._visited:
                continue
            self._visited.add((module.name, module.file))
            if module.base:
                self.bases[module.base] = None
            if module.kind == "editable" and module.folders and module.file:
                folder = module.folders[0].path
                for name in package_data(self.files.on_host(folder)):
                    self.files.add(os.path.join(folder, name), f"data of {module.name}")
            if module.file is None:
                continue
            if not module.file.endswith(".py") and module.file not in self.scans:
                self.files.add(module.file, reason)
                continue
            imports = self.scan(module.file, reason).imports
            reason = f"imported by {module.file}"
            for statement in imports:
                pending += ((found, reason) for found in self._loads(statement, module))

    def _loads(self, statement: Import, importer: Module) -> list[Module]:
        """The modules that one statement loads, in order."""
        name = statement.module
        if statement.level:
            package = importer.name.split(".")[: None if importer.folders else -1]
            if statement.level > len(package):
                self._refuse_if_outside(statement, importer)
                return []
            name = ".".join(filter(None, [*package[: len(package) - statement.level + 1], name]))
        modules = self.resolver.chain(name)
        if modules and modules[-1].name == name and modules[-1].folders:
            source = modules[-1]
            children = statement.names
            if children == ("*",) and source.kind != "library" and (source.file or "").endswith(".py"):
                children = self.scan(source.file or "", f"imported by {importer.file}").exported
            depth = len(modules)
            for child in children:
                modules += self.resolver.chain(f"{name}.{child}")[depth:]
        return modules

    def _refuse_if_outside(self, statement: Import, importer: Module) -> None:
        """Raise if a relative import names a module outside the roots.

        One that climbs out of its package fails in any case, but this error says that a root is why.
        """
        folder = os.path.join(self.files.on_host(importer.file or ""), *[".."] * statement.level)
        for name in [statement.module] if statement.module else statement.names:
            target = os.path.normpath(os.path.join(folder, *name.split(".")))
            exists = os.path.isdir(target) or os.path.isfile(f"{target}.py")
            if exists and self.files.beneath_roots(target) is None:
                spelt = "." * statement.level + name
                raise escape(f"{spelt!r} (imported by {importer.file})", target, self.files.roots)

    def early_libraries(self, modules: list[Module]) -> tuple[str, ...]:
        """The libraries that importing `modules` loads before any statement that might affect one."""
        libraries: dict[str, None] = {}
        entered: set[str] = set()
        stack: list[Iterator[tuple[Module, bool] | None]] = [((module, True) for module in modules)]
        while stack:
            for step in stack[-1]:
                if step is None:
                    return tuple(libraries)
                module, certain = step
                if module.kind == "library":
                    if module.name.startswith(_ENDS_OPENING):
                        return tuple(libraries)
                    parts = module.name.split(".")
                    if certain and parts[0] not in _NEVER_EARLY and "__main__" not in parts:
                        libraries[module.name] = None
                elif module.file and module.name not in entered:
                    entered.add(module.name)
                    stack.append(self._opening(module, certain))
                    break
            else:
                stack.pop()
        return tuple(libraries)

    def _opening(self, module: Module, certain: bool) -> Iterator[tuple[Module, bool] | None]:
        """Yield what the module's top level loads, and then None if it goes on to do something else."""
        found = self.scans.get(module.file or "")
        for statement in found.opening if found else ():
            yield from ((loaded, certain and statement.certain) for loaded in self._loads(statement, module))
        if found is None or found.interrupted:
            yield None
