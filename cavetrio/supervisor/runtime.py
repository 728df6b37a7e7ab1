"""A runtime: an interpreter with its imports and its seccomp filter, and the keeper that runs it."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from .. import loops
from ..errors import IsolationError, LimitExceeded, SandboxError
from ..linux import landlock
from ..policy.compiling.blueprints import make_blueprint, make_cell_plan, make_program
from ..policy.compiling.plan import Plan
from ..policy.language.model import Limits
from ..workspace import Placement
from . import failures
from .levels import LevelChoice
from .links.keeper import KeeperHandle
from .pools import FrozenCellPlan, Host, Lease, PoolKey, Pools
from .setup import Observer

if TYPE_CHECKING:
    from ..egress import Egress
    from ..wire.blueprint import Blueprint, Level

_CHILDREN = "/proc/thread-self/children"
_SHORTEST_START = 30.0  # seconds that libraries have to load, however short the calls' timeout
_PAUSES = (0, 0.01, 0.03, 0.1, 0.3, 1.0)  # seconds between tries, in which a dying keeper can finish


def runtime_key(plan: Plan) -> Hashable:
    """Equal for plans that can share a template, because it has just what each alone would give it.

    Limits and the list of destinations are applied in each cell, and a template has no network. But it does
    hold the proxy's variables, and the certificate of a proxy that reads requests.
    """
    rules, destinations = plan.rules, bool(plan.rules.network)
    if rules.network:
        from ..egress.rules import intercepts

        if intercepts(rules.network, rules.credentials):
            return plan.role, attrs.evolve(rules, limits=Limits())
    return plan.role, attrs.evolve(rules, limits=Limits(), network=()), destinations


@attrs.define
class Common:
    """What all the runtimes of one sandbox have in common."""

    level: LevelChoice
    nursery: loops.Nursery
    most_cells: int  # for each runtime, beyond which idle pools are closed
    observer: Observer | None
    user_namespace: int | None = None  # the first keeper's, which the others join


class _Start:
    """One attempt to start a keeper."""

    def __init__(self) -> None:
        self.done = loops.new_event()
        self.keeper: KeeperHandle | None = None
        self.failure: Exception | None = None


class Runtime:
    """Serves the plans that have one `runtime_key`. Its keeper starts when it is first needed."""

    def __init__(self, plans: Sequence[Plan], common: Common) -> None:
        self._plans = plans
        self._common = common
        self._pools = Pools(plans[0], common.nursery, common.most_cells, self.keeper)
        self._egresses: dict[Hashable, Egress] = {}
        self._cell_plans: dict[Plan, FrozenCellPlan] = {}
        self._start: _Start | None = None

    def egress_for(self, plan: Plan) -> Egress:
        """The proxy's settings. A plan without a network has some too, so that a tool can hear why."""
        from ..egress import Egress

        key = network, credentials = plan.rules.network, plan.rules.credentials
        if key not in self._egresses:
            self._egresses[key] = Egress(network, credentials, dict(os.environ) if any(key) else {})
        return self._egresses[key]

    async def keeper(self, launched: KeeperHandle | None = None) -> KeeperHandle:
        """The running keeper. One is started if there is none, and goes on starting if we are cancelled."""
        if self._start is None:
            self._start = _Start()
            self._common.nursery.start_soon(self._run_keeper, self._start, launched)
        start = self._start
        if not start.done.is_set():
            await start.done.wait()
        if start.keeper is None:
            raise start.failure or failures.closed()
        return start.keeper

    async def take(
        self,
        plan: Plan,
        path: str | None,
        *,
        imports_late: bool,
        host: Host | None = None,
        scratch: int | None = None,
    ) -> Lease:
        """A cell under this plan, whose view of the workspace at `path` is right as of now."""
        if (cell_plan := self._cell_plans.get(plan)) is None:
            cell_plan = tuple(make_cell_plan(plan.rules, proxy_port=_proxy_port(plan)).items())
            self._cell_plans[plan] = cell_plan
        if scratch is not None:
            cell_plan = tuple((dict(cell_plan) | {"scratch": scratch}).items())
        key = PoolKey(cell_plan, imports_late, host)
        for pause in _PAUSES:
            try:
                return await self._pools.take(path, key)
            except failures.ProcessLost:  # nothing of the call has run yet
                await loops.sleep(pause)
        return await self._pools.take(path, key)

    def dismiss(self, host: Host) -> None:
        """Close the cells that have joined this host's environment."""
        self._pools.dismiss(host)

    async def _run_keeper(self, start: _Start, keeper: KeeperHandle | None) -> None:
        choice = self._common.level
        try:
            retries = 3
            while True:
                level, keeper = choice.name, keeper or KeeperHandle()
                try:
                    await self._start_template(keeper, level)
                    break
                except IsolationError as error:
                    choice.rule_out(level, error)
                except failures.TransientFailure:
                    if not (retries := retries - 1):
                        raise
                failed, keeper = keeper, None
                await failed.aclose()
            start.keeper = keeper
            choice.settle()
            start.done.set()
            await keeper.wait()
        except SandboxError as error:
            start.failure = error
        except OSError as error:
            start.failure = failures.host_exhausted(error)
        finally:
            self._start = None
            self._pools.forget_keeper()
            if keeper:
                await keeper.aclose()
            start.done.set()

    async def _start_template(self, keeper: KeeperHandle, level: Level) -> None:
        common, plan = self._common, self._plans[0]
        if common.observer:
            common.nursery.start_soon(keeper.report_observations, common.observer.seen)
        blueprint = await loops.in_thread(self._make_blueprint, level)
        view = await self._pools.settled_view(Placement())
        patience = max(_SHORTEST_START, *(each.rules.limits.timeout for each in self._plans))
        with loops.move_on_after(patience):
            await keeper.start_template(blueprint, view, make_program(plan, level), common.user_namespace)
            if level == "namespaces" and common.user_namespace is None:
                common.user_namespace = keeper.open_user_namespace()
            return
        message = f"the libraries and sources.preload did not load within {patience:g}s"
        raise LimitExceeded("cave_sandbox_timeout", message, "Preload less, or raise limits.timeout.")

    def _make_blueprint(self, level: Level) -> Blueprint:
        if level == "landlock" and not os.path.exists(_CHILDREN):
            raise IsolationError(
                "cave_sandbox_child_process_containment_unavailable",
                f"a call's processes cannot be followed without {_CHILDREN}",
                "Use a kernel that was built with CONFIG_PROC_CHILDREN, or allow user namespaces.",
            )
        files, variables, observer = {}, {}, self._common.observer
        if _proxy_port(self._plans[0]):
            egress, *_ = map(self.egress_for, self._plans)  # all of them now, as making one can block
            files, variables = egress.worker_files(), egress.worker_variables()
        return make_blueprint(
            self._plans[0],
            level=level,
            landlock_abi=landlock.kernel_abi(),
            extra_files=files,
            extra_environment=variables,
            disk=min(plan.rules.limits.disk for plan in self._plans),
            watched=observer.syscalls if observer else frozenset(),
        )

    def close(self) -> None:
        """Close the cells. The keeper goes when the nursery is cancelled."""
        self._pools.close()

    async def wait_for_guards(self) -> None:
        """After `close`, once the keeper has gone. They still judge what open sessions have left."""
        await self._pools.wait_for_guards()


