"""The hardware and the versions, as this machine reports them."""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from cavetrio import open_sandbox_sync

from .model import NODE_MODULES

_PACKAGES = "cavetrio", "trio", "pandas", "mcp", "nono-py", "sandlock", "pydantic-monty", "ipykernel"
_PROGRAMS = {"bubblewrap": ["bwrap", "--version"], "tinyproxy": ["tinyproxy", "-v"], "Node": ["node", "-v"]}


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    with open_sandbox_sync() as box:
        level = box.isolation
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed processor'} "
        f"({platform.machine()}), {memory:.0f} GiB, Linux {platform.release().partition('-')[0]}, "
        f"Python {platform.python_version()}, as {'an ordinary user' if os.geteuid() else 'root'}. "
        f"The default level here is `{level}`. The load average at the start was {os.getloadavg()[0]:.1f}."
    )


def versions() -> str:
    names = (*_PACKAGES, *_PROGRAMS, "sandbox-runtime")
    return f"Versions: {', '.join(f'{name} {_version(name)}' for name in names)}."


def _version(name: str) -> str:
    try:
        if name in _PACKAGES:
            return metadata.version(name)
        if name in _PROGRAMS:
            return subprocess.check_output(_PROGRAMS[name], text=True).split()[-1].removeprefix("v")
        return json.loads((NODE_MODULES / f"@anthropic-ai/{name}/package.json").read_text())["version"]
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return "(not installed)"
