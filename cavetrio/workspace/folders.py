"""The host's folders that a cell shows, and all that the supervisor needs of their guards.

`guards` is imported only where there is such a folder, as it is slow to load.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .. import loops
from ..policy.compiling.blueprints import no_masks
from ..policy.compiling.plan import Plan

if TYPE_CHECKING:
    from ..wire.blueprint import BindMode, Masks, View
    from .guards import Guard, GuardedCell

Refusals = dict[tuple[str, str], str | None]  # by kind and path, any hint that only the guard can give


class Placement(NamedTuple):
    """Where a workspace is on the host. A temporary one is nowhere."""

    path: str | None = None
    repository: str | None = None  # of a linked worktree or a submodule


def place(plan: Plan, path: str | None) -> Placement:
    if path is None:
        return Placement()
    from .guards import reachable_repository

    return Placement(path, reachable_repository(plan, path))


class HostFolders:
    """A plan's grants together with one workspace, kept guarded until `close`."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        mode: BindMode = "write" if plan.rules.side_effects else "read"
        self._workspace = (placement.path, mode) if placement.path else None
        self._repository = placement.repository
        self._guard: Guard | None = None
        if placement.path or plan.trees:
            from .guards import hold_guard

            self._guard = hold_guard(plan, filter(None, placement))

    def view(self) -> View:
        masks = self._guard.masks if self._guard else no_masks()
        return {"workspace": self._workspace, "repository": self._repository, "masks": masks}

    @property
    def is_guarded(self) -> bool:
        return self._guard is not None

    @property
    def identities(self) -> object:
        """Changes when one of the folders has been replaced, which takes new cells."""
        return self._guard.roots if self._guard else None

    async def settle(self) -> None:
        """Wait until the view's masks are right as of now."""
        if self._guard:
            await self._guard.settle()

    def guard_a_cell(self) -> CellGuard | None:
        return CellGuard(self._guard) if self._guard else None

    def close(self) -> None:
        if self._guard:
            self._guard.release()

    @property
    def is_judging(self) -> bool:
        """After `close`: whether the guard may still be judging what the last cells left."""
        return self._guard is not None and not self._guard.has_exited

    async def wait_until_judged(self) -> None:
        if self._guard:
            await self._guard.finish(None)


class GuardTime:
    """The task by which a busy loop lets the guards' threads run, also when no request waits for them."""

    def __init__(self, nursery: loops.TaskStarter, is_in_use: Callable[[], bool]) -> None:
        """`is_in_use` says whether anything may be running in the loop's guarded folders."""
        self._nursery = nursery
        self._is_in_use = is_in_use
        self._is_running = False

    def start(self) -> None:
        """Before each use. The task ends by itself, so that other sandboxes do not wake an idle one."""
        if not self._is_running:
            self._nursery.start_soon(self._lend)
            self._is_running = True

    async def _lend(self) -> None:
        from ..linux.sleeper import demand

        try:
            with (
                suppress(OSError),
                demand() as wanted,
            ):  # if the host is short of descriptors, the next use tries again
                await loops.lend_on_demand(wanted.fileno(), self._is_in_use)
        finally:
            self._is_running = False


class CellGuard:
    """The guard of some host folders, as it concerns one cell."""

    _cell: GuardedCell

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._masks: Masks | None = None  # those in force when the waiting worker was started
        self._adoptions = 0  # the guard's count, when that worker was started

    def attach(self, link: socket.socket, view: View) -> None:
        """Start on a cell that is opened with this view. The guard closes the socket."""
        self._cell, self._masks = self._guard.attach(link), view["masks"]

    def detach(self) -> None:
        self._guard.detach(self._cell)

    def set_in_use(self, is_in_use: bool) -> None:
        self._cell.is_in_use = is_in_use

    def note_masks_in_force(self) -> None:
        self._masks = self._cell.masks_in_force

    def note_new_worker(self) -> None:
        self._adoptions = self._guard.adoptions

    async def settle(self) -> None:
        """Before anything runs: wait until the cell's masks are right as of now."""
        await self._guard.settle(self._cell)

    async def refusals(self) -> Refusals:
        """After a request: wait until the guard has judged what it left. This cannot be cancelled."""
        return await self._guard.finish(self._cell)

    @property
    def has_guarded_more(self) -> bool:
        """Whether the waiting worker, if it has run the user's modules, may hold a masked file."""
        if self._guard.adoptions != self._adoptions:
            return True
        if (masks := self._guard.masks) is self._masks:
            return False
        before = {stamp[0] for stamp in (self._masks or no_masks())["hidden"].values()}
        return any(stamp[0] not in before for stamp in masks["hidden"].values())
