"""The keeper as pid 1 above the template and the cells. When it exits, the kernel kills them all."""

from __future__ import annotations

import _socket
import _thread
import gc
import os

from ...linux import capabilities, namespaces, prctl, processes
from ...linux.landlock import DEVICE, WRITE
from ...linux.processes import open_pidfd
from ...linux.sockets import Socket, packet_pair
from ...wire import layout, packets
from ...wire.guard_messages import Applied, NewMasks
from .. import size_notes
from ..cell import Cell
from ..guard_link import GuardLink
from ..level import binds_of, fork, fork_keeper, run_and_exit
from ..rights import make_ruleset, to_start_the_template
from . import root
from .backend import NamespaceBackend, prepare_network
from .cell_broker import NamespaceBroker
from .masks import MaskMounts
from .scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint, Masks, View
    from ...wire.keeper_messages import OpenCell
    from ..cell_broker import CellBroker
    from ..level import CellDescriptors
    from ..protocols import IsolationLevel

_OWN = (
    namespaces.PID
    | namespaces.MOUNT
    | namespaces.NETWORK
    | namespaces.IPC
    | namespaces.UTS
    | namespaces.CGROUP
)


def run(
    blueprint: Blueprint, view: View, lifeline: Socket, control: int, serve: Callable[[IsolationLevel], None]
) -> None:
    """Start the keeper in a user namespace.

    All of a sandbox's keepers share that namespace, so that their cells can share a network.
    """
    namespaces.unshare(_OWN)
    _socket.sethostname(layout.HOST_NAME)
    # Only a child can be in the new pid namespace. This process stays so that the host can wait for it.
    fork_keeper(lifeline, control, lambda: serve(_Namespaces(blueprint, view)))


class _Namespaces:
    """The `IsolationLevel` that runs each cell as pid 1 of its own namespaces."""

    def __init__(self, blueprint: Blueprint, view: View) -> None:
        prctl.die_with_parent()
        root.build_base_root(blueprint)
        prepare_network()  # as each cell will: a host that refuses it must be found out now
        self.watched: dict[int, Callable[[], None]] = {}
        self.shortcuts: dict[str, Callable[[Notification], bool]] = {}
        self._blueprint = blueprint
        self._templates_view = view
        self._own_pids = namespaces.open_own("pid")
        self._brokers: dict[str, CellBroker] = {}  # by the name of the cell's pid namespace
        self._templates_broker = NamespaceBroker(blueprint["templates_plan"], None, None)

    def prepare_template(self) -> tuple[int, dict[str, str]]:
        blueprint, view = self._blueprint, self._templates_view
        root.enter_view(blueprint, view, {})
        masks = view["masks"]
        mounts = MaskMounts(binds_of(blueprint, view)) if masks["hidden"] or masks["read_only"] else None
        Scratch(blueprint["templates_plan"]["disk"], root.private_folders(blueprint, view))
        os.chdir(layout.WORKSPACE)
        # Workers inherit this layer, and only a rule on the root can cover the mounts of cells yet to be
        # made. So its mounts decide which files it reaches, and this adds what it may start and inspect.
        start = to_start_the_template(blueprint)
        ruleset = make_ruleset(blueprint, [("/", WRITE | DEVICE)], plain=start)
        if mounts and not mounts.apply(masks):
            raise FileNotFoundError("a guarded path's folder has moved")
        # What it takes to put a worker in a cell, and the worker drops them at once.
        capabilities.keep_across_exec(capabilities.SYS_ADMIN, capabilities.SYS_CHROOT)
        return ruleset, {}

    def adopt_template(self, pid: int) -> None:
        """Do nothing: the template is in our pid namespace, and so dies with us."""

    def broker_of(self, call: Notification) -> CellBroker:
        return self._brokers.get(os.readlink(f"/proc/{call.thread}/ns/pid"), self._templates_broker)

    def start_cell(self, order: OpenCell, links: CellDescriptors) -> int:
        link, shared, view = links.link, links.shared, order.view
        # Only a process in the cell's namespace can mount there, so the masks are passed on to its pid 1.
        near, far = packet_pair() if links.guard else (None, None)
        notes = size_notes.open_pipe() if links.guard else ()

        def run_cell() -> None:
            gc.freeze()  # collecting one of the keeper's sockets would close whatever has its number by then
            processes.close_all_but(link.fileno(), *shared, *([far.fileno()] if far else []), *notes[:1])
            backend = NamespaceBackend(self._blueprint, order, shared)
            if far:
                _thread.start_new_thread(run_and_exit, (link, lambda: _mount_masks(far, backend)))
            Cell(backend, self._blueprint, order, link, notes[0] if notes else None).serve()

        def bury_cell() -> None:
            del self._brokers[namespace]  # before its number is free for another
            os.waitpid(pid, 0)
            if broker.guard:
                broker.guard.close()
            link.close()
            links.proxy_link.close()
            packets.close_all([handle, *notes])

        namespaces.unshare(namespaces.PID)
        pid = fork(link, run_cell)
        namespace = os.readlink("/proc/self/ns/pid_for_children")
        namespaces.join(self._own_pids)
        packets.close_all(shared)
        self._brokers[namespace] = broker = NamespaceBroker(order.plan, link, links.proxy_link)
        if links.guard and near and far and notes:
            far.close()
            broker.guard = GuardLink(
                links.guard, link, self._blueprint, view, lambda masks: _pass_on(near, masks), notes[1]
            )
        handle = open_pidfd(pid)
        self.watched[handle] = bury_cell
        return handle


def _pass_on(cell: Socket, masks: Masks) -> bool:
    packets.send(cell, NewMasks(0, masks))
    return packets.expect(cell, Applied)[0].has_landed


def _mount_masks(keeper: Socket, backend: NamespaceBackend) -> None:
    while True:
        order, _ = packets.expect(keeper, NewMasks)
        packets.send(keeper, Applied(order.number, backend.apply_masks(order.masks)))
