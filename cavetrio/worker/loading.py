"""Loads the libraries into the template, and gives each worker random state of its own."""

from __future__ import annotations

import gc
import marshal
import sys
import warnings
from importlib import import_module, machinery
from types import CodeType
from typing import TYPE_CHECKING, Any

from ..wire import codec
from ..wire.objects import loaded_class
from .failures import describe_failure

if TYPE_CHECKING:
    from ..wire.blueprint import Program


class Libraries:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.entry = program["entry"]
        self._generators: list[Any] = []

    def load(self) -> bytes | None:
        """Returns a report if a module of `sources.preload` fails."""
        program = self._program
        for name in program["libraries"]:
            try:
                import_module(name)
            except BaseException:
                continue  # the user's own import will raise it again, where it may be expected
        _serve_compiled_sources(program.pop("code"))  # type: ignore[misc]
        sys.path[:0] = program["import_paths"]
        for name in [name for name in sys.modules if name.partition(".")[0] in program["shadowed"]]:
            del sys.modules[name]
        for name in program["preload"]:
            try:
                import_module(name)
            except BaseException as error:
                return codec.encode(describe_failure("import_failed", error))
        # Libraries leave idle threads, and a worker that is forked beside them works all the same.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="cavetrio[.]worker[.]")
        self._generators = _find_generators()
        return None

    def reseed(self) -> None:
        """A generator that was made before the fork would give every call the same numbers."""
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
    for each in gc.get_objects():
        if issubclass(type(each), kinds) and each is not reseeded_by_fork:
            generators.append(each)
        elif issubclass(type(each), legacy) and each.get_state(legacy=False)["has_gauss"]:
            each.standard_normal()  # it draws them in pairs, and the spare one would outlast a new seed
    return generators


def _serve_compiled_sources(compiled: dict[str, bytes]) -> None:
    """Imports use the code that was staged, even where a grant shows a file that has changed since."""
    code: dict[str, CodeType] = {path: marshal.loads(data) for path, data in compiled.items()}

    class StagedLoader(machinery.SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType | None:
            return code.get(self.path) or super().get_code(fullname)

    hook = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (StagedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_hooks.insert(0, hook)
    for folder in {path.rpartition("/")[0] for path in code}:
        sys.path_importer_cache[folder] = finder = hook(folder)
        finder.find_spec("__init__")  # lists the folder now, rather than in every worker
