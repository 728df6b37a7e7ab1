"""Where editable installs keep their sources, read from their .pth files and hooks without running them."""

from __future__ import annotations

import ast
import os
from functools import cache
from pathlib import Path

import attrs

from ..policy.installed.parts import listing
from .scan import parse


@attrs.frozen
class Editables:
    """The places where the editable installs of an environment keep their sources."""

    folders: tuple[str, ...]  # added to sys.path
    modules: dict[str, str]  # a dotted name, and its folder or its file without the suffix
    projects: tuple[str, ...]  # where the symlinks of setuptools' strict mode lead


def find_editables(library_paths: tuple[str, ...]) -> Editables:
    return _find(tuple((path, os.stat(path).st_mtime_ns) for path in library_paths if os.path.isdir(path)))


@cache
def _find(libraries: tuple[tuple[str, int], ...]) -> Editables:
    """Read the editable installs of these folders.

    Each comes with its time, so an install misses the cache.
    """
    folders: list[str] = []
    modules: dict[str, str] = {}
    for library, _ in libraries:
        for name in sorted(listing(library)):
            if name.endswith(".pth") and not name.startswith("."):
                lines = map(os.fsdecode, _read(library, name).removeprefix(b"\xef\xbb\xbf").splitlines())
                paths = (line.rstrip() for line in lines if not line.startswith(("#", "import ", "import\t")))
                folders += (os.path.realpath(os.path.join(library, path)) for path in paths if path)
            elif name.startswith(("__editable__", "_editable_impl_")) and name.endswith(".py"):
                modules |= _hooked_modules(_read(library, name))
    installed = {os.path.realpath(library) for library, _ in libraries}
    folders = [
        folder for folder in dict.fromkeys(folders) if folder not in installed and os.path.isdir(folder)
    ]
    link_trees = [Path(folder) for folder in folders if os.path.basename(folder).startswith("__editable__.")]
    return Editables(tuple(folders), modules, tuple(str(tree.parent.parent) for tree in link_trees))


def _read(folder: str, name: str) -> bytes:
    try:
        return Path(folder, name).read_bytes()
    except OSError:  # site skips these too
        return b""


def _hooked_modules(source: bytes) -> dict[str, str]:
    """Read the map of module names to paths from an editable install's import hook.

    setuptools writes `MAPPING = {name: path}`; hatchling and pdm write `F.map_module(name, path)`.
    """
    found: dict[str, str] = {}
    try:
        for statement in parse(source).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id="MAPPING")], value=ast.Dict() as mapping)
                    | ast.AnnAssign(target=ast.Name(id="MAPPING"), value=ast.Dict() as mapping)
                ):
                    found |= ast.literal_eval(mapping)
                case ast.Expr(value=ast.Call(func=ast.Attribute(attr="map_module"), args=[name, path])):
                    found[ast.literal_eval(name)] = ast.literal_eval(path).removesuffix("/__init__.py")
    except (SyntaxError, ValueError):  # a broken hook provides nothing to the host either
        return {}
    return {name: os.path.realpath(path).removesuffix(".py") for name, path in found.items()}
