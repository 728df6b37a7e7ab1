"""Loads the libraries into the template, and gives each worker random state of its own."""

from __future__ import annotations

import _thread
import gc
import marshal
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module, machinery
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from ..wire import codec
from ..wire.objects import loaded_class
from . import pools
from .environment import EnvironmentVariables
from .failures import describe_failure
from .preloaded_files import PreloadedFiles
from .preloading import preload
from .shutdown import forget_template_hooks

if TYPE_CHECKING:
    from ..wire.blueprint import Program


class Libraries:
    """The modules that the template imports, and the state in them that each worker must renew."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.entry = program["entry"]
        self.environment = EnvironmentVariables()
        self._files = PreloadedFiles()
        self._generators: list[Any] = []
        self._pools: list[Any] | None = None

    def load(self) -> bytes | None:
        """Import the libraries. Returns a report if a module of `sources.preload` fails."""
        with self.environment.watching():
            if failure := self._import():
                return failure
        # Libraries leave idle threads, and a worker that is forked beside them works all the same.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="cavetrio[.]worker[.]")
        self.environment.note_native_code()
        self._generators = _find_generators()
        self._pools = pools.find_pools() if _thread._count() else None
        forget_template_hooks()
        return None

    def _import(self) -> bytes | None:
        program = self._program
        for name in program["libraries"]:
            try:
                import_module(name)
            except BaseException:
                continue  # the user's own import will raise it again, where it may be expected
        self._files.note(None)
        staged = set(program["code"])
        _serve_compiled_sources(program.pop("code"))  # type: ignore[misc]
        sys.path[:0] = program["import_paths"]
        for name in [name for name in sys.modules if name.partition(".")[0] in program["shadowed"]]:
            del sys.modules[name]
        for name in program["preload"]:
            try:
                preload(name, staged)
                self._files.note(name)
            except BaseException as error:
                return codec.encode(describe_failure("import_failed", error))
        return None

    def adopt(self) -> None:
        """In a new worker, make what the libraries hold its own."""
        self._files.reopen()
        if self._pools is not None:
            pools.restart_after_fork(self._pools, {})
        self._reseed()

    def _reseed(self) -> None:
        """Reseed the random generators, which would otherwise give every call the same numbers."""
        for generator in self._generators:
            if hasattr(generator, "seed"):
                generator.seed()
            else:
                generator.__init__()  # numpy's: a new state from the system's entropy, in place
        if torch := sys.modules.get("torch"):
            torch.seed()


def _find_generators() -> list[Any]:
    kinds = (loaded_class("random", "Random"), loaded_class("numpy.random", "BitGenerator"))
    legacy = loaded_class("numpy.random", "RandomState")
    reseeded_by_fork = getattr(sys.modules.get("random"), "_inst", None)
    generators = []
    for each in gc.get_objects() if any(kinds) else ():
        if issubclass(type(each), kinds) and each is not reseeded_by_fork:
            generators.append(each)
        elif issubclass(type(each), legacy) and each.get_state(legacy=False)["has_gauss"]:
            each.standard_normal()  # it draws them in pairs, and the spare one would outlast a new seed
    return generators


def _serve_compiled_sources(compiled: dict[str, bytes]) -> None:
    """Make imports use the staged code, even where a grant shows a file that has changed since."""
    code: dict[str, CodeType] = {path: marshal.loads(data) for path, data in compiled.items()}
    folders = _folders_above(code)

    class StagedLoader(machinery.SourceFileLoader):
        """An import loader that returns a module's staged code."""

        def get_code(self, fullname: str) -> CodeType | None:
            return code.get(self.path) or super().get_code(fullname)

    class StagedFinder(machinery.FileFinder):
        """An import finder that goes by what was staged.

        Without namespaces, `stat` would describe the host's files instead.
        """

        def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
            stem = f"{self.path}/{fullname.rpartition('.')[2]}"
            for path, inside in ((f"{stem}/__init__.py", [stem]), (f"{stem}.py", None)):
                if path in code:
                    loader = StagedLoader(fullname, path)
                    return spec_from_file_location(
                        fullname, path, loader=loader, submodule_search_locations=inside
                    )
            spec = super().find_spec(fullname, target)
            if spec is None and stem in folders:  # a portion of a namespace package
                spec = machinery.ModuleSpec(fullname, None)
                spec.submodule_search_locations = [stem]
            return spec

    def make_finder(folder: str) -> StagedFinder:
        if folder not in folders:
            raise ImportError("no staged sources", path=folder)
        return StagedFinder(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (StagedLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, make_finder)
    for folder in folders:
        sys.path_importer_cache[folder] = finder = make_finder(folder)
        finder.find_spec("-")  # lists the folder now, rather than in every worker


def _folders_above(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders
