"""What the one run loop needs of whatever carries a request out."""

from __future__ import annotations

from typing import Protocol

from .. import loops
from ..errors import SandboxError
from ..results import Usage
from .exchange import Exchange
from .run import Run


class Executor(Protocol):
    """Provides the worker for one request, and deals with it afterwards. The methods are in their order."""

    async def begin(self, run: Run, nursery: loops.Nursery) -> Exchange:
        """Wait until a worker is ready for the request. If this returns, all the others are called."""

    async def stop(self, run: Run, exchange: Exchange, seconds: float) -> Usage:
        """See to it that nothing which may not go on is still running. It cannot be cancelled."""

    @property
    def may_have_left_files(self) -> bool: ...

    async def release(self, run: Run, exchange: Exchange) -> None:
        """The workspace has been read, and the cell may be used again. It cannot be cancelled."""

    def explain(self, error: SandboxError) -> SandboxError:
        """The error that the caller is to get."""
