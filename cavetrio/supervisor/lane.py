"""What the calls under one plan share: a keeper and template, the proxy's settings, and pools of cells."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import attrs
import trio

from ..errors import CallRefused, IsolationError, LimitExceeded, SandboxError
from ..linux import landlock
from ..policy.compiling.blueprints import make_blueprint, make_program, no_masks
from ..policy.compiling.plan import Plan
from . import endings
from .cell import Cell
from .keeper import Keeper
from .levels import LevelChoice
from .pool import Pool, PoolClosed
from .threads import in_thread

if TYPE_CHECKING:
    from ..egress import Egress
    from ..wire.blueprint import BindMode, Blueprint, Level, View
    from ..workspace.guards import Guard

_CHILDREN = "/proc/thread-self/children"
_SHORTEST_START = 30.0  # seconds that libraries have to load, however short the calls' timeout
_MOST_WORKSPACES = 16
_MOST_TRIES = 50
_PAUSES = (0, 0.01, 0.03, 0.1, 0.3, 1.0)  # seconds between tries, in which a dying keeper can finish

Borrow = Callable[[], Awaitable[int]]


@attrs.define
class _Place:
    """The temporary workspace, or one host folder with its repository."""

    workspace: tuple[str, BindMode] | None
    repository: str | None
    guard: Guard | None  # if there are any host folders, granted ones too
    roots: object = None  # the guard's, when the pools were made
    # By the session whose scratch space they borrow, or else by whether their workers must import late.
    pools: dict[Borrow | bool, Pool] = attrs.Factory(dict)
    visitors: int = 0

    @property
    def is_in_use(self) -> bool:
        return bool(self.visitors) or any(pool.users for pool in self.pools.values())

    def view(self) -> View:
        masks = self.guard.masks if self.guard else no_masks()
        return {"workspace": self.workspace, "repository": self.repository, "masks": masks}

    async def settle(self, cell: Cell | None = None) -> bool:
        """Bring the guards up to date, in that cell too. False if a folder has been replaced."""
        if self.guard:
            await self.guard.settle(cell.guard_link if cell else None)
            if self.roots != self.guard.roots:
                self.close_pools()
                self.roots = self.guard.roots
                return False
        return True

    def close_pools(self) -> None:
        while self.pools:
            self.pools.popitem()[1].close()

    def close(self) -> None:
        self.close_pools()
        if self.guard:
            self.guard.release()


@attrs.frozen
class Observer:
    """For `cavetrio learn`: the allowed system calls to report, and the (verb, target) pairs seen so far."""

    syscalls: frozenset[str]
    seen: set[tuple[str, str]] = attrs.Factory(set)


class _Start:
    def __init__(self) -> None:
        self.done = trio.Event()
        self.keeper: Keeper | None = None
        self.failure: Exception | None = None


class Lane:
    def __init__(
        self,
        plan: Plan,
        level: LevelChoice,
        nursery: trio.Nursery,
        most_cells: int,
        observer: Observer | None,
    ) -> None:
        self.plan = plan
        self.level = level
        self.changes_host_files = any(writable for _, writable in plan.trees)
        self._nursery = nursery
        self._most_cells = most_cells
        self._observer = observer
        self._egress: Egress | None = None
        # By workspace and repository, the least recently used first.
        self._places: dict[tuple[str | None, str | None], _Place] = {}
        self._start: _Start | None = None
        self._released: weakref.WeakSet[Guard] = weakref.WeakSet()  # each lives for as long as its thread
        self._is_closed = False

    @property
    def egress(self) -> Egress:
        if self._egress is None:  # there is no network, but a tool that tries it should hear why
            from ..egress import Egress

            self._egress = Egress((), (), {})
        return self._egress

    async def keeper(self, launched: Keeper | None = None) -> Keeper:
        """The running keeper. One is started if there is none, and goes on starting if we are cancelled."""
        if self._start is None:
            self._start = _Start()
            self._nursery.start_soon(self._run_keeper, self._start, launched)
        start = self._start
        if not start.done.is_set():
            await start.done.wait()
        if start.keeper is None:
            raise start.failure or endings.closed()
        return start.keeper

    async def take(
        self, workspace: str | None, *, imports_late: bool, borrow: Borrow | None = None
    ) -> tuple[Pool, Cell]:
        """A cell whose view is right as of now, and the pool to release it to."""
        for pause in _PAUSES:
            try:
                return await self._take(workspace, imports_late, borrow)
            except endings.Interrupted:  # nothing of the call has run yet
                await trio.sleep(pause)
        return await self._take(workspace, imports_late, borrow)

    def give_back(self, borrow: Borrow) -> None:
        """Close the cell that was kept for a session's next command."""
        for place in self._places.values():
            if pool := place.pools.pop(borrow, None):
                pool.close()

    async def _take(
        self, workspace: str | None, imports_late: bool, borrow: Borrow | None
    ) -> tuple[Pool, Cell]:
        place = self._visit(workspace)
        try:
            for _ in range(_MOST_TRIES):
                keeper = await self.keeper()
                await place.settle()
                if self._start is None or self._start.keeper is not keeper:
                    continue  # it died while we waited
                key, roots = borrow or imports_late, place.roots
                if (pool := place.pools.get(key)) is None or pool.is_closed:
                    borrowed = await borrow() if borrow else None
                    pool = place.pools[key] = Pool(
                        keeper,
                        place.view,
                        place.guard,
                        self._nursery,
                        imports_late=imports_late,
                        borrowed=borrowed,
                    )
                    if place.roots is not roots or self._start is None or self._start.keeper is not keeper:
                        pool.close()  # it went out of date during the borrowing
                if cell := await self._take_from(pool, place):
                    return pool, cell
        finally:
            place.visitors -= 1
        message = (
            "the granted files, or the sandbox's own processes, kept changing while a worker was prepared"
        )
        raise CallRefused("cave_sandbox_guard_unsettled", message, "Try again once they have settled.")

    async def _take_from(self, pool: Pool, place: _Place) -> Cell | None:
        """None if the files changed under a cell while it was prepared, so that it is to be tried again."""
        masks = place.view()["masks"]
        try:
            cell = await pool.take()
        except PoolClosed:
            return None
        except SandboxError:
            if await place.settle() and place.view()["masks"] == masks:
                raise
            return None
        is_right = False
        try:
            is_right = await place.settle(cell) and not cell.could_start_a_hidden_program
        finally:
            if not is_right:
                pool.discard(cell)
        return cell if is_right else None

    def _visit(self, workspace: str | None) -> _Place:
        if self._is_closed:
            raise endings.closed()
        plan, repository, guard = self.plan, None, None
        if workspace or plan.trees:
            from ..workspace import guards  # a call with none of the host's folders never needs it

            repository = guards.reachable_repository(plan, workspace) if workspace else None
        place = self._places.pop((workspace, repository), None)
        if place is None:
            self._make_room()
            if workspace or plan.trees:
                guard = guards.hold_guard(plan, filter(None, (workspace, repository)))
            mode: BindMode = "write" if plan.rules.side_effects else "read"
            place = _Place((workspace, mode) if workspace else None, repository, guard)
        self._places[workspace, repository] = place
        place.visitors += 1
        return place

    def _make_room(self) -> None:
        for key, place in list(self._places.items()):
            cells = sum(pool.size for each in self._places.values() for pool in each.pools.values())
            if cells <= self._most_cells and len(self._places) < _MOST_WORKSPACES:
                return
            if not place.is_in_use:
                self._places.pop(key).close()
                self._released.update(filter(None, [place.guard]))

    async def _run_keeper(self, start: _Start, keeper: Keeper | None) -> None:
        try:
            retries = 3
            while True:
                level, keeper = self.level.name, keeper or Keeper()
                try:
                    await self._start_template(keeper, level)
                    break
                except IsolationError as error:
                    self.level.rule_out(level, error)
                except endings.Passing:
                    if not (retries := retries - 1):
                        raise
                failed, keeper = keeper, None
                await failed.aclose()
            start.keeper = keeper
            self.level.settle()
            start.done.set()
            await start.keeper.wait()
        except SandboxError as error:
            start.failure = error
        except OSError as error:
            start.failure = endings.host_exhausted(error)
        finally:
            self._start = None
            for place in self._places.values():
                place.close_pools()
            if keeper:
                await keeper.aclose()
            start.done.set()

    async def _start_template(self, keeper: Keeper, level: Level) -> None:
        if self._observer:
            self._nursery.start_soon(keeper.report_observations, self._observer.seen)
        blueprint = await in_thread(self._make_blueprint, level)
        place = self._visit(None)
        try:
            await place.settle()
        finally:
            place.visitors -= 1
        patience = max(self.plan.rules.limits.timeout, _SHORTEST_START)
        with trio.move_on_after(patience):
            return await keeper.start_template(blueprint, place.view(), make_program(self.plan, level))
        message = f"the libraries and sources.preload did not load within {patience:g}s"
        raise LimitExceeded("cave_sandbox_timeout", message, "Preload less, or raise limits.timeout.")

    def _make_blueprint(self, level: Level) -> Blueprint:
        if level == "landlock" and not os.path.exists(_CHILDREN):
            raise IsolationError(
                "cave_sandbox_child_process_containment_unavailable",
                f"a call's processes cannot be followed without {_CHILDREN}",
                "Use a kernel that was built with CONFIG_PROC_CHILDREN, or allow user namespaces.",
            )
        rules, files, environment, proxy_port = self.plan.rules, {}, {}, None
        if rules.network or rules.credentials:
            from ..egress import PROXY_ADDRESS, Egress

            egress = self._egress = self._egress or Egress(rules.network, rules.credentials, dict(os.environ))
            files, environment = egress.worker_files(), egress.worker_variables()
            proxy_port = PROXY_ADDRESS[1]
        return make_blueprint(
            self.plan,
            level=level,
            landlock_abi=landlock.kernel_abi(),
            extra_files=files,
            extra_environment=environment,
            proxy_port=proxy_port,
            watched=self._observer.syscalls if self._observer else frozenset(),
        )

    def close(self) -> None:
        self._is_closed = True
        for place in self._places.values():
            place.close()
            self._released.update(filter(None, [place.guard]))

    async def wait_for_guards(self) -> None:
        """After `close`, once the keeper has gone. They still judge what open sessions have left."""
        for guard in list(self._released):
            await guard.finish(None)
