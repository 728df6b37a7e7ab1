"""Cells that share one view of the files, each with a worker forked ahead of its call."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from ..errors import SandboxError
from ..wire import packets
from . import endings
from .cell import Cell, CellGone
from .keeper import Keeper

if TYPE_CHECKING:
    from ..wire.blueprint import View
    from ..workspace.guards import Guard

_SPARES = 2  # enough for one to be cleaned and one to start while a third serves
_COURTESY = 0.0005  # seconds in which the caller has a core, and the interpreter's lock, for its result


class PoolClosed(Exception):
    """Its view is out of date, or its keeper has gone. Ask for the current pool."""


class Pool:
    def __init__(
        self,
        keeper: Keeper,
        view: Callable[[], View],
        guard: Guard | None,
        nursery: trio.Nursery,
        *,
        imports_late: bool,
        borrowed: int | None = None,
    ) -> None:
        """With `borrowed`, a session's scratch space, the pool has one cell, as that can be mounted once."""
        self._borrowed = [] if borrowed is None else [borrowed]
        self._keeper = keeper
        self._view = view
        self._guard = guard
        self._nursery = nursery
        self.imports_late = imports_late
        self.likely_tool: str | None = None
        self.size = 0  # cells in any state
        self.users = 0  # calls that hold a cell or wait for one
        self._calls = 0
        self._idle: deque[Cell] = deque()
        self._failures: deque[tuple[int, SandboxError]] = deque()
        self._waiting = trio.lowlevel.ParkingLot()
        self.is_closed = False

    async def take(self) -> Cell:
        self.users += 1
        self._calls += 1
        number = self._calls
        try:
            while self._idle and self._is_stale(self._idle[0]):
                self._discard(self._idle.popleft())
            while True:
                if self.is_closed:
                    raise PoolClosed
                while self._failures and not self._idle:
                    calls_by_then, failure = self._failures.popleft()
                    if calls_by_then >= number:  # otherwise its cause may have passed before we came
                        raise failure
                # A sandbox that serves a single call should not pay for spares.
                spares = 0 if self._borrowed else min(_SPARES, max(self._calls - 2, 0))
                while self.size < self.users + spares:
                    if self._borrowed and self._calls > 1:
                        self.close()
                        raise PoolClosed
                    self.size += 1
                    self._nursery.start_soon(self._prepare, None)
                if self._idle:
                    self._idle[0].set_in_use(True)
                    return self._idle.popleft()
                await self._waiting.park()
        except BaseException:
            self.users -= 1
            raise

    def _is_stale(self, cell: Cell) -> bool:
        for descriptor, events in cell.events.poll(0):
            if descriptor in (cell.gate.fileno(), cell.name_server.fileno()):
                # The user's modules use the network as they load, and only a call can serve it.
                self.imports_late = True
                return True
            if events & select.EPOLLHUP:
                return True  # it died while it waited
        return cell.has_outdated_rules or (not self.imports_late and cell.could_hold_a_guarded_file)

    def release(self, cell: Cell) -> None:
        """Take back a cell in which nothing can run any more."""
        self.users -= 1
        cell.set_in_use(False)
        if self.is_closed:
            self._discard(cell)
        else:
            self._nursery.start_soon(self._prepare, cell)

    def discard(self, cell: Cell) -> None:
        """Take back a cell that was not used, and is not to be."""
        self.users -= 1
        cell.set_in_use(False)
        self._discard(cell)

    async def _prepare(self, used: Cell | None) -> None:
        cell, is_ready, calls_by_then = used or Cell(self._keeper, self._guard), False, self._calls
        try:
            if used and (self._idle or self._borrowed) and not self.users:
                await trio.sleep(_COURTESY)
            await (cell.clean() if used else cell.open(self._view(), self._borrowed))
            if not self.imports_late:
                await cell.settle_guards()
            options = {"imports_late": self.imports_late, "likely_tool": self.likely_tool}
            await cell.start_worker(options | {"has_time": not self.users})
            is_ready = not self.is_closed
        except (CellGone, OSError, SandboxError, trio.ClosedResourceError) as error:
            if not used and len(self._failures) < len(self._waiting):
                self._failures.append((calls_by_then, _as_failure(error)))
        finally:
            if is_ready:
                self._idle.append(cell)
            else:
                self._discard(cell)
            self._waiting.unpark()

    def _discard(self, cell: Cell) -> None:
        self.size -= 1
        cell.close()

    def close(self) -> None:
        self.is_closed = True
        while self._idle:
            self._discard(self._idle.pop())
        self._waiting.unpark_all()
        packets.close_all(self._borrowed)
        self._borrowed.clear()


def _as_failure(error: Exception) -> SandboxError:
    if isinstance(error, SandboxError):
        return error
    if isinstance(error, OSError) and not isinstance(error, ConnectionError):
        return endings.host_exhausted(error)
    return endings.Interrupted()