def _proxy_port(plan: Plan) -> int | None:
    if not (plan.rules.network or plan.rules.credentials):
        return None
    from ..egress import PROXY_ADDRESS

    return PROXY_ADDRESS[1]


class Runtimes:
    """All the runtimes of one sandbox."""

    def __init__(self, groups: dict[Hashable, list[Plan]], common: Common) -> None:
        self._by_key = {key: Runtime(plans, common) for key, plans in groups.items()}
        self._by_plan: dict[Plan, Runtime] = {}
        self._common = common

    def of(self, plan: Plan) -> Runtime:
        if (runtime := self._by_plan.get(plan)) is None:
            runtime = self._by_plan[plan] = self._by_key[runtime_key(plan)]
        return runtime

    def close(self) -> None:
        for runtime in self._by_key.values():
            runtime.close()

    async def wait_closed(self) -> None:
        """After `close`, once the keepers have gone."""
        if self._common.user_namespace is not None:
            os.close(self._common.user_namespace)
            self._common.user_namespace = None
        for runtime in self._by_key.values():
            await runtime.wait_for_guards()


def group_by_runtime(plans: Iterable[Plan]) -> dict[Hashable, list[Plan]]:
    groups: dict[Hashable, list[Plan]] = {}
    for plan in plans:
        groups.setdefault(runtime_key(plan), []).append(plan)
    return groups
