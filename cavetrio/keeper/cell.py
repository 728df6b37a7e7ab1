"""A cell: pid 1 of the namespaces that one worker after another runs in. It meters, kills and cleans.

the supervisor says    and the cell answers
                       ("made",)           with its pidfd, namespaces, gate and name server
                       ("ready", folder)   with a Landlock ruleset and the workspace, if they are new
("begin", seconds)     ("limit", name)     only if it has had to kill everything
("end", measure)       ("ended", ...)      once nothing runs, with what it measured; then "ready" again

and in a session
("rest",)                                  the step is over
("roll back",)         ("rolled back",)    with the pidfd of the sleeping copy, if it found one to spare
                       ("exited", status)  when such a copy, which is then its child, dies
("lend",)              ("lent",)           with its scratch space, for a command's cell
"""

from __future__ import annotations

import os
import select
import socket
import time

from ..linux import namespaces, network
from ..wire import layout, packets
from . import rights, root, tree
from .meter import Meter
from .scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint, View

_QUICKEST_LOOK = 0.005
_SLOWEST_LOOK = 0.05
_SHARE_OF_A_CORE = 0.03
# A waiting worker has run the user's modules, so it is watched too, less and less often.
_FIRST_IDLE_LOOK = 0.1
_SLOWEST_IDLE_LOOK = 2.0
# The supervisor's own deadline comes first, unless its thread is stalled.
_DEADLINE_GRACE = 0.05
_RESERVED_PIDS = 300
_PER_NAMESPACE_PID_MAX = (6, 14)


