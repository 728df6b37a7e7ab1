"""The keeper at the `landlock` level.

The keeper and its parent are both subreapers. If either is killed, the other kills the processes that are
left and removes the scratch space.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import functools
import itertools
import os
import resource

from ...linux import capabilities, prctl, processes
from ...linux.marks import cell_mark
from ...linux.paths import have_changed
from ...linux.processes import open_pidfd
from ...linux.sockets import Socket
from ...wire import packets
from ...wire.keeper_messages import OpenCell
from .. import arguments, size_notes
from ..base_root import write_base_root
from ..cell import Cell
from ..guard_link import GuardLink
from ..level import fork_keeper, report_failure
from . import process_tree
from .backend import LandlockBackend
from .cell_broker import LandlockBroker
from .lookups import LOOKUP_CALLS, NearbyLookups
from .places import open_own_descriptors
from .scratch import choose_base, folder_times, make_base, remove_base

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint, View
    from ..cell_broker import CellBroker
    from ..level import CellDescriptors
    from ..protocols import IsolationLevel

_CHANGES = os.O_ACCMODE | os.O_CREAT


def run(
    blueprint: Blueprint, view: View, lifeline: Socket, control: int, serve: Callable[[IsolationLevel], None]
) -> None:
    # What the keeper does for a worker, it must do with no more rights than the worker has.
    capabilities.give_up()
    base = choose_base(blueprint)
    parent = open_pidfd(os.getpid())

    def keep() -> None:
        with _Sweeper(base):
            make_base(base)  # only now that each of the two processes would remove it
            serve(_Landlock(blueprint, view, base, parent))

    with _Sweeper(base):
        fork_keeper(lifeline, control, keep)


class _Sweeper:
    """A context in which this process adopts orphans. Leaving it kills them and removes `base`."""

    def __init__(self, base: str) -> None:
        self._base = base

    def __enter__(self) -> None:
        prctl.adopt_orphans()

    def __exit__(self, *_: object) -> None:
        process_tree.kill_descendants()
        remove_base(self._base)


class _Landlock:
    """The `IsolationLevel` that runs each cell as a thread of the keeper."""

    def __init__(self, blueprint: Blueprint, view: View, base: str, parent: int) -> None:
        alarm, self._alarm = os.pipe()
        self.watched: dict[int, Callable[[], None]] = {parent: _leave, alarm: _leave}
        self._blueprint = blueprint
        self._base = base
        self._parent = parent
        self._umask = os.umask(0)  # each caller's own is applied instead
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1], self._open_files[1]))
        open_own_descriptors()
        self._nearby, self._registering = NearbyLookups(), _thread.allocate_lock()
        self.shortcuts: dict[str, Callable[[Notification], bool]] = {
            name: functools.partial(self._nearby.let_go_on, path_index)
            for name, (question, _, path_index, _) in LOOKUP_CALLS.items()
            if question != "readlink"
        }
        self.shortcuts["openat"] = self._open_to_read
        write_base_root(blueprint, base + "/root")
        self._base_root_times = folder_times(base + "/root")
        self._marks = itertools.count(process_tree.first_mark(), -1)
        self._brokers: dict[int, LandlockBroker] = {}  # by the mark that their processes carry
        self._template = 0
        self._templates_backend = self._make_backend(OpenCell(blueprint["templates_plan"], view, False), None)

    def _make_backend(self, order: OpenCell, links: CellDescriptors | None) -> LandlockBackend:
        link, proxy_link, shared = (links.link, links.proxy_link, links.shared) if links else (None, None, [])
        backend = LandlockBackend(self._blueprint, order, self._base, next(self._marks), self._parent, shared)
        self._brokers[backend.tree.mark] = LandlockBroker(
            self._blueprint, order.plan, backend, link, proxy_link, self._admit
        )
        with self._registering:
            cells = [each.backend for each in list(self._brokers.values())]
            self._nearby.note_kept_names(name for each in cells for name in each.redirects.kept_names)
        return backend

    def prepare_template(self) -> tuple[int, dict[str, str]]:
        backend = self._templates_backend
        prctl.die_with_parent()
        os.setpgid(0, 0)
        os.umask(self._umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        backend.tree.admit(os.getpid())
        os.chdir(backend.workspace)
        return backend.path_rules.template_ruleset(), backend.environment

    def adopt_template(self, pid: int) -> None:
        self._template = pid

    def broker_of(self, call: Notification) -> CellBroker:
        if (broker := self._brokers.get(cell_mark(call.thread))) is None:
            raise OSError(errno.EPERM, "its cell has gone")
        return broker

    def _open_to_read(self, call: Notification) -> bool:
        """Send the commonest call straight to its cell: no guard need hear of it."""
        broker = None if call.arguments[2] & _CHANGES else self._brokers.get(cell_mark(call.thread))
        if broker:
            broker.broker(call, "openat")
        return broker is not None

    def _admit(self, call: Notification) -> None:
        """Add a new worker to its cell.

        It asks by calling `mq_notify`, which has no other use, on its token.
        """
        token = os.readlink(arguments.descriptor_link(call, 0))
        broker = next(
            (each for each in list(self._brokers.values()) if each.backend.own_folder == token), None
        )
        if not broker or not broker.link or processes.status_field(call.thread, b"PPid") != self._template:
            raise OSError(errno.EPERM, "not a new worker")
        call.check_waiting()
        broker.backend.tree.admit(call.thread)

    def start_cell(self, order: OpenCell, links: CellDescriptors) -> None:
        if have_changed(self._base_root_times):
            raise EOFError("something has cleaned the temporary folder, so a new keeper must take over")
        _thread.start_new_thread(self._run_cell, (order, links))

    def _run_cell(self, order: OpenCell, links: CellDescriptors) -> None:
        link, proxy_link, backend, failure = links.link, links.proxy_link, None, None
        close_guard = links.guard and links.guard.close
        notes: tuple[int, ...] = ()
        try:
            backend = self._make_backend(order, links)
            if links.guard:
                broker = self._brokers[backend.tree.mark]
                notes = size_notes.open_pipe()
                broker.guard = GuardLink(
                    links.guard, link, self._blueprint, order.view, backend.apply_masks, notes[1]
                )
                close_guard = broker.guard.close
            Cell(backend, self._blueprint, order, link, notes[0] if notes else None).serve()
        except Exception as error:
            failure = error
        try:
            if backend:
                backend.close()
                del self._brokers[backend.tree.mark]
        except Exception:
            os.write(self._alarm, b"!")  # the keeper leaves, and sweeps everything up
            return
        if close_guard:
            close_guard()
        packets.close_all(notes)
        with link, proxy_link, contextlib.suppress(OSError):  # the supervisor may have hung up
            if failure:
                report_failure(link, failure)  # only now, as it means that the cell's processes are gone


def _leave() -> None:
    raise EOFError("the process above the keeper has been killed, or a cell cannot be cleared")
