"""A sandbox's supervisor, together with its lock and its records."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TypeVar

from .. import loops
from ..audit.recorder import Recorder
from ..audit.records import Subject
from ..results import Result
from ..supervisor import failures
from ..supervisor.core import Supervisor
from ..supervisor.host_functions import HostFunctions
from ..supervisor.request import Request
from ..supervisor.run import Run
from ..supervisor.session import SessionState
from ..supervisor.setup import Options, prepare

R = TypeVar("R", bound=Request)


class Dispatcher:
    """Admits, runs and records requests. All its methods but `close` run where `serve` does."""

    def __init__(self, options: Options, host_functions: HostFunctions) -> None:
        self.supervisor = Supervisor(options, host_functions)
        self._recorder = Recorder(lambda: (self._policy_digest, self.supervisor.setup.level.name))

    async def serve(self) -> None:
        """Returns once it has been closed, every process has gone and every record is written."""
        try:
            await self.supervisor.serve()
        finally:
            with loops.cancel_scope(shield=True):
                await self._recorder.aclose()

    def close(self) -> None:
        self.supervisor.close()

    async def open(self) -> None:
        options = self.supervisor.options
        await loops.checkpoint_if_cancelled()
        self.supervisor.check_open()
        if options.audit is not None:
            self._recorder.open_log(options.audit)
        if options.lock is None:
            return await self.supervisor.open(partial(prepare, options))
        from ..lock.file import Lock

        lock = Lock(options.lock)
        await self.supervisor.open(partial(prepare, options, lock.check_inputs))
        lock.check_tools(self.supervisor.tools)

    @cached_property
    def _policy_digest(self) -> str:
        from ..lock.fingerprints import digest, of_settings

        setup = self.supervisor.setup
        return digest(of_settings(setup.policy, setup.staged.root))

    async def admit(self, subject: Subject | None, make_request: Callable[[], R]) -> R:
        """Make a request. A refusal is recorded, if there is a `subject` to record."""
        try:
            self._recorder.check()
            self.supervisor.check_open()
            try:
                return make_request()
            except OSError as error:
                raise failures.host_exhausted(error) from None
        except Exception as error:
            if subject and self._recorder.is_on and self.supervisor.is_ours:
                await self._recorder.record_refusal(subject, error)
            raise

    def run(self, subject: Subject, run: Run, session: SessionState | None = None) -> Awaitable[Result]:
        return (
            self._record(subject, run, session) if self._recorder.is_on else self.supervisor.run(run, session)
        )

    async def _record(self, subject: Subject, run: Run, session: SessionState | None) -> Result:
        with self.supervisor.holding_open():
            return await self._recorder.record(subject, run, self.supervisor.run(run, session))
