"""Works out the root, and where the entry stands in it."""

from __future__ import annotations

import os

from ..errors import PolicyError
from ..linux.pathnames import is_beneath
from .files import StagedFiles


def is_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))


def entry_file(entry: str) -> str:
    """The file that importing the entry runs."""
    file = os.path.join(entry, "__init__.py") if os.path.isdir(entry) else entry
    if os.path.isfile(file):
        return file
    if os.path.isdir(entry):
        problem, hint = "is a folder with no __init__.py", "Name the file that holds the tools."
    elif os.path.exists(entry):
        problem, hint = "is not a regular file", "Name a Python file or a package's folder."
    else:
        problem, hint = "does not exist", "A relative path starts at the current directory."
        if os.path.isfile(f"{entry}.py"):
            hint = f"Did you mean {entry + '.py'!r}?"
    raise PolicyError("cave_sandbox_entry_missing", f"the entry {entry!r} {problem}", hint)


def default_root(entry: str) -> str:
    """The folder that holds the entry or, inside a package, the outermost package's folder."""
    folder = os.path.realpath(os.path.dirname(entry))
    while is_package(folder) and folder != "/" and is_package(os.path.dirname(folder)):
        folder = os.path.dirname(folder)
    return folder


def place_entry(file: str, files: StagedFiles) -> str:
    """The path at which workers see the entry."""
    real = os.path.realpath(file)
    if not any(is_beneath(real, root) for root in files.roots):
        raise PolicyError(
            "cave_tool_sandbox_entry_escapes_root",
            f"the entry {file!r} resolves to {real!r}, outside {', '.join(map(repr, files.roots))}",
            "Name the real file, choose a root that holds it, or add its folder to sources.roots.",
        )
    shown = os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
    return shown if any(is_beneath(shown, root) for root in files.roots) else real


def outermost_package(file: str, levels: int, roots: list[str]) -> str | None:
    """The folder of the entry's top-level package. `levels` is how far its relative imports climb."""
    top = None
    folder = os.path.dirname(file)
    while folder != "/" and any(is_beneath(folder, root) for root in roots):
        if levels <= 0 and not is_package(folder):
            break
        top, folder, levels = folder, os.path.dirname(folder), levels - 1
    return top
