"""A session: an environment that is kept, with an interpreter whose state lasts from step to step."""

from __future__ import annotations

import os
from contextlib import suppress

from .. import loops
from ..errors import CallRefused
from ..results import Result
from . import failures
from .endings.conclude import conclude
from .environment import Environment
from .executors.fresh_worker import FreshWorker
from .executors.interpreter import KeptInterpreter
from .links.cell import CellGone, Invitation
from .pools import Lease
from .request import OpenInterpreter, Step
from .run import Run


class SessionState:
    """The supervisor's side of a session. Its interpreter's cell holds the files and the loopback."""

    _home: Lease
    _interpreter: KeptInterpreter

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.id = os.urandom(8).hex()
        self.turn = loops.Semaphore(1)
        self.is_open = False

    async def open(self, background: loops.Nursery, run: Run) -> Result:
        opening = run.request
        assert isinstance(opening, OpenInterpreter)
        with run.stoppable(loops.cancel_scope()):
            self._home = await self._environment.take(opening)
            # They belong to the session, so that one step can use what another has opened.
            self._connections = loops.TaskSet(background)
            proxy = self._environment.link_to_proxy(run, self._home.cell, self._connections)
            self._interpreter = KeptInterpreter(opening, self._home.cell, proxy)
            self._environment.host, self.is_open = self, True
            exchange = await self._interpreter.savepoint.open(run.transcript)
            if not self._interpreter.savepoint.is_saved:
                conclude(run, await exchange.outcome())
                raise failures.invalid_output("the session did not start afresh")
            return Result()
        raise failures.closed()

    def check_alive(self) -> None:
        if self._environment.host:
            self._interpreter.savepoint.check_alive()

    async def perform(self, run: Run) -> Result:
        """Run a step or a command, in its turn."""
        savepoint = self._interpreter.savepoint
        if isinstance(run.request, Step):
            return await self._environment.run(run, self._interpreter)
        savepoint.check_alive()
        savepoint.confirm(savepoint.unconfirmed)
        return await self._environment.run(run, FreshWorker(self._environment))

    async def invite(self) -> Invitation:
        with loops.cancel_scope(shield=True), suppress(CellGone):
            return await self._home.cell.share()
        raise await self._interpreter.savepoint.lose("its sandbox died")

    def is_unconfirmed(self, run: Run) -> bool:
        """Whether this step has finished, and can still be undone."""
        return self._interpreter.savepoint.unconfirmed is run

    def confirm(self, run: Run) -> None:
        """The caller has the step's outcome."""
        self._interpreter.savepoint.confirm(run)

    async def undo(self, run: Run) -> None:
        """The caller was cancelled. If the step had finished by then, it is stopped all the same."""
        if self.is_unconfirmed(run) and not self._interpreter.savepoint.ending and self.turn.try_acquire():
            try:
                await self._interpreter.undo(run)
            finally:
                self.turn.release()

    def refuse_more(self) -> None:
        if self.is_open:
            self._interpreter.savepoint.ending = failures.closed(CallRefused, "session")

    async def end(self) -> None:
        """Once its runs have been stopped. Returns when nothing that the session started still runs."""
        with loops.cancel_scope(shield=True):
            async with self.turn:
                if self.is_open:
                    cell = self._home.cell
                    await cell.end(measure=False)
                    if cell.guard:
                        await cell.guard.refusals()
                    self.release()

    def release(self) -> None:
        """Give its cells back."""
        if self.is_open:
            self.is_open = False
            savepoint = self._interpreter.savepoint
            savepoint.ending = savepoint.ending or failures.closed()
            savepoint.close()
            self._connections.cancel()
            self._environment.dismiss_guests()
            self._home.pool.release(self._home.cell)
