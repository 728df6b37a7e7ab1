"""Cells with the same files and limits, each with a worker forked ahead of its call."""

from __future__ import annotations

import errno
import select
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import loops
from ..errors import SandboxError
from ..wire import packets
from ..workspace import HostFolders
from . import failures
from .links.cell import CellGone, CellHandle
from .links.keeper import KeeperHandle

if TYPE_CHECKING:
    from ..wire.blueprint import CellPlan

_SPARES = 2  # enough for one to be cleaned and one to start while a third serves
_COURTESY = 0.0005  # seconds in which the caller has a core for its result


class PoolClosed(Exception):
    """The pool's view is out of date, or its keeper has gone. Ask for the current pool."""


class Pool:
    """Lends out cells, and prepares them again behind the caller's back."""

    def __init__(
        self,
        keeper: KeeperHandle,
        plan: CellPlan,
        folders: HostFolders,
        nursery: loops.Nursery,
        *,
        imports_late: bool,
        invitation: Sequence[int] = (),
    ) -> None:
        """With an invitation to an environment, the pool has one cell, as that can be used only once."""
        self._keeper = keeper
        self._plan = plan
        self._folders = folders
        self._nursery = nursery
        self._imports_late = imports_late
        self._invitation = invitation
        self._likely_tool: str | None = None
        self.size = 0  # cells in any state
        self.users = 0  # calls that hold a cell or wait for one
        self._calls = 0
        self._idle: deque[CellHandle] = deque()
        self._failures: deque[tuple[int, SandboxError]] = deque()
        self._waiting = loops.WaitQueue()
        self.is_closed = False

    async def take(self) -> CellHandle:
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
                spares = 0 if self._invitation else min(_SPARES, max(self._calls - 2, 0))
                while self.size < self.users + spares:
                    if self._invitation and self._calls > 1:
                        self.close()
                        raise PoolClosed
                    self.size += 1
                    self._nursery.start_soon(self._prepare, None)
                if self._idle:
                    if (cell := self._idle.popleft()).guard:
                        cell.guard.set_in_use(True)
                    return cell
                await self._waiting.wait()
        except BaseException:
            self.users -= 1
            raise

    def _is_stale(self, cell: CellHandle) -> bool:
        network = [each.fileno() for each in (cell.proxy_link, cell.name_server) if each]
        for descriptor, events in cell.events.poll(0):
            if events & select.EPOLLHUP:
                return True  # it died while it waited
            if descriptor in network:
                # The user's modules use the network as they load, and only a call can serve it.
                self._imports_late = True
                return True
        may_hold_a_guarded_file = not self._imports_late and cell.guard and cell.guard.has_guarded_more
        return cell.has_outdated_rules or bool(may_hold_a_guarded_file)

    def release(self, cell: CellHandle, likely_tool: str | None = None) -> None:
        """Take back a cell in which nothing can run any more."""
        self._likely_tool = likely_tool or self._likely_tool
        self._end_use(cell)
        if self.is_closed:
            self._discard(cell)
        else:
            self._nursery.start_soon(self._prepare, cell)

    def discard(self, cell: CellHandle) -> None:
        """Take back a cell that was not used, and is not to be."""
        self._end_use(cell)
        self._discard(cell)

    def _end_use(self, cell: CellHandle) -> None:
        self.users -= 1
        if cell.guard:
            cell.guard.set_in_use(False)

    async def _prepare(self, used: CellHandle | None) -> None:
        cell, is_ready, calls_by_then = used or CellHandle(self._keeper, self._folders), False, self._calls
        try:
            if used and (self._idle or self._invitation) and not self.users:
                await loops.sleep(_COURTESY)
            if self.is_closed:
                return
            await (cell.clean() if used else cell.open(self._plan, self._invitation))
            if cell.guard and not self._imports_late:
                await cell.guard.settle()
            await cell.start_worker(
                imports_late=self._imports_late, likely_tool=self._likely_tool, has_time=not self.users
            )
            is_ready = not self.is_closed
        except (CellGone, OSError, SandboxError) as error:
            if not used and len(self._failures) < len(self._waiting):
                self._failures.append((calls_by_then, _as_failure(error)))
        finally:
            if is_ready:
                self._idle.append(cell)
            else:
                self._discard(cell)
            self._waiting.wake_one()

    def _discard(self, cell: CellHandle) -> None:
        self.size -= 1
        cell.close()

    def close(self) -> None:
        if self._invitation and not self.is_closed:
            packets.close_all(self._invitation)
        self.is_closed = True
        while self._idle:
            self._discard(self._idle.pop())
        self._waiting.wake_all()


def _as_failure(error: Exception) -> SandboxError:
    if isinstance(error, SandboxError):
        return error
    if isinstance(error, OSError) and not isinstance(error, ConnectionError) and error.errno != errno.EBADF:
        return failures.host_exhausted(error)
    return failures.ProcessLost()
