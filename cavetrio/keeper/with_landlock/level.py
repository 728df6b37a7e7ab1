"""The keeper as a subreaper. A second one above it sweeps up if it is killed, and it if that one is."""

from __future__ import annotations

import _thread
import contextlib
import errno
import itertools
import os
import resource

from ...linux import capabilities, prctl, processes
from ...linux.paths import have_changed
from ...linux.processes import open_pidfd
from ...linux.sockets import Socket
from ...wire import packets
from .. import arguments, size_notes
from ..base_root import write_skeleton
from ..cell import Cell
from ..guard_link import GuardLink
from ..level import fork_keeper, report_failure
from . import process_tree as family
from .backend import LandlockSite
from .cell_broker import LandlockWard
from .scratch import choose_base, folder_times, make_base, remove_base

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ...wire.blueprint import Blueprint, View
    from ..cell_broker import Ward
    from ..level import CellLinks, Level


def run(
    blueprint: Blueprint, view: View, lifeline: Socket, control: int, serve: Callable[[Level], None]
) -> None:
    # What the keeper does for a worker, it must do with no more rights than the worker has.
    capabilities.give_up()
    base = choose_base(blueprint)
    warden = open_pidfd(os.getpid())

    def keep() -> None:
        with _Sweeper(base):
            make_base(base)  # only now that each of the two processes would remove it
            serve(_Landlock(blueprint, view, base, warden))

    with _Sweeper(base):
        fork_keeper(lifeline, control, keep)


class _Sweeper:
    def __init__(self, base: str) -> None:
        self._base = base

    def __enter__(self) -> None:
        prctl.adopt_orphans()

    def __exit__(self, *_: object) -> None:
        family.kill_descendants()
        remove_base(self._base)


class _Landlock:
    def __init__(self, blueprint: Blueprint, view: View, base: str, warden: int) -> None:
        alarm, self._alarm = os.pipe()
        self.watched: dict[int, Callable[[], None]] = {warden: _leave, alarm: _leave}
        self._blueprint = blueprint
        self._base = base
        self._warden = warden
        self._umask = os.umask(0)  # each caller's own is applied instead
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1], self._open_files[1]))
        write_skeleton(blueprint, base + "/skeleton")
        self._skeleton_times = folder_times(base + "/skeleton")
        self._marks = itertools.count(family.first_mark(), -1)
        self._wards: dict[int, LandlockWard] = {}  # by the mark that their processes carry
        self._template = 0
        self._templates_site = self._make_site(view, None, None, None)

    def _make_site(
        self, view: View, link: Socket | None, gate: Socket | None, borrowed: int | None
    ) -> LandlockSite:
        site = LandlockSite(self._blueprint, view, self._base, next(self._marks), self._warden, borrowed)
        self._wards[site.family.mark] = LandlockWard(self._blueprint, site, link, gate, self._admit)
        return site

    def prepare_template(self) -> tuple[int, dict[str, str]]:
        site = self._templates_site
        prctl.die_with_parent()
        os.setpgid(0, 0)
        os.umask(self._umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        site.family.admit(os.getpid())
        os.chdir(site.workspace)
        # Only `open` is redirected to the skeleton, and programs ask whether these files exist.
        own = {
            name: value.removesuffix(path) + site.skeleton + path
            for name, value in self._blueprint["environment"].items()
            if (path := value.rpartition("=")[2]) in self._blueprint["files"]  # alone, or in an option
            and path.startswith("/etc/")
            and not site.territory.is_granted(path)
        }
        return site.territory.template_ruleset(), own | site.environment

    def adopt_template(self, pid: int) -> None:
        self._template = pid

    def ward_of(self, call: Notification) -> Ward:
        if (ward := self._wards.get(family.mark_of(call.thread))) is None:
            raise OSError(errno.EPERM, "its cell has gone")
        return ward

    def _admit(self, call: Notification) -> None:
        """A new worker joins its cell by calling `mq_notify`, which has no other use, on its door."""
        door = os.readlink(arguments.descriptor_link(call, 0))
        ward = next((each for each in list(self._wards.values()) if each.site.door == door), None)
        if not ward or not ward.link or processes.status_field(call.thread, b"PPid") != self._template:
            raise OSError(errno.EPERM, "not a new worker")
        call.check_waiting()
        ward.site.family.admit(call.thread)

    def start_cell(self, view: View, links: CellLinks) -> None:
        if have_changed(self._skeleton_times):
            raise EOFError("something has cleaned the temporary folder, so a new keeper must take over")
        _thread.start_new_thread(self._run_cell, (view, links))

    def _run_cell(self, view: View, links: CellLinks) -> None:
        link, gate, site, failure = links.link, links.gate, None, None
        close_guard = links.guard and links.guard.close
        notes: tuple[int, ...] = ()
        try:
            site = self._make_site(view, link, gate, links.borrowed)
            if links.guard:
                ward = self._wards[site.family.mark]
                notes = size_notes.open_pipe()
                ward.guard = GuardLink(links.guard, link, self._blueprint, view, site.apply_masks, notes[1])
                close_guard = ward.guard.close
            Cell(site, self._blueprint, view, link, notes[0] if notes else None).serve()
        except Exception as error:
            failure = error
        try:
            if site:
                site.close()
                del self._wards[site.family.mark]
        except Exception:
            os.write(self._alarm, b"!")  # the keeper leaves, and sweeps everything up
            return
        if close_guard:
            close_guard()
        packets.close_all(notes)
        with link, gate, contextlib.suppress(OSError):  # the supervisor may have hung up
            if failure:
                report_failure(link, failure)  # only now, as it means that the cell's processes are gone


def _leave() -> None:
    raise EOFError("the process above the keeper has been killed, or a cell cannot be cleared")