class Cell:
    def __init__(
        self, blueprint: Blueprint, view: View, link: socket.socket, borrowed: int | None = None
    ) -> None:
        tree.check_own_namespace()
        self._blueprint = blueprint
        self._view = view
        self._link = link
        namespaces.unshare(namespaces.NETWORK | namespaces.IPC)
        _tune_namespaces(blueprint["limits"]["processes"] + blueprint["limits"]["threads"])
        root.enter_view(blueprint, view)
        self._scratch = Scratch(blueprint["limits"]["disk"], root.private_folders(blueprint, view), borrowed)
        binds = [*blueprint["binds"], *filter(None, [view["workspace"]])]
        writable = [path for path, mode in binds if mode == "write"]
        self._meter = Meter(blueprint["limits"], writable, own_processes=int(blueprint["role"] != "tools"))
        self._is_session = blueprint["role"] == "sessions"
        self._has_killed = False
        self._has_begun = False
        self._spared: int | None = None

    def serve(self) -> None:
        """Returns when the supervisor hangs up. As pid 1 exits, the kernel kills the rest."""
        handles = [os.pidfd_open(1), *map(namespaces.open_own, ("pid", "mnt", "net", "ipc")), *_open_gate()]
        self._send(("made",), handles)
        self._announce_ready(is_new=True)
        incoming = select.poll()
        incoming.register(self._link, select.POLLIN)
        pause, deadline = _FIRST_IDLE_LOOK, None
        while True:
            if not incoming.poll(pause * 1000):
                pause = self._look(pause, deadline)
                continue
            try:
                message, _ = packets.receive(self._link)
            except EOFError:
                return
            if message[0] == "begin":
                self._begin()
                pause, deadline = _QUICKEST_LOOK, time.monotonic() + message[1] + _DEADLINE_GRACE
                continue
            pause, deadline = _FIRST_IDLE_LOOK, None
            if message[0] == "end":
                self._end_call(measure=message[1])
            elif message[0] == "roll back":
                self._roll_back()
            elif message[0] == "lend":
                self._send(("lent",), [self._scratch.lend()])

    def _send(self, message: tuple[object, ...], handles: list[int]) -> None:
        packets.send(self._link, message, handles)
        packets.close_all(handles)

    def _begin(self) -> None:
        if not self._has_begun:
            self._meter.begin()
        self._has_begun = True
        if self._is_session:
            self._meter.begin_step(tree.others(), self._scratch.usage()[1])

    def _look(self, last_pause: float, deadline: float | None) -> float:
        """Hold the tree to its limits. Returns how long to wait before looking again."""
        cost_before = time.process_time()
        self._reap()
        self._enforce(is_late=deadline is not None and time.monotonic() > deadline)
        if deadline is None:
            return min(last_pause * 2, _SLOWEST_IDLE_LOOK)
        cost = time.process_time() - cost_before
        return max(_QUICKEST_LOOK, min(cost / _SHARE_OF_A_CORE, _SLOWEST_LOOK))

    def _enforce(self, *, is_late: bool = False) -> None:
        if self._has_killed and not self._is_session:
            return
        is_late = is_late and not self._has_killed
        limit = "timeout" if is_late else self._meter.check(tree.others(), *self._scratch.usage())
        if limit:
            # Said first, so that the supervisor has the reason by the time it sees the worker die.
            self._send(("limit", limit), [])
            # A copy is known only by its name, so one that passes a limit in turn is not spared twice.
            self._kill(spare_copy=self._is_session and not self._has_killed)
            self._has_killed = True

    def _kill(self, *, spare_copy: bool) -> int | None:
        copy = tree.find_named(layout.SAVED_STATE) if spare_copy else None
        tree.kill_all(but=copy)
        self._reap()
        if self._is_session:
            self._meter.reset()
            self._meter.begin_step(tree.others(), self._scratch.usage()[1])
        return copy

    def _reap(self) -> None:
        for pid, status in tree.reap():
            if pid == self._spared:
                self._send(("exited", status), [])

    def _roll_back(self) -> None:
        self._spared = self._kill(spare_copy=True)
        self._has_killed = False
        self._send(("rolled back",), [os.pidfd_open(self._spared)] if self._spared else [])

    def _end_call(self, *, measure: bool) -> None:
        if measure:
            self._enforce()
        self._spared = None
        self._kill(spare_copy=False)
        meter = self._meter
        packets.send(self._link, ("ended", meter.cpu_seconds, meter.adopted_seconds(), meter.peak_memory))
        self._has_killed = self._has_begun = False
        is_new = self._scratch.renew()
        meter.reset()
        self._announce_ready(is_new=is_new)

    def _announce_ready(self, *, is_new: bool) -> None:
        handles = []
        if is_new:
            ruleset = rights.worker_ruleset(self._blueprint, self._view)
            handles = [ruleset, os.open(layout.WORKSPACE, os.O_RDONLY | os.O_DIRECTORY)]
        workspace = self._view["workspace"]
        self._send(("ready", workspace[0] if workspace else layout.WORKSPACE), handles)


def _tune_namespaces(most_tasks: int) -> None:
    """Each of these settings belongs to one of the cell's own namespaces."""
    network.raise_loopback()
    # Otherwise one call's closed connections would hold their ports against the next.
    namespaces.write_setting("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")
    # Libraries (OpenSSL, tempfile) notice a fork by its pid, so no worker may get the template's, 2.
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    # A hard stop for a fork bomb between two looks. On older kernels this setting is the whole machine's.
    release = os.uname().release.replace("-", ".").split(".")
    if (int(release[0]), int(release[1].rstrip("+"))) >= _PER_NAMESPACE_PID_MAX:
        namespaces.write_setting(
            "/proc/sys/kernel/pid_max", str(min(most_tasks + 2 * _RESERVED_PIDS, 1 << 22))
        )


def _open_gate() -> list[int]:
    """Sockets on the cell's loopback that the supervisor serves: connections, and name look-ups."""
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    gate = socket.create_server(("", layout.GATE_PORT), family=family, dualstack_ipv6=has_ipv6, backlog=1024)
    name_server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    name_server.bind(("127.0.0.1", 53))
    return [gate.detach(), name_server.detach()]
