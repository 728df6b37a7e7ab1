"""The keeper as pid 1 above the template and the cells. When it exits, the kernel kills them all."""

from __future__ import annotations

import _socket
import os

from ...linux import capabilities, namespaces, prctl, processes
from ...linux.landlock import DEVICE, WRITE
from ...linux.processes import open_pidfd
from ...linux.sockets import Socket
from ...wire import layout, packets
from ..cell import Cell
from ..level import fork, fork_keeper
from ..rights import make_ruleset, to_start_the_template
from . import root
from .scratch import Scratch
from .site import NamespaceSite, prepare_network
from .ward import NamespaceWard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint, View
    from ..level import Level
    from ..ward import Ward

_OWN = (
    namespaces.PID
    | namespaces.MOUNT
    | namespaces.NETWORK
    | namespaces.IPC
    | namespaces.UTS
    | namespaces.CGROUP
)


def run(
    blueprint: Blueprint, view: View, lifeline: Socket, control: int, serve: Callable[[Level], None]
) -> None:
    namespaces.enter_user_namespace()
    namespaces.unshare(_OWN)
    _socket.sethostname(layout.HOST_NAME)
    # Only a child can be in the new pid namespace. This process stays so that the host can wait for it.
    fork_keeper(lifeline, control, lambda: serve(_Namespaces(blueprint, view)))


class _Namespaces:
    def __init__(self, blueprint: Blueprint, view: View) -> None:
        prctl.die_with_parent()
        root.build_skeleton(blueprint)
        prepare_network()  # as each cell will: a host that refuses it must be found out now
        self.watched: dict[int, Callable[[], None]] = {}
        self._blueprint = blueprint
        self._templates_view = view
        self._own_pids = namespaces.open_own("pid")
        self._wards: dict[int, Ward] = {}  # by the inode of the cell's pid namespace
        self._templates_ward = NamespaceWard(blueprint, None, None)

    def prepare_template(self) -> tuple[int, dict[str, str]]:
        blueprint, view = self._blueprint, self._templates_view
        root.enter_view(blueprint, view)
        Scratch(blueprint["limits"]["disk"], root.private_folders(blueprint, view))
        os.chdir(layout.WORKSPACE)
        # What it takes to put a worker in a cell, and the worker drops them at once.
        capabilities.keep_across_exec(capabilities.SYS_ADMIN, capabilities.SYS_CHROOT)
        # Workers inherit this layer, and only a rule on the root can cover the mounts of cells yet to be
        # made. So its mounts decide which files it reaches, and this adds what it may start and inspect.
        start = to_start_the_template(blueprint)
        return make_ruleset(blueprint, [("/", WRITE | DEVICE)], plain=start, hidden=view["hidden"]), {}

    def adopt_template(self, pid: int) -> None:
        """It is in our namespace, so it needs nothing more."""

    def ward_of(self, call: Notification) -> Ward:
        return self._wards.get(os.stat(f"/proc/{call.thread}/ns/pid").st_ino, self._templates_ward)

    def start_cell(self, view: View, link: Socket, gate: Socket, borrowed: int | None) -> int:
        lent = [] if borrowed is None else [borrowed]

        def run_cell() -> None:
            processes.close_all_but(link.fileno(), *lent)
            Cell(NamespaceSite(self._blueprint, view, borrowed), self._blueprint, view, link).serve()

        def bury_cell() -> None:
            del self._wards[namespace]  # before its number is free for another
            os.waitpid(pid, 0)
            link.close()
            gate.close()
            os.close(handle)

        namespaces.unshare(namespaces.PID)
        pid = fork(link, run_cell)
        namespace = os.stat("/proc/self/ns/pid_for_children").st_ino
        namespaces.join(self._own_pids)
        packets.close_all(lent)
        self._wards[namespace] = NamespaceWard(self._blueprint, link, gate)
        handle = open_pidfd(pid)
        self.watched[handle] = bury_cell
        return handle
