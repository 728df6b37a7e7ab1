"""Starts pools of threads and processes again, after a fork or a kill has taken their workers away.

None of these libraries has a public way to do it, so each pool is initialised anew from its own settings.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ..wire.objects import loaded_class

_KILLED = -9
_LOST_WORK = "its thread or process was killed with a step, or was started by a preloaded module"
_LOKY = ("loky", "joblib.externals.loky")
_TRACKERS = ("multiprocessing.resource_tracker", *(f"{each}.backend.resource_tracker" for each in _LOKY))


def _kinds() -> tuple[Any, ...]:
    return (
        loaded_class("concurrent.futures.thread", "ThreadPoolExecutor"),
        loaded_class("concurrent.futures.process", "ProcessPoolExecutor"),
        loaded_class("multiprocessing.pool", "Pool"),
        loaded_class("subprocess", "Popen"),
        loaded_class("concurrent.futures.thread", "_WorkItem"),
    )


def find_pools() -> list[Any]:
    """Find the pools, single child processes, and the work that executors' threads have been given."""
    kinds = _kinds()
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)] if any(kinds) else []


def restart_after_fork(pools: Collection[Any], exit_codes: Mapping[int, int]) -> None:
    """Restart pools in a fork, which lacks its parent's threads and children. `exit_codes` are by pid."""
    if process := sys.modules.get("multiprocessing.process"):
        process._children.clear()
    for name in _LOKY:
        if loky := sys.modules.get(f"{name}.reusable_executor"):
            loky._executor = None  # type: ignore[attr-defined]
    _forget_helpers(all_are_gone=True)
    threads, processes, pool_kind, child, work = _kinds()
    for pool in pools:
        with suppress(Exception):  # it was never fully made, or there is no room for its workers
            if isinstance(pool, threads):
                pool._threads, pool._idle_semaphore = set(), sys.modules["threading"].Semaphore(0)
                pool._work_queue = type(pool._work_queue)()
            elif isinstance(pool, processes) and pool._executor_manager_thread:
                _restart_executor(pool)
            elif isinstance(pool, pool_kind):
                _restart_pool(pool)
            elif isinstance(pool, child) and pool.returncode is None:
                pool.returncode = exit_codes.get(pool.pid, _KILLED)  # or it would pass for a success
    # Last, as a future's callbacks may use the pools.
    for future in [each.future for each in pools if isinstance(each, work)]:
        future._condition._at_fork_reinit()
        if not future.done():
            future.set_exception(RuntimeError(_LOST_WORK))


def restart_after_interrupt(stopped: Collection[Any]) -> None:
    """Restart the pools that depended on the `stopped` threads, or on a process killed with the step."""
    for name in _LOKY:
        loky = sys.modules.get(f"{name}.reusable_executor")
        if loky and getattr(loky._executor, "_executor_manager_thread", None) in stopped:
            loky._executor = None  # type: ignore[attr-defined]
    _forget_helpers(all_are_gone=False)
    _, processes, pool_kind, *_ = _kinds()
    for pool in find_pools():
        with suppress(Exception):  # as above
            if isinstance(pool, processes) and (pool._executor_manager_thread in stopped or pool._broken):
                _restart_executor(pool)
            elif isinstance(pool, pool_kind) and pool._worker_handler in stopped:
                _restart_pool(pool)


def _restart_executor(executor: Any) -> None:
    if executor._shutdown_thread and not executor._broken:
        return
    unfinished = [item.future for item in executor._pending_work_items.values()]
    sys.modules["concurrent.futures.process"].ProcessPoolExecutor.__init__(
        executor,
        executor._max_workers,
        executor._mp_context,
        executor._initializer,
        executor._initargs,
        max_tasks_per_child=executor._max_tasks_per_child,
    )
    for future in unfinished:
        if not future.done():
            future.set_exception(RuntimeError(_LOST_WORK))


def _restart_pool(pool: Any) -> None:
    module = sys.modules["multiprocessing.pool"]
    for result in list(pool._cache.values()):
        if isinstance(result, module.ApplyResult):
            result._success, result._value = False, RuntimeError(_LOST_WORK)
            result._event.set()
        else:  # an iterator of `imap`
            result._items.append((False, RuntimeError(_LOST_WORK)))
            result._length = result._index
    pool._cache.clear()
    if pool._state != module.RUN:
        return
    pool._terminate.cancel()  # it would wait for locks that the dead hold
    settings = pool._processes, pool._initializer, pool._initargs, pool._maxtasksperchild, pool._ctx
    module.Pool.__init__(pool, *settings)


def _forget_helpers(*, all_are_gone: bool) -> None:
    """Forget the libraries' helper processes, so that they are started again without a warning."""
    for name in _TRACKERS:
        tracker: Any = getattr(sys.modules.get(name), "_resource_tracker", None)
        if tracker and tracker._fd is not None and (all_are_gone or not tracker._check_alive()):
            tracker._fd = tracker._pid = None
    if all_are_gone and (forkserver := sys.modules.get("multiprocessing.forkserver")):
        forkserver._forkserver._forkserver_pid = None
