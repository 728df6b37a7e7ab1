"""The way in to an open sandbox, for the public classes and for our own front ends."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from .. import loops
from ..audit.records import Subject
from ..results import Result
from ..supervisor.host_functions import HostFunctions, call_here
from ..supervisor.request import Request
from ..supervisor.run import Run
from ..supervisor.session import SessionState
from ..supervisor.setup import Options
from .bridge import Bridge
from .dispatcher import Dispatcher
from .stream import Events, Stream


class Client:
    """Sends requests over a bridge. `make_request` is called on the supervisor's loop, and may refuse."""

    def __init__(self, dispatcher: Dispatcher, bridge: Bridge) -> None:
        self.dispatcher = dispatcher
        self.supervisor = dispatcher.supervisor
        self.bridge = bridge

    def finish(
        self, subject: Subject, make_request: Callable[[], Request], session: SessionState | None = None
    ) -> Awaitable[Result]:
        """Run a request to its end."""

        async def work() -> Result:
            run = Run(await self.dispatcher.admit(subject, make_request))
            return await self.dispatcher.run(subject, run, session)

        return self.bridge.run(work)

    @asynccontextmanager
    async def follow(
        self, subject: Subject, make_request: Callable[[], Request], session: SessionState | None = None
    ) -> AsyncIterator[Events]:
        """Run a request for as long as the block lasts, with its events as they happen."""
        started: list[Stream] = []

        async def start() -> None:
            stream = Stream(await self.dispatcher.admit(subject, make_request))
            perform = partial(self.dispatcher.run, subject, session=session)
            self.supervisor.nursery.start_soon(stream.perform, perform)
            started.append(stream)

        try:
            await self.bridge.run(start)
            yield Events(started[0], self.bridge)
        finally:
            if started and not started[0].has_concluded:
                await self.bridge.run(started[0].stop, shield=True)


@asynccontextmanager
async def open_client(
    options: Options, host_functions: Mapping[str, Callable[..., Any]] | None = None
) -> AsyncIterator[Client]:
    """Open a sandbox on the running loop, which may be trio's or asyncio's."""
    if loops.is_trio():
        from .trio_host import serving

        on_host = call_here
    else:
        from .asyncio_host import call_in_a_plain_task as on_host
        from .asyncio_host import serving
    dispatcher = Dispatcher(options, HostFunctions(host_functions or {}, on_host))
    async with serving(dispatcher) as bridge:
        await bridge.run(dispatcher.open)
        yield Client(dispatcher, bridge)
