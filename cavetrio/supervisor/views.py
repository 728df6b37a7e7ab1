"""Keeps track of which files in a plan's grants, or in a workspace, must be hidden or read-only."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import trio

from ..linux.pathnames import nearest
from ..policy.guards import Guards
from .threads import in_thread

if TYPE_CHECKING:
    from ..wire.blueprint import BindMode, View
    from .guard_index import Masks


class Watch:
    """A guard index, with its slow work in a thread that belongs to the sandbox and not to any one call."""

    def __init__(self, guards: Guards, trees: list[tuple[str, bool]], nursery: trio.Nursery) -> None:
        from .guard_index import GuardIndex  # a policy that grants nothing never needs it

        self._index = GuardIndex(guards, trees)
        self._trees = dict(trees)
        self._settled: Masks | None = None
        self._nursery = nursery
        self._refreshing: _Refresh | None = None
        self._is_closed = False

    async def masks(self) -> Masks:
        """As of now."""
        if self._refreshing:
            await self._refreshing.done.wait()  # it began before this call did, so it may miss something
        if not self._refreshing:
            if self._index.is_current():
                return self._index.masks
            self._refreshing = _Refresh()
            self._nursery.start_soon(self._refresh, self._refreshing)
        refresh = self._refreshing
        await refresh.done.wait()
        if isinstance(refresh.outcome, Exception):
            raise refresh.outcome
        return refresh.outcome

    def still_has(self, masks: Masks) -> bool:
        """False also where it would take time to tell."""
        is_idle = not (self._refreshing or self._is_closed)
        return is_idle and self._index.is_current() and self._index.masks is masks

    async def _refresh(self, refresh: _Refresh) -> None:
        try:
            refresh.outcome = await in_thread(self._catch_up, abandon_on_cancel=True)
        except Exception as error:
            refresh.outcome = error
        self._refreshing = None
        refresh.done.set()

    def _catch_up(self) -> Masks:
        self._index.refresh()
        masks = self._index.masks
        if masks.hidden and masks is not self._settled:
            from .git_index import settle_indexes

            settle_indexes(masks.hidden, self._trees)
            self._settled = masks
        return masks

    def close(self) -> None:
        self._is_closed = True
        # Removing the watches of a large tree takes tens of milliseconds.
        trio.lowlevel.start_thread_soon(self._index.close, lambda _: None)


class _Refresh:
    outcome: Masks | Exception

    def __init__(self) -> None:
        self.done = trio.Event()


def make_view(masks: list[Masks], workspace: tuple[str, BindMode] | None) -> View:
    hidden = {path for each in masks for path in each.hidden}
    return {
        "workspace": workspace,
        "hidden": sorted(path for path in hidden if not nearest(os.path.dirname(path), hidden)),
        "read_only": sorted({path for each in masks for path in each.read_only}),
        "writable": sorted({path for each in masks for path in each.writable}),
        "pinned": sorted({path for each in masks for path in each.pinned}),
        "vacant": sorted({path for each in masks for path in each.vacant}),
    }
