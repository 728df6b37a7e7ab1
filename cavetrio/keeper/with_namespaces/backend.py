"""A cell's namespaces, seen from its pid 1."""

from __future__ import annotations

import _socket
import _thread
import os

from ...linux import namespaces, network, processes
from ...linux.landlock import DEVICE, READ, READ_FOLDER, WRITE
from ...linux.pathnames import nearest
from ...linux.processes import open_pidfd
from ...linux.sockets import Socket
from ...wire import layout
from ..base_root import files_of_cell
from ..level import binds_of
from ..rights import RIGHTS, make_ruleset
from . import root, scratch
from .masks import MaskMounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from resource import struct_rusage

    from ...wire.blueprint import Blueprint, Masks
    from ...wire.keeper_messages import OpenCell

_RESERVED_PIDS = 300
_PER_NAMESPACE_PID_MAX = (6, 14)


class NamespaceBackend:
    """The `CellBackend` of the `namespaces` level, which runs as the cell's pid 1."""

    workspace = layout.WORKSPACE

    def __init__(self, blueprint: Blueprint, order: OpenCell, shared: list[int]) -> None:
        """`shared` is what another cell's `share` returned, or empty."""
        _check_own_namespace()
        plan, view = order.plan, order.view
        self._is_guest = bool(shared)
        shared_scratch, shared_network = shared or (None, None)
        self._blueprint = blueprint
        self._binds = binds_of(blueprint, view)
        self.environment: dict[str, str] = {}
        namespaces.unshare(namespaces.IPC)
        if shared_network is None:
            namespaces.unshare(namespaces.NETWORK)
            prepare_network()
        else:
            namespaces.join(shared_network)
        _tune_pid_namespace(plan["processes"] + plan["threads"])
        root.enter_view(blueprint, view, files_of_cell(blueprint, plan))
        self._masks, self._masking = view["masks"], _thread.allocate_lock()
        self._mounts = MaskMounts(self._binds) if order.is_guarded else None
        private = root.private_folders(blueprint, view)
        self._scratch = scratch.Scratch(plan["scratch"], private, shared_scratch)
        self._is_shown_in_scratch = any(nearest(path, private) for path in self._binds)
        if self._mounts:
            self._mounts.apply(self._masks)  # no worker starts until the guard has heard that all have landed
        writable = (path for path, mode in self._binds.items() if mode == "write")
        self.host_folders = list(filter(os.path.exists, writable))  # a hidden folder may cover one

    def loopback_address(self) -> None:
        return None

    def share(self) -> list[int]:
        return [self._scratch.share(), namespaces.open_own("net")]

    def apply_masks(self, masks: Masks) -> bool:
        """Put masks in force, from another thread. False if some path's folder has moved."""
        assert self._mounts
        with self._masking:
            self._masks = masks
            return self._mounts.apply(masks)

    def renew(self) -> bool:
        with self._masking:
            is_new = self._scratch.renew()
            if is_new and self._mounts and self._is_shown_in_scratch:
                self._mounts.forget()
                if not (self._mounts.apply(self._masks) and self._masks["complete"]):
                    raise FileNotFoundError("folders moved while the masks were mounted again")
        return is_new

    def handles(self) -> list[int]:
        # Pid 1 is the last of its namespace to go.
        handles = [open_pidfd(1), *map(namespaces.open_own, ("pid", "mnt", "net", "ipc"))]
        if self._is_guest:
            return handles
        name_server = Socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        name_server.bind(("127.0.0.1", 53))
        return [*handles, name_server.detach()]

    def ruleset(self) -> tuple[int, list[tuple[str, int]]]:
        rules = [(path, RIGHTS[mode]) for path, mode in self._binds.items()]
        rules += [(path, READ) for path in (*self._blueprint["readable"], "/proc", "/sys/fs/cgroup")]
        rules += [(path, WRITE) for path in scratch.FOLDERS]
        # Test runners and bundlers list their folder's ancestors, which hold only what the view shows.
        plain = [("/", READ_FOLDER), ("/dev/pts", DEVICE)]
        return make_ruleset(self._blueprint, rules, plain=plain), []

    def disk_usage(self, *, exactly: bool) -> tuple[int, bool]:
        return self._scratch.usage()

    def processes(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def reap(self) -> list[tuple[int, int, struct_rusage]]:
        ended = []
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                ended.append(child)
        except ChildProcessError:
            pass
        return ended

    def kill(self, *, but: Collection[int] = ()) -> None:
        """Kill the cell's processes, and wait until they have gone.

        No fork succeeds while a signal is pending, so none slips through.
        """
        _check_own_namespace()
        if not processes.send_signal(-1, processes.SIGSTOP if but else processes.SIGKILL):
            return
        gone = set(but)
        while left := [pid for pid in self.processes() if pid not in gone]:
            for pid in left if but else ():
                processes.send_signal(pid, processes.SIGKILL)
            for pid in left:
                processes.wait_for_exit(pid)
            gone.update(left)


def _check_own_namespace() -> None:
    if os.getpid() != 1:
        raise RuntimeError("only pid 1 of a cell's own namespace may signal every process")


def prepare_network() -> None:
    """Set up a network namespace that we have made."""
    network.raise_loopback()
    # Otherwise one call's closed connections would hold their ports against the next.
    namespaces.write_setting("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")


def _tune_pid_namespace(most_tasks: int) -> None:
    # Libraries (OpenSSL, tempfile) notice a fork by its pid, so no worker may get the template's, 2.
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    # A hard stop for a fork bomb between two looks. On older kernels this setting is the whole machine's.
    release = os.uname().release.replace("-", ".").replace("+", ".").split(".")
    if (int(release[0]), int(release[1])) >= _PER_NAMESPACE_PID_MAX:
        namespaces.write_setting(
            "/proc/sys/kernel/pid_max", str(min(most_tasks + 2 * _RESERVED_PIDS, 1 << 22))
        )
