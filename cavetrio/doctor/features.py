"""What this host's kernel offers."""

from __future__ import annotations

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import attrs

_TRY_NAMESPACES = """
import sys
sys.path.append(sys.argv[1])
from cavetrio.linux import namespaces
namespaces.enter_user_namespace()
namespaces.unshare(namespaces.MOUNT | namespaces.NETWORK | namespaces.PID)
"""


@attrs.frozen
class Features:
    """What a host offers for confinement, and what restricts it."""

    system: str
    kernel: str
    machine: str
    landlock_abi: int = 0  # 0 if there is none
    libseccomp: str | None = None
    user_namespaces: bool = False
    apparmor_restricts_user_namespaces: bool = False
    container: bool = False
    inherited_seccomp_filter: bool = False


def find_features() -> Features:
    anywhere = Features(sys.platform, platform.release(), platform.machine())
    if sys.platform != "linux":
        return anywhere
    from ..linux import landlock

    restriction = _read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
    return attrs.evolve(
        anywhere,
        landlock_abi=landlock.kernel_abi(),
        libseccomp=_libseccomp_version(),
        user_namespaces=_can_make_namespaces(),
        apparmor_restricts_user_namespaces=restriction.strip() == "1",
        container=any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
        or "KUBERNETES_SERVICE_HOST" in os.environ,
        inherited_seccomp_filter="\nSeccomp:\t2" in _read("/proc/self/status"),
    )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _libseccomp_version() -> str | None:
    try:
        version = ctypes.CDLL("libseccomp.so.2").seccomp_version
    except OSError:
        return None
    version.restype = ctypes.POINTER(ctypes.c_uint * 3)
    return ".".join(map(str, version().contents))


def _can_make_namespaces() -> bool:
    """Whether a child process can make and set up the namespaces.

    No one setting tells: Ubuntu lets the namespace be made, and refuses its set-up.
    """
    from ..policy.compiling.blueprints import PACKAGE_PARENT

    command = [sys.executable, "-IS", "-c", _TRY_NAMESPACES, PACKAGE_PARENT]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False
