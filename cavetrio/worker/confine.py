"""What a new worker does to itself before it runs any of the user's code."""

from __future__ import annotations

import os
import sys

from ..linux import capabilities, landlock, namespaces, processes, seccomp
from ..linux.libc import syscall
from ..wire.frames import CHANNEL


class WorkerConfinement:
    """The steps by which a new worker confines itself.

    It is made in the template once the libraries are loaded. The big seccomp filter is inherited from there.
    """

    def __init__(self, worker_filter: bytes, *, has_namespaces: bool) -> None:
        self._join = namespaces.join if has_namespaces else _register
        self._filter = worker_filter if has_namespaces else b""  # it takes `setns` away again
        listed = map(int, os.listdir("/proc/self/fd"))
        self._of_libraries = [each for each in listed if each > CHANNEL and _is_open(each)]
        self._useless = os.open("/dev/null", os.O_PATH)

    def confine(self, handles: list[int], workspace: str, environment: dict[str, str]) -> None:
        ruleset, channel, stdout, stderr, *cell = handles
        # A signal to a process group would cross pid namespaces, and reach the template and other workers.
        os.setsid()
        # Joining takes capabilities, so it comes before they go.
        for handle in cell:
            self._join(handle)
        os.chdir(workspace)
        capabilities.drop_all()
        landlock.enforce(ruleset)
        if self._filter:
            seccomp.load(self._filter)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.dup2(channel, CHANNEL, inheritable=False)
        # A library's descriptor would be shared by every call. Its number stays taken, so that the library
        # gets an error rather than whichever file the tool opens next.
        for descriptor in self._of_libraries:
            os.dup2(self._useless, descriptor, inheritable=False)
        processes.close_all_but(CHANNEL, *self._of_libraries)
        if environment:
            os.environ.update(environment)
            if tempfile := sys.modules.get("tempfile"):
                tempfile.tempdir = None  # type: ignore[attr-defined]


def _register(token: int) -> None:
    """Join the cell that `token` stands for. The keeper answers this call itself, and marks us."""
    syscall("mq_notify", token, 0)


def _is_open(descriptor: int) -> bool:
    return os.path.lexists(f"/proc/self/fd/{descriptor}")  # the listing had one of its own
