"""Process attributes: through python-prctl when it is installed, and through libc otherwise."""

from __future__ import annotations

from .libc import syscall

try:
    # The package's own binding takes the kernel's option numbers, so each call is written once.
    from _prctl import prctl as _prctl

    BINDING = "python-prctl"
except ImportError:
    BINDING = "libc"

    def _prctl(option: int, value: int) -> None:
        syscall("prctl", option, value, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL


def set_name(name: str) -> None:
    syscall("prctl", 15, name.encode(), 0, 0, 0)  # PR_SET_NAME


def drop_from_bounding_set(capability: int) -> None:
    _prctl(24, capability)  # PR_CAPBSET_DROP


def set_secure_bits(bits: int) -> None:
    _prctl(28, bits)  # PR_SET_SECUREBITS


def adopt_orphans() -> None:
    _prctl(36, 1)  # PR_SET_CHILD_SUBREAPER


def forbid_new_privileges() -> None:
    _prctl(38, 1)  # PR_SET_NO_NEW_PRIVS


def raise_ambient(capability: int) -> None:
    syscall("prctl", 47, 2, capability, 0, 0)  # PR_CAP_AMBIENT, RAISE: python-prctl has no binding for it
