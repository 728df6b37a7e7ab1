"""Tasks that outlive the block which starts them."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from .running import cancel_scope
from .types import Arguments, CancelScope, TaskStarter


class TaskSet:
    """Some of a long-lived nursery's tasks, which can be cancelled apart from the rest."""

    def __init__(self, nursery: TaskStarter) -> None:
        self._nursery = nursery
        self._scopes: set[CancelScope] = set()
        self._is_cancelled = False

    def start_soon(
        self, function: Callable[[*Arguments], Coroutine[Any, Any, object]], /, *arguments: *Arguments
    ) -> None:
        async def run() -> None:
            with cancel_scope() as scope:
                self._scopes.add(scope)
                if self._is_cancelled:
                    scope.cancel()  # it still runs, so that it closes what it was given
                try:
                    await function(*arguments)
                finally:
                    self._scopes.remove(scope)

        self._nursery.start_soon(run)

    def cancel(self) -> None:
        self._is_cancelled = True
        for scope in list(self._scopes):
            scope.cancel()
