"""The way in to an open sandbox, for the public classes and for our own front ends."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from .. import loops
from ..audit.records import Subject
from ..results import Result
from ..supervisor.core import Seat
from ..supervisor.host_functions import HostFunctions, call_here
from ..supervisor.request import Request
from ..supervisor.run import Run
from ..supervisor.setup import Options
from .bridge import Bridge
from .dispatcher import Dispatcher
from .stream import Events, Stream


class Order(NamedTuple):
    """A request that has yet to be admitted. Its functions are called on the supervisor's loop."""

    subject: Subject
    make_request: Callable[[], Request]
    find_seat: Callable[[Request], Seat | None] = lambda _: None  # in a session


class Client:
    """Sends requests over a bridge."""

    def __init__(self, dispatcher: Dispatcher, bridge: Bridge) -> None:
        self.dispatcher = dispatcher
        self.supervisor = dispatcher.supervisor
        self.bridge = bridge

    def finish(self, order: Order, on_admission: Callable[[Run], object] = id) -> Awaitable[Result]:
        """Run a request to its end."""

        async def work() -> Result:
            on_admission(run := Run(await self.dispatcher.admit(order.subject, order.make_request)))
            return await self.dispatcher.run(order.subject, run, order.find_seat(run.request))

        return self.bridge.run(work)

    @asynccontextmanager
    async def follow(self, order: Order) -> AsyncIterator[Events]:
        """Run a request for as long as the block lasts, with its events as they happen."""
        started: list[Stream] = []

        async def start() -> None:
            stream = Stream(request := await self.dispatcher.admit(order.subject, order.make_request))
            perform = partial(self.dispatcher.run, order.subject, seat=order.find_seat(request))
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
