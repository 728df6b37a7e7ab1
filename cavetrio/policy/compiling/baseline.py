"""The little of the system that every worker sees, whatever its policy says."""

from __future__ import annotations

import functools
import glob
import os

from ...wire import layout

# Not /usr as a whole: containers keep the project in /usr/src, and programs their settings in /usr/local/etc.
_SOFTWARE = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SYSTEM = (
    *(f"{prefix}/{folder}" for prefix in ("", "/usr", "/usr/local") for folder in _SOFTWARE),
    "/nix/store",
    "/etc/alternatives",  # where links such as cc and java lead
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/timezone",
    "/etc/os-release",
    "/etc/debian_version",
    "/etc/mime.types",
    "/etc/protocols",
    "/etc/services",
    "/etc/fonts",
    "/etc/terminfo",
    "/etc/matplotlibrc",
    "/etc/papersize",
    "/etc/ssl/certs",  # not /etc/ssl, which holds private keys
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/openssl.cnf",
    "/etc/ca-certificates",
    "/etc/crypto-policies",
    "/sys/devices/system/cpu",  # numerical libraries size their thread pools from it
    # And from these, in a container with a share of the processors.
    "/sys/fs/cgroup/cpu.max",
    "/sys/fs/cgroup/cpu/cpu.cfs_quota_us",
    "/sys/fs/cgroup/cpu/cpu.cfs_period_us",
)
# Distributions move these runtimes' own files to /etc, and link to them.
_RUNTIMES = ("/etc/java*", "/etc/python3*", "/etc/perl", "/etc/R", "/etc/ImageMagick-*")

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
}
MOUNT_POINTS = ("/proc", "/dev/pts", layout.SCRATCH, *layout.SHARED_FOLDERS)
SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
USER = "sandbox"


@functools.cache
def system_paths() -> tuple[str, ...]:
    found = (path for pattern in _RUNTIMES for path in sorted(glob.glob(pattern)))
    return tuple(path for path in (*_SYSTEM, *found) if os.path.exists(path))


def environment(search_path: tuple[str, ...]) -> dict[str, str]:
    return {
        "PATH": ":".join(search_path),
        "HOME": layout.HOME,
        "TMPDIR": layout.TEMPORARY,
        "LC_CTYPE": "C.UTF-8",  # with LANG, each program would load eleven more files, to no effect
        "USER": USER,
        "LOGNAME": USER,
        "SHELL": "/bin/sh",
        "GIT_CONFIG_SYSTEM": "/etc/gitconfig",
        "TAR_OPTIONS": "--no-same-owner",  # as root, tar would try, and a worker has no capability for it
        # Their checks for a newer version would show among every call's denials.
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    }
