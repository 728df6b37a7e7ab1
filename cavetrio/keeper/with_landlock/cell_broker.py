"""Routes each referred system call of one cell to the code that answers it."""

from __future__ import annotations

import errno
import os
from functools import partial

from .. import arguments
from ..attribute_calls import ATTRIBUTE_CALLS
from ..cell_broker import CellBroker
from . import interfaces
from .attributes import change_attribute
from .lookups import LOOKUP_CALLS, look_up, name_working_folder
from .names import NAME_CALLS, change_name
from .opening import OPEN_CALLS, Opener
from .places import Places
from .programs import start_program
from .shortcuts import Shortcuts
from .signals import set_child_handler
from .sockets import Sockets
from .tracing import Tracer
from .watches import Watches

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
        places, self._tracer = self._places, Tracer(self)
        shortcuts = Shortcuts(places)
        self._opener = Opener(self, places, shortcuts, self._tracer)
        self._sockets = sockets = Sockets(self, places)
        self._watches = Watches(places)
        self._handlers: dict[str, Callable[[Notification, str], None]] = {
            **dict.fromkeys(OPEN_CALLS, self._opener.open),
            **dict.fromkeys(LOOKUP_CALLS, partial(look_up, places, self._tracer)),
            **dict.fromkeys(NAME_CALLS, partial(change_name, places, shortcuts.change_name)),
            **dict.fromkeys(ATTRIBUTE_CALLS, partial(change_attribute, places)),
            **dict.fromkeys(("execve", "execveat"), self._start_program),
            **dict.fromkeys(("inotify_init", "inotify_init1"), self._watches.make),
            **dict.fromkeys(("setsid", "setpgid"), self._make_group),
            **dict.fromkeys(_TARGETS, self._act_on_process),
            **sockets.handlers,
            "getcwd": lambda call, _: name_working_folder(places, call),
            "inotify_add_watch": self._watches.add,
            "ioctl": self._control,
            "mq_notify": self._join,
            "rt_sigaction": set_child_handler,
            "umask": self._set_umask,
        }
        backend.on_renewal = self._forget

    def _forget(self) -> None:
        for holder in (self._opener, self._sockets, self._watches, self._places):
            holder.forget()

    def is_alone(self, call: Notification) -> bool:
        return len(self.backend.processes()) == 1

    def connect(self, call: Notification) -> None:
        self._sockets.connect(call)

    def broker(self, call: Notification, name: str) -> None:
        if call.thread in self._tracer.expected:
            self._tracer.expected.discard(call.thread)
            return call.proceed()
        with self.backend.brokering:
            return self._handlers[name](call, name)

    def _start_program(self, call: Notification, name: str) -> None:
        self._places.forget_umask()  # a new process may have the id of one that has ended
        if self.link:
            start_program(self._places, self._tracer, self.guard, call, name)
        else:
            call.proceed()  # the template starts only its interpreter

    def _set_umask(self, call: Notification, name: str) -> None:
        self._places.forget_umask()
        call.proceed()

    def _control(self, call: Notification, name: str) -> None:
        """Answer an `ioctl`: one about the network's interfaces, or one that the filter refuses."""
        if call.arguments[1] & 0xFFFF_FFFF in interfaces.REQUESTS:
            return interfaces.answer_ioctl(call)
        self.report(call, "syscall", name)
        return call.answer(errno.ENOTTY)

    def _join(self, call: Notification, name: str) -> None:
        if self.link is None:
            self._admit(call)
        call.answer(errno.EPERM if self.link else 0)

    def _make_group(self, call: Notification, name: str) -> None:
        call.answer(errno.EPERM) if self.backend.tree.is_dying else call.proceed()

    def _act_on_process(self, call: Notification, name: str) -> None:
        self._check_target(call, name)
        call.proceed()  # a number, unlike a path, cannot change after we have looked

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
