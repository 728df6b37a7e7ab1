"""What to change on a host that did not pass."""

from __future__ import annotations

import os
import sys

from .features import Features

_FIRST_KERNEL = (5, 13)
_OTHER_LEVEL = "Leave `isolation` at auto and $CAVETRIO_ISOLATION unset, to get the landlock level."


def host_fix(features: Features, isolation: str) -> str:
    """Say how to fix what keeps every worker from starting, if the features show it."""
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
