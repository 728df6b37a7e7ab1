"""All the pools of one runtime, and the host folders that their cells show."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from .. import loops
from ..errors import CallRefused, SandboxError
from ..policy.compiling.plan import Plan
from ..workspace import GuardTime, HostFolders, Placement, place
from . import failures
from .links.cell import CellHandle
from .links.keeper import KeeperHandle
from .pool import Pool, PoolClosed

if TYPE_CHECKING:
    from ..wire.blueprint import CellPlan, View

_MOST_WORKSPACES = 16
_MOST_TRIES = 50

FrozenCellPlan = tuple[tuple[str, Any], ...]


class Host(Protocol):
    """What a cell that is to join an environment belongs to."""

    async def invite(self) -> list[int]:
        """The descriptors with which one cell can do so."""


class PoolKey(NamedTuple):
    """All that sets apart the cells which show one workspace."""

    plan: FrozenCellPlan
    imports_late: bool
    host: Host | None  # None for cells that each make an environment of their own


class Lease(NamedTuple):
    """A cell that is in use, and the pool to release it to."""

    cell: CellHandle
    pool: Pool


class _Place:
    """The pools that show one workspace, the least recently used first."""

    def __init__(self, folders: HostFolders) -> None:
        self.folders = folders
        self.pools: dict[PoolKey, Pool] = {}
        self.visitors = 0
        self.identities: object = None  # of the folders, when the pools were made

    @property
    def is_in_use(self) -> bool:
        return bool(self.visitors) or any(pool.users for pool in self.pools.values())

    async def settle(self, cell: CellHandle | None = None) -> bool:
        """Bring the guards up to date, in that cell too. False if a folder has been replaced."""
        await (cell.guard.settle() if cell and cell.guard else self.folders.settle())
        if self.identities == self.folders.identities:
            return True
        self.close_pools()
        self.identities = self.folders.identities
        return False

    def close_pools(self) -> None:
        while self.pools:
            self.pools.popitem()[1].close()


class Pools:
    """Finds or makes the pool for each request, and closes those that have not been used for longest."""

    def __init__(
        self,
        plan: Plan,
        nursery: loops.Nursery,
        most_cells: int,
        keeper: Callable[[], Awaitable[KeeperHandle]],
    ) -> None:
        """`plan` may be any of the runtime's, as they all have the same files."""
        self._plan = plan
        self._nursery = nursery
        self._most_cells = most_cells
        self._get_keeper = keeper
        self._places: dict[Placement, _Place] = {}  # the least recently used first
        self._closed_folders: list[HostFolders] = []
        self._is_closed = False
        self._guard_time = GuardTime(nursery, lambda: any(each.is_in_use for each in self._places.values()))

    async def take(self, path: str | None, key: PoolKey) -> Lease:
        here = self._visit(place(self._plan, path))
        try:
            for _ in range(_MOST_TRIES):
                keeper = await self._get_keeper()
                await here.settle()
                if (pool := here.pools.pop(key, None)) is None or pool.is_closed:
                    pool = await self._make_pool(keeper, here, key)
                here.pools[key] = pool
                if cell := await self._take_from(pool, here):
                    return Lease(cell, pool)
        finally:
            here.visitors -= 1
        message = (
            "the granted files, or the sandbox's own processes, kept changing while a worker was prepared"
        )
        raise CallRefused("cave_sandbox_guard_unsettled", message, "Try again once they have settled.")

    async def settled_view(self, placement: Placement) -> View:
        here = self._visit(placement)
        try:
            await here.settle()
        finally:
            here.visitors -= 1
        return here.folders.view()

    async def _make_pool(self, keeper: KeeperHandle, here: _Place, key: PoolKey) -> Pool:
        self._make_room()
        identities, plan = here.identities, cast("CellPlan", dict(key.plan))
        invitation = await key.host.invite() if key.host else ()
        pool = Pool(
            keeper, plan, here.folders, self._nursery, imports_late=key.imports_late, invitation=invitation
        )
        if here.identities is not identities or not keeper.is_in_service:
            pool.close()  # it went out of date while we waited
        return pool

    async def _take_from(self, pool: Pool, here: _Place) -> CellHandle | None:
        """None if the files changed under a cell while it was prepared, so that it is to be tried again."""
        masks = here.folders.view()["masks"]
        try:
            cell = await pool.take()
        except PoolClosed:
            return None
        except SandboxError:
            if await here.settle() and here.folders.view()["masks"] == masks:
                raise
            return None
        is_right = False
        try:
            is_right = await here.settle(cell)
        finally:
            if not is_right:
                pool.discard(cell)
        return cell if is_right else None

    def _visit(self, placement: Placement) -> _Place:
        if self._is_closed:
            raise failures.closed()
        here = self._places.pop(placement, None) or _Place(HostFolders(self._plan, placement))
        self._places[placement] = here
        if here.folders.is_guarded:
            self._guard_time.start()
        here.visitors += 1
        return here

    def _make_room(self) -> None:
        for placement, each in list(self._places.items()):
            for key, pool in list(each.pools.items()):
                if not pool.users and self._count_cells() > self._most_cells:
                    each.pools.pop(key).close()
            if not each.is_in_use and len(self._places) > _MOST_WORKSPACES:
                self._close_place(self._places.pop(placement))

    def _count_cells(self) -> int:
        return sum(pool.size for each in self._places.values() for pool in each.pools.values())

    def _close_place(self, closed: _Place) -> None:
        closed.close_pools()
        closed.folders.close()
        self._closed_folders = [each for each in (*self._closed_folders, closed.folders) if each.is_judging]

    def dismiss(self, host: Host) -> None:
        for each in self._places.values():
            for key in [key for key in each.pools if key.host is host]:
                each.pools.pop(key).close()

    def forget_keeper(self) -> None:
        for each in self._places.values():
            each.close_pools()

    def close(self) -> None:
        self._is_closed = True
        while self._places:
            self._close_place(self._places.popitem()[1])

    async def wait_for_guards(self) -> None:
        for folders in self._closed_folders:
            await folders.wait_until_judged()
