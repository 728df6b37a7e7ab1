"""What a worker must read to run the host's interpreter and its installed libraries, and no more."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache

from ..linux.pathnames import is_beneath
from ..policy.compiling.plan import Interpreter
from ..policy.installed.parts import expand, listing
from ..policy.installed.toolchains import CONDA_PARTS

_PROJECT_MARKS = frozenset({".git", ".hg", ".env", "pyproject.toml", "setup.py", "setup.cfg", "pyvenv.cfg"})
_PYTHONS_OWN = re.compile(r"python(3[.\dt]*)?|lib.+\.so[.\d]*")
_SITE_NAMES = ("site-packages", "dist-packages")


@cache
def find_interpreter() -> Interpreter:
    environment = sys.prefix if sys.prefix != sys.base_prefix else None
    paths = dict.fromkeys(os.path.abspath(path) for path in sys.path if isinstance(path, str) and path)
    library_paths = tuple(path for path in paths if os.path.exists(path) and _holds_libraries(path))
    wanted = [
        sys.executable,
        getattr(sys, "_base_executable", sys.executable),
        *library_paths,
        os.path.dirname(os.path.dirname(os.path.abspath(__file__))),
    ]
    for prefix in dict.fromkeys((sys.prefix, sys.base_prefix, sys.base_exec_prefix)):
        wanted += _parts_of(prefix)
    read = tuple(path for path in dict.fromkeys(map(os.path.abspath, wanted)) if os.path.exists(path))
    # A path such as ../env/bin/python would lead through a folder that workers do not see.
    return Interpreter(os.path.abspath(sys.executable), library_paths, read, environment)


def _standard_library() -> list[str]:
    version = f"{sys.version_info.major}{sys.version_info.minor}"
    folder = sysconfig.get_path("stdlib")
    compiled = os.path.join(sys.base_exec_prefix, sys.platlibdir, os.path.basename(folder), "lib-dynload")
    return [folder, compiled, os.path.join(os.path.dirname(folder), f"python{version}.zip")]


def _holds_libraries(path: str) -> bool:
    if path in _standard_library() or os.path.basename(path) in (*_SITE_NAMES, "lib-dynload"):
        return True
    if path in site.getsitepackages():
        return True
    if os.path.basename(os.path.dirname(path)) in _SITE_NAMES:  # an egg, or a folder that a .pth file adds
        return True
    # `pip install --target` leaves .dist-info folders. An editable project has at most an .egg-info.
    return any(name.endswith(".dist-info") for name in listing(path)) and not _may_be_private(path)


def _may_be_private(folder: str) -> bool:
    """Whether `folder` looks like a project or a home, or holds the host's script or working directory."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = [os.path.expanduser("~"), os.path.expanduser("~/.local"), os.curdir]
    real = os.path.realpath(folder)
    if script and not any(f"/{name}/" in script for name in _SITE_NAMES):
        own.append(os.path.dirname(os.path.realpath(script)))
    return any(is_beneath(os.path.realpath(path), real) for path in own) or not _PROJECT_MARKS.isdisjoint(
        listing(folder)
    )


def _parts_of(prefix: str) -> Iterator[str]:
    """The parts of a prefix that belong to Python. Never the prefix itself."""
    yield os.path.join(prefix, "pyvenv.cfg")
    names = set(listing(prefix))
    if _is_dedicated(prefix, names):
        parts = CONDA_PARTS if "conda-meta" in names else ("bin", "lib", "lib64", "include", "share")
        yield from (path for part in parts for path in expand(prefix, part))
        return
    # `python -m venv .` or `--prefix ~/.local`: lib, bin and share also hold the user's own things.
    for folder in dict.fromkeys(("lib", sys.platlibdir, "bin", "include")):
        for name in listing(os.path.join(prefix, folder)):
            if _PYTHONS_OWN.fullmatch(name):
                yield os.path.join(prefix, folder, name)


def _is_dedicated(prefix: str, names: set[str]) -> bool:
    """Whether the prefix was made for this Python alone, rather than shared with a project or a home."""
    real = os.path.realpath(prefix)
    homes = (os.path.realpath(os.path.expanduser(home)) for home in ("~", "~/.local"))
    if any(is_beneath(home, real) for home in homes) or names & (_PROJECT_MARKS - {"pyvenv.cfg"}):
        return False
    return not any(name.endswith(".py") for name in names) and real != os.path.realpath(os.curdir)
