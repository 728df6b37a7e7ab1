"""Stand-ins for the parts that load on Linux alone, so that a portable program can import them anywhere."""

from __future__ import annotations

import sys
from typing import NoReturn

from .errors import IsolationError


def refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise IsolationError(
        "cave_sandbox_os_network_isolation_unavailable",
        f"a sandbox needs Linux's Landlock and seccomp, and this host runs {sys.platform}",
        "Run on Linux: in a virtual machine, in a container, or on Windows in WSL 2.",
    )


def stand_in(name: str) -> type:
    """It serves in annotations and `isinstance`, and refuses when it is called."""
    return type(name, (), {"__new__": refuse, "__module__": "cavetrio"})
