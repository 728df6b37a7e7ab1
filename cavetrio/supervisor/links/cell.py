"""The supervisor's hold on one cell, and on the worker that waits in it."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ... import loops
from ...linux.paths import have_changed
from ...wire import cell_messages as messages
from ...wire import layout, packets
from ...wire.frames import FrameReader
from ...wire.keeper_messages import ForkWorker, OpenCell, SetupFailed
from ...wire.message import Message
from ...workspace import CellGuard, HostFolders
from ..failures import FilesChanged
from .events import EventSet
from .keeper import KeeperHandle
from .worker import WorkerHandle

if TYPE_CHECKING:
    from ...wire.blueprint import CellPlan

T = TypeVar("T")
M = TypeVar("M", bound=Message)

# Seconds after which the sandbox's own processes count as stuck.
_PATIENCE = 15.0
_PATIENCE_TO_PREPARE = 60.0  # which can mean emptying a large scratch folder, or waiting behind many cells
_TRIES = 5

_MOST_UNANSWERED = 32  # messages; the link has room for a few hundred
_SLOW_TO_FREE = 256  # pages and files of a scratch filesystem


class CellGone(Exception):
    """The cell, or the keeper above it, has died."""


class CellHandle:
    """One cell's links and its current worker. `events` is an epoll of them all, so one wait is enough."""

    worker: WorkerHandle
    loopback: str | None
    _renewed: messages.Renewed

    def __init__(self, keeper: KeeperHandle, folders: HostFolders) -> None:
        self._keeper = keeper
        self._folders = folders
        self.guard: CellGuard | None = None
        self.unheard: deque[Message] = deque()  # what the cell said unasked while an answer was awaited
        self.is_thread = keeper.level == "landlock"  # of the keeper, rather than a process
        self._resources = ExitStack()
        self._is_live = False  # its workspace is a folder of the host's
        self._has_worker = False
        self._has_ended = False
        self._has_failed = False
        self.name_server: socket.socket | None = None
        self._to_join: list[int] = []
        self._ruleset_and_scratch: list[int] = []
        self._unanswered = 0
        self._emptying = loops.Semaphore(1)

    async def open(self, plan: CellPlan, shared: Sequence[int]) -> None:
        """With what another cell has `shared`, it joins that one's environment, and has no name server."""
        keep = self._resources
        self.events = EventSet()
        keep.callback(self.events.close)
        with ExitStack() as theirs:
            self.link, far_link = self._keeper.link_pair()
            keep.enter_context(self.link)
            keep.callback(self.hang_up)
            far_ends = [theirs.enter_context(far_link).fileno()]
            self.proxy_link, far_link = (
                self._keeper.link_pair()
            )  # brings the connections that we are to serve
            keep.enter_context(self.proxy_link)
            far_ends.append(theirs.enter_context(far_link).fileno())
            view = self._folders.view()
            self._is_live = view["workspace"] is not None
            if guard := self._folders.guard_a_cell():
                near_link, far_link = self._keeper.link_pair()
                far_ends.append(theirs.enter_context(far_link).fileno())
                guard.attach(near_link, view)
                keep.callback(guard.detach)
                self.guard = guard
            far_ends += shared
            start = partial(self._keeper.start_cell, OpenCell(plan, view, guard is not None), far_ends)
            await self._within(_PATIENCE_TO_PREPARE, start)
        _, handles = await self._until(messages.Made)
        if not shared:
            self.name_server = keep.enter_context(socket.socket(fileno=handles.pop()))
            self.name_server.setblocking(False)
        self._process, *self._to_join = handles
        keep.callback(packets.close_all, handles)
        self.watch_all()
        await self._until_ready()

    @property
    def scratch(self) -> int:
        """The temporary workspace. It can still be read after the cell has moved on to a new one."""
        return self._ruleset_and_scratch[1]

    @property
    def own_home(self) -> str:
        """The home folder in its scratch space, as its programs see it, wherever a policy points HOME."""
        return os.path.dirname(self._scratch_path()) + "/home" if self.is_thread else layout.HOME

    @property
    def has_lost_scratch(self) -> bool:
        """Whether a keeper has left, and taken a temporary workspace with it. It renames the folder first."""
        return self.is_thread and not self._is_live and self._scratch_path() != self._renewed.workspace

    def _scratch_path(self) -> str:
        return os.readlink(f"/proc/self/fd/{self.scratch}")

    @property
    def has_outdated_rules(self) -> bool:
        """At the landlock level, whether a folder that the rules depend on has changed."""
        return have_changed(self._renewed.folder_times)

    @property
    def workspace(self) -> str:
        """Its path, as the cell's programs see it."""
        return self._renewed.workspace

    def watch_all(self) -> None:
        """Have `events` watch the cell's own links, which a session takes out of it."""
        links = [each.fileno() for each in (self.link, self.proxy_link, self.name_server) if each]
        self.events.ignore(*links)
        self.events.watch(*links)

    def accept(self) -> socket.socket:
        """The next connection for the proxy. Raises BlockingIOError or ConnectionError if there is none."""
        try:
            _, (connection,) = packets.receive_bytes(self.proxy_link, 1)
        except EOFError:
            raise ConnectionAbortedError from None
        return socket.socket(fileno=connection)

    async def start_worker(
        self, *, imports_late: bool = True, likely_tool: str | None = None, has_time: bool = False
    ) -> None:
        """Have the template fork one. It goes on to prepare itself without us."""
        if self.guard:
            self.guard.note_new_worker()
        order = ForkWorker(
            self._renewed.workspace, self._renewed.variables, imports_late, likely_tool, has_time
        )
        with ExitStack() as on_failure, ExitStack() as always:
            channel, far_channel = socket.socketpair()
            on_failure.enter_context(channel).setblocking(False)
            always.enter_context(far_channel)
            report, far_report = self._keeper.link_pair()
            on_failure.enter_context(report)
            always.enter_context(far_report)
            near, far = [], []
            for _ in ("stdout", "stderr"):
                reader, writer = os.pipe()
                on_failure.callback(os.close, reader)
                always.callback(os.close, writer)
                os.set_blocking(reader, False)
                near.append(reader)
                far.append(writer)
            ruleset = self._ruleset_and_scratch[0]
            handles = [far_report.fileno(), ruleset, far_channel.fileno(), *far, *self._to_join]
            await self._within(_PATIENCE_TO_PREPARE, lambda: self._keeper.start_worker(order, handles))
            on_failure.pop_all()
        self.worker, self._has_worker, self._has_ended = WorkerHandle(channel, report, *near), True, False
        self.events.watch(*self.worker.descriptors)
        # No request may go to a worker that we could not kill.
        await self._within(_PATIENCE_TO_PREPARE, self._next_report)
        if not self.worker.is_known:
            raise CellGone

    async def _within(self, seconds: float, wait: Callable[[], Awaitable[T]]) -> T:
        """Wait for the sandbox's own processes. If they are stuck, end their keeper and raise `CellGone`.

        The time is split into several tries, so that a pause of the host itself uses up only one.
        """
        for _ in range(_TRIES):
            with loops.move_on_after(seconds / _TRIES):
                return await wait()
        await self._keeper.give_up()
        raise CellGone

    @property
    def is_behind(self) -> bool:
        """Whether many orders may be unread. Quick steps get no answer, so they can pile up."""
        return self._unanswered > _MOST_UNANSWERED

    async def catch_up(self) -> None:
        await loops.wait_writable(self.link)
        self._unanswered = 0

    def tell(self, order: Message, descriptors: Sequence[int] = ()) -> None:
        self._unanswered += 1
        with suppress(ConnectionError):  # the next read says that it has gone
            packets.send(self.link, order, descriptors)

    def receive_nowait(self) -> tuple[Message, list[int]]:
        try:
            message, descriptors = packets.receive_to_the_end(self.link)
        except EOFError:
            raise CellGone from None
        self._has_failed |= isinstance(message, SetupFailed)
        return message, descriptors

    async def _receive(self) -> tuple[Message, list[int]]:
        while True:
            try:
                return self.receive_nowait()
            except BlockingIOError:
                await loops.wait_readable(self.link)

    async def ask(self, question: Message, answer: type[M]) -> tuple[M, list[int]]:
        """The answer and its descriptors. All that the cell says before that is added to `unheard`."""

        async def listen() -> tuple[M, list[int]]:
            while True:
                message, descriptors = await self._receive()
                if isinstance(message, answer):
                    return message, descriptors
                self.unheard.append(message)

        self.tell(question)
        return await self._within(_PATIENCE, listen)

    async def end(self, *, measure: bool) -> messages.Ended | None:
        """Kill everything in the cell, and wait until it has gone. None if the cell did not say so itself."""
        if self._has_ended:
            return None
        self._has_ended = True
        if not measure:
            self.worker.kill()  # it may not have joined the cell yet
        try:
            return (await self.ask(messages.End(measure), messages.Ended))[0]
        except CellGone:
            await self.wait_until_emptied()
            return None

    async def wait_until_emptied(self) -> None:
        """After `CellGone`: wait until its processes have gone too."""
        async with self._emptying:
            with suppress(CellGone):
                await self._within(_PATIENCE, self._wait_until_empty)
        self.worker.kill()

    async def wait_for_exit(self, pidfd: int) -> None:
        """Of one of its processes that has been killed."""
        with suppress(CellGone):
            await self.within_patience(lambda: loops.wait_readable(pidfd))

    def within_patience(self, wait: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Wait for something that the cell should do promptly. Raises `CellGone` if it is stuck."""
        return self._within(_PATIENCE, wait)

    async def _wait_until_empty(self) -> None:
        # A cell that is a thread kills its processes before it reports a failure. Otherwise they have
        # all gone once this process has.
        if not (self._has_failed and self.is_thread):
            await loops.wait_readable(self._process)
        self.worker.kill()  # in case it had not joined, or the keeper was killed before it could do so
        await self.worker.wait()

    async def restart_worker(self) -> None:
        """Give a session a new interpreter among the same files, once nothing runs in the cell."""
        await self.wait_for_exit_report()
        old = self.worker
        self.events.ignore(*old.descriptors)
        try:
            await self.start_worker()
        finally:
            if self.worker is not old:
                old.close()

    def replace_worker(self, process: int) -> socket.socket:
        """A session's copy takes over, with the same output pipes. Returns its end of a new channel."""
        worker = self.worker
        worker.follow(process)
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.events.ignore(worker.report.fileno(), worker.channel.fileno())
        worker.channel.close()
        worker.channel, worker.frames, worker.exit = ours, FrameReader(), None
        self.events.watch(ours.fileno())
        return theirs

    async def _next_report(self) -> None:
        await loops.wait_readable(self.worker.report)
        self.worker.read_report()

    async def wait_for_exit_report(self) -> None:
        self.worker.read_report()
        try:
            while not self.worker.has_exited:
                await self._within(_PATIENCE, self._next_report)
        except CellGone:
            self.worker.has_exited = True

    async def clean(self) -> None:
        """Get ready for the next worker."""
        if self.guard:
            self.guard.note_masks_in_force()
        self.tell(messages.Renew())
        await self._until_ready()
        await self.wait_for_exit_report()
        self._drop_worker()
        self.unheard.clear()
        # What the last call left queued must not be served with the next call's rights.
        if self.events.poll(0):
            with suppress(BlockingIOError):
                while True:
                    self.accept().close()
            with suppress(BlockingIOError):
                while self.name_server:
                    self.name_server.recv(1)

    async def _until(self, kind: type[M]) -> tuple[M, list[int]]:
        while True:
            message, handles = await self._within(_PATIENCE_TO_PREPARE, self._receive)
            if isinstance(message, kind):
                self._unanswered = 0
                return message, handles
            if isinstance(message, SetupFailed):
                raise self._keeper.shortage_in(message) or FilesChanged(message.cause)

    async def _until_ready(self) -> None:
        message, handles = await self._until(messages.Ready)
        self.loopback = message.loopback
        if not isinstance(message, messages.Renewed):
            return
        self._renewed = message
        stale, self._ruleset_and_scratch = self._ruleset_and_scratch, handles
        if stale and not self.is_thread and _is_slow_to_free(stale[1]):
            with loops.cancel_scope(shield=True):
                await loops.in_thread(packets.close_all, stale)
        else:
            packets.close_all(stale)

    def _drop_worker(self) -> None:
        if self._has_worker:
            self._has_worker = False
            self.events.ignore(*self.worker.descriptors)
            self.worker.close()

    def hang_up(self) -> None:
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)  # closing would do nothing while a fork of the host holds it

    def close(self) -> None:
        """Hang up. The cell exits when it sees that, and its worker dies with it."""
        if not self._keeper.is_ours:
            return
        self._drop_worker()
        packets.close_all(self._ruleset_and_scratch)
        self._ruleset_and_scratch = []
        self._resources.close()


def _is_slow_to_free(scratch: int) -> bool:
    """Closing the last descriptor of a filesystem in memory frees all that is in it."""
    space = os.fstatvfs(scratch)
    return space.f_blocks - space.f_bfree + space.f_files - space.f_ffree > _SLOW_TO_FREE
