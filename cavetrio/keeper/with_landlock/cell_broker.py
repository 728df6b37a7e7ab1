"""Routes each referred system call of one cell to the code that answers it."""

from __future__ import annotations

import errno
import os

from .. import arguments
from ..attribute_calls import ATTRIBUTE_CALLS
from ..cell_broker import CellBroker
from .attributes import change_attribute
from .names import NAME_CALLS, change_name
from .opening import OPEN_CALLS, Opener
from .places import Places
from .programs import check_program
from .sockets import Sockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ...linux.sockets import Socket
    from ...wire.blueprint import Blueprint, CellPlan
    from .backend import LandlockBackend

# Calls that act on another process, and the argument that names it. 0 names the caller.
_TARGETS = {
    **dict.fromkeys(("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64"), 0),
    **dict.fromkeys(("sched_setaffinity", "sched_setparam", "sched_setscheduler", "sched_setattr"), 0),
    **dict.fromkeys(("setpriority", "ioprio_set"), 1),
}


class LandlockBroker(CellBroker):
    """The broker of a cell that has no namespaces."""

    def __init__(
        self,
        blueprint: Blueprint,
        plan: CellPlan,
        backend: LandlockBackend,
        link: Socket | None,
        proxy_link: Socket | None,
        admit: Callable[[Notification], None],
    ) -> None:
        super().__init__(plan, link, proxy_link)
        self.backend = backend
        self._admit = admit
        # The template's Landlock layer is as wide as all its workers' together, so nothing is left to it.
        self._places = Places(
            backend, trusts_landlock=link is not None, landlock_can_move=blueprint["landlock_abi"] > 1
        )
        self._opener = Opener(blueprint, self, self._places)
        self._sockets = Sockets(self, self._places)
        backend.on_renewal = self._forget

    def _forget(self) -> None:
        self._opener.forget()
        self._sockets.forget()

    def is_alone(self, call: Notification) -> bool:
        return len(self.backend.processes()) == 1

    def connect(self, call: Notification) -> None:
        self._sockets.connect(call)

    def broker(self, call: Notification, name: str) -> None:
        with self.backend.brokering:
            self._route(call, name)

    def _route(self, call: Notification, name: str) -> None:
        if name in OPEN_CALLS:
            self._opener.open(call, name)
        elif name in NAME_CALLS:
            change_name(self._places, call, name)
        elif name in ATTRIBUTE_CALLS:
            change_attribute(self._places, call, name)
        elif name in ("execve", "execveat"):
            if self.link:  # the template starts only its interpreter
                check_program(self._places, self.guard, call, name)
            call.proceed()
        elif name in ("socket", "bind", "listen"):
            getattr(self._sockets, "make" if name == "socket" else name)(call)
        elif name == "mq_notify" and self.link is None:
            self._admit(call)
            call.answer()
        elif name in ("setsid", "setpgid") and not self.backend.tree.is_dying:
            call.proceed()
        elif name in _TARGETS:
            self._check_target(call, name)
            call.proceed()  # a number, unlike a path, cannot change after we have looked
        else:
            call.answer(errno.EPERM)

    def _check_target(self, call: Notification, name: str) -> None:
        target = arguments.integer(call, _TARGETS[name])
        tree = self.backend.tree
        if name == "kill" and target < -1:  # a group lies within one session, and so within one call
            is_own = any(_group_of(pid) == -target for pid in tree.processes())
        else:
            is_own = not target or target in tree
        if not is_own:
            raise OSError(errno.ESRCH, "no such process in this call")


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return 0
