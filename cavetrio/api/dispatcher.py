"""A sandbox's supervisor, together with its lock and its records."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from .. import loops
from ..audit.recorder import Recorder
from ..audit.records import Subject
from ..errors import SandboxError
from ..results import Result
from ..supervisor import failures
from ..supervisor.core import Seat, Supervisor
from ..supervisor.host_functions import HostFunctions
from ..supervisor.request import Request
from ..supervisor.run import Run
from ..supervisor.setup import Options, prepare

if TYPE_CHECKING:
    from ..supervisor.sessions.state import SessionState

R = TypeVar("R")


class Dispatcher:
    """Admits, runs and records requests. All its methods but `close` run where `serve` does."""

    def __init__(self, options: Options, host_functions: HostFunctions) -> None:
        self.supervisor = Supervisor(options, host_functions)
        self._recorder = Recorder(lambda: (self._policy_digest, self.supervisor.setup.level.name))
        self._sessions: set[SessionState] = set()

    async def serve(self) -> None:
        """Returns once it has been closed, every process has gone and every record is written."""
        try:
            await self.supervisor.serve()
        finally:
            with loops.cancel_scope(shield=True):
                for session in list(self._sessions):
                    await self._record_background(session)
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

    def run(self, subject: Subject, run: Run, seat: Seat | None = None) -> Awaitable[Result]:
        running = self.supervisor.run(run, seat)
        return self._record(subject, run, running) if self._recorder.is_on else running

    async def _record(self, subject: Subject, run: Run, running: Awaitable[Result]) -> Result:
        with self.supervisor.holding_open():
            return await self._recorder.record(subject, run, running)

    async def expose(
        self, subject: Subject, make_request: Callable[[], Request], session: SessionState, port: int
    ) -> int:
        async def expose() -> Result:
            with session.home.in_use():
                try:
                    return Result(await session.ports.expose(port, request))
                except OSError as error:
                    raise failures.host_exhausted(error) from None

        request = await self.admit(subject, make_request)
        exposed = await (self._record(subject, Run(request), expose()) if self._recorder.is_on else expose())
        return int(exposed.value)

    async def open_session(self, run: Run, session: SessionState) -> None:
        await self.supervisor.open_session(run, session)
        self._sessions.add(session)

    async def close_session(self, session: SessionState, ending: SandboxError | None = None) -> None:
        with self.supervisor.holding_open():
            await self.supervisor.close_session(session, ending)
            await self._record_background(session)

    async def _record_background(self, session: SessionState) -> None:
        """The connections and denials of a closed session that belong to none of its requests."""

        async def has_ended() -> Result:
            return Result()

        if session in self._sessions:
            self._sessions.remove(session)
            run = session.home.background()
            if run and (run.transcript.connections or run.transcript.denials) and self._recorder.is_on:
                await self._recorder.record(
                    Subject("background", None, session.id, session.labels), run, has_ended()
                )
