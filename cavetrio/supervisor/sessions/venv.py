"""Describes the virtual environment into which a session's installers write.

It is a real one, so that pip and uv need no settings, which would also reach those that a session makes.
"""

from __future__ import annotations

import os
import shlex
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from ...policy.compiling.plan import Interpreter, Plan
from ...policy.installed.parts import listing

if TYPE_CHECKING:
    from ...wire.venv import Venv

_NAME = ".session-venv"
_LONGEST_HEAD = 512
_VERSIONS = ("3", f"3.{sys.version_info.minor}")
_PIP = '#!/bin/sh\nexec "${0%/*}/python" -P -m pip "$@"\n'
# A script's own first line names the host's interpreter, which does not see what the session has installed.
_HOST_SCRIPT = '#!/bin/sh\nexec "${{0%/*}}/python" {folder}/"${{0##*/}}" "$@"\n'
_PIP_ON_DEMAND = """\
# The host has no pip, so the first use installs the one that comes with Python.
import os, subprocess, sys

if __name__ != "__main__":
    raise ModuleNotFoundError("No module named 'pip'", name="pip")
if subprocess.run([sys.executable, "-I", "-m", "ensurepip"], stdout=subprocess.DEVNULL).returncode:
    sys.exit("cavetrio: there is no pip. Install it, or Python's ensurepip, in the host's environment.")
os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
"""


def describe_venv(home: str, plan: Plan) -> Venv:
    """The environment in the session's own `home` folder, for the part that runs under `plan`."""
    # A list of programs names files of the host's, and nothing in a session's folders can be on it.
    starts_programs = plan.rules.subprocesses is True
    return _contents(plan.interpreter) | {
        "folder": f"{home}/{_NAME}",
        "starts_programs": starts_programs,
        "leads_path": starts_programs and "PATH" not in dict(plan.rules.env),
    }


@cache
def _contents(interpreter: Interpreter) -> Venv:
    base = getattr(sys, "_base_executable", interpreter.executable)
    site = sysconfig.get_path("purelib", "venv", {"base": "/"}).lstrip("/")
    standard = (os.path.basename(sysconfig.get_path("stdlib")), "lib-dynload")
    libraries = [path for path in interpreter.library_paths if os.path.basename(path) not in standard]
    has_pip = any(os.path.isdir(f"{path}/pip") for path in libraries)
    settings = {
        "home": os.path.dirname(base),
        "include-system-site-packages": "false",
        "version": ".".join(map(str, sys.version_info[:3])),
    }
    texts = {
        "pyvenv.cfg": "".join(f"{name} = {value}\n" for name, value in settings.items()),
        # These files are read in order of name, and the session's own editable installs must come first.
        f"{site}/~host.pth": _path_file(libraries) + ("" if has_pip else "../../../on-demand\n"),
        "bin/pip": _PIP,
        **({} if has_pip else {"on-demand/pip.py": _PIP_ON_DEMAND}),
    }
    hard_links = {f"bin/pip{version}": "bin/pip" for version in _VERSIONS}
    folder = sysconfig.get_path("scripts")
    scripts = [f"bin/{name}" for name in listing(folder) if _is_script_of(f"{folder}/{name}", interpreter)]
    if scripts := [name for name in scripts if name not in texts and name not in hard_links]:
        texts[scripts[0]] = _HOST_SCRIPT.format(folder=shlex.quote(folder))
        hard_links |= dict.fromkeys(scripts[1:], scripts[0])
    symlinks = {f"bin/python{version}": base for version in ("", *_VERSIONS)}
    return {
        "folder": "",
        "site": site,
        "files": {name: os.fsencode(text) for name, text in texts.items()},
        "symlinks": symlinks | ({} if sys.platlibdir == "lib" else {sys.platlibdir: "lib"}),
        "hard_links": hard_links,
        "libraries": libraries,
        "starts_programs": False,
        "leads_path": False,
    }


def _path_file(libraries: list[str]) -> str:
    """A .pth file for the host's libraries. pip keeps them out of a build only if each has a plain line."""
    sites = [path for path in libraries if path.endswith(("/site-packages", "/dist-packages"))]
    lines = [*libraries, *(f"import site; site.addsitedir({path!a})" for path in sites)]
    if os.path.isdir(shared := f"{sys.prefix}/share/jupyter"):  # its templates are looked for in sys.prefix
        lines.append(f"import os; os.environ.setdefault('JUPYTER_PATH', {shared!a})")
    return "".join(line + "\n" for line in lines)


def _is_script_of(path: str, interpreter: Interpreter) -> bool:
    """Whether this program is run by the host's Python. After `#!/bin/sh`, its second line says so."""
    python = os.fsencode(os.path.dirname(interpreter.executable) + "/python")
    with suppress(OSError):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            with open(path, "rb", buffering=0) as file:
                first, _, rest = file.read(_LONGEST_HEAD).partition(b"\n")
            is_relayed = rest.startswith(b"'''exec' ") and python in rest.partition(b"\n")[0]
            return first.startswith(b"#!" + python) or is_relayed
    return False
