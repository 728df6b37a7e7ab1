"""What this host's kernel offers, and what to change where that is not enough."""

from __future__ import annotations

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import attrs

_FIRST_KERNEL = (5, 13)
_TRY_NAMESPACES = """
import sys
sys.path.append(sys.argv[1])
from cavetrio.linux import namespaces
namespaces.enter_user_namespace()
namespaces.unshare(namespaces.MOUNT | namespaces.NETWORK | namespaces.PID)
"""
_OTHER_LEVEL = "Leave `isolation` at auto and $CAVETRIO_ISOLATION unset, to get the landlock level."


@attrs.frozen
class Features:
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
    from ...linux import landlock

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
    """Tried in a child. No one setting tells: Ubuntu lets the namespace be made, and refuses its set-up."""
    from ...policy.blueprints import PACKAGE_PARENT

    command = [sys.executable, "-IS", "-c", _TRY_NAMESPACES, PACKAGE_PARENT]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False


def host_fix(features: Features, isolation: str) -> str:
    """What keeps every worker from starting, if the features show it."""
    if features.system != "linux":
        return "Run on Linux: in a virtual machine, in a container, or on Windows in WSL 2."
    fixes = []
    if not features.landlock_abi:
        fixes.append(_landlock_fix(features))
    if not features.libseccomp:
        fixes.append("Install libseccomp 2.5 or later: `apt install libseccomp2`, `dnf install libseccomp`.")
    asked = os.environ.get("CAVETRIO_ISOLATION") if isolation == "auto" else isolation
    if asked == "namespaces" and (reason := why_no_namespaces(features)):
        fixes.append(f"{reason} {_OTHER_LEVEL}")
    return "\n".join(fixes)


def _landlock_fix(features: Features) -> str:
    numbers = features.kernel.replace("-", ".").split(".")[:2]
    if tuple(int(each) for each in numbers if each.isdigit()) < _FIRST_KERNEL:
        return "Landlock needs Linux 5.13 or later. Upgrade the kernel; under gVisor, use another runtime."
    enable = "add `landlock` to the kernel's `lsm=` boot option, on a kernel with CONFIG_SECURITY_LANDLOCK"
    if features.inherited_seccomp_filter:
        return (
            "Allow the three landlock_* system calls in the container's or service's seccomp profile, "
            f"as a current Docker does by default. If they are allowed, {enable}."
        )
    return f"Landlock is switched off: {enable}."


def why_no_namespaces(features: Features) -> str:
    if features.user_namespaces or features.system != "linux":
        return ""
    if features.container:
        return "The container refuses user namespaces, as Docker does by default. Keep its protection on."
    if features.apparmor_restricts_user_namespaces:
        return (
            "AppArmor restricts user namespaces, as on Ubuntu 24.04. "
            f"A profile with the rule `userns,` for {os.path.realpath(sys.executable)} would allow them."
        )
    if features.inherited_seccomp_filter:
        return "User namespaces are refused, probably by a seccomp filter (systemd's RestrictNamespaces=)."
    return "User namespaces are off: see the sysctls user.max_user_namespaces and unprivileged_userns_clone."


def probe_fix(features: Features, isolation: str, *, was_contained: bool) -> str:
    other = "landlock" if isolation == "namespaces" else "namespaces"
    if other == "landlock" or features.user_namespaces:
        way_out = f"If `cavetrio doctor --isolation {other}` passes, set `isolation: {other}` in the policy."
    else:
        way_out = f"The namespaces level may pass. {why_no_namespaces(features)}"
    cause = (
        "Something that the policy allows did not work: look for refusals in the host's audit log."
        if was_contained
        else "Run no untrusted code at this level, and report the output of `cavetrio doctor --json`."
    )
    return f"{cause} {way_out}"
