"""The supervisor's hold on one cell, and on the worker that waits in it."""

from __future__ import annotations

import os
import select
import socket
import stat
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from ..linux.paths import have_changed
from ..linux.processes import cpu_seconds_of, kill_by_pidfd, proc_field, read_proc
from ..wire import packets
from ..wire.frames import EXIT_REPORT, FrameReader
from .keeper import FilesChanged, Keeper
from .threads import in_thread

if TYPE_CHECKING:
    from ..wire.blueprint import Masks, View
    from ..workspace.guards import CellLink, Guard

T = TypeVar("T")

# Seconds after which the sandbox's own processes count as stuck.
_PATIENCE = 15.0
_PATIENCE_TO_PREPARE = 60.0  # which can mean emptying a large scratch folder, or waiting behind many cells
_TRIES = 5

_MOST_UNANSWERED = 32  # messages; the link has room for a few hundred

_STATUS_SIZE = 16384


class CellGone(Exception):
    """The cell, or the keeper above it, has died."""


class Worker:
    """The supervisor's ends of a worker's descriptors. None of them blocks."""

    def __init__(self, channel: socket.socket, report: socket.socket, stdout: int, stderr: int) -> None:
        self.channel = channel
        self.report = report  # from the template
        self.stdout = stdout
        self.stderr = stderr
        self.frames = FrameReader()
        self.has_exited = False
        self.exit: tuple[int, float, int] | None = None  # wait status, CPU seconds, peak memory
        self._handle: int | None = None
        self._pid = 0
        self._status: int | None = None  # opened ahead of the call, as that is half the cost of reading it

    def read_report(self) -> None:
        """Take the template's next message, if there is one: first a pidfd, then the exit report."""
        if self.has_exited:
            return None
        try:
            data, descriptors = packets.receive_bytes(self.report, 64)
        except BlockingIOError:
            return None
        except EOFError:
            data, descriptors = b"", []
        if self._handle is None and len(descriptors) == 1:
            return self.follow(descriptors[0])
        packets.close_all(descriptors)
        self.has_exited = True
        self.exit = EXIT_REPORT.unpack(data) if len(data) == EXIT_REPORT.size else None

    def follow(self, process: int) -> None:
        """Take this pidfd to be the worker's."""
        self._forget_process()
        self._handle = process
        self._pid = proc_field(read_proc(f"/proc/self/fdinfo/{process}"), b"Pid")
        with suppress(FileNotFoundError, ProcessLookupError):  # it has died already
            self._status = os.open(f"/proc/{self._pid}/status", os.O_RDONLY)

    def _forget_process(self) -> None:
        packets.close_all([each for each in (self._handle, self._status) if each is not None])
        self._handle = self._status = None
        self._pid = 0

    @property
    def is_known(self) -> bool:
        return self._handle is not None

    def cpu_seconds(self) -> float | None:
        """None if that can no longer be told."""
        return None if self._status is None else cpu_seconds_of(self._pid)

    def measure(self) -> tuple[float, int] | None:
        """Its CPU seconds and peak memory."""
        if (cpu_seconds := self.cpu_seconds()) is None or self._status is None:
            return None
        try:
            return cpu_seconds, proc_field(os.pread(self._status, _STATUS_SIZE, 0), b"VmHWM") * 1024
        except OSError:
            return None

    def kill(self) -> None:
        assert self._handle is not None
        kill_by_pidfd(self._handle)

    async def wait(self) -> None:
        assert self._handle is not None
        await trio.lowlevel.wait_readable(self._handle)

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.channel.fileno(), self.report.fileno(), self.stdout, self.stderr

    def close(self) -> None:
        self.channel.close()
        self.report.close()
        packets.close_all([self.stdout, self.stderr])
        self._forget_process()


class _Gate:
    """Where the keeper delivers the connections that the supervisor is to serve."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self.fileno = link.fileno

    def accept(self) -> tuple[socket.socket, None]:
        try:
            _, (connection,) = packets.receive_bytes(self._link, 1)
        except EOFError:
            raise ConnectionAbortedError from None
        return socket.socket(fileno=connection), None


class Cell:
    """`events` is an epoll of all that a call listens to, so that it takes one task and one wait."""

    worker: Worker
    gate: _Gate
    name_server: socket.socket

    def __init__(self, keeper: Keeper, guard: Guard | None) -> None:
        self._keeper = keeper
        self._guard = guard
        self.guard_link: CellLink | None = None
        self._masks: Masks | None = None  # those that the waiting worker's Landlock rules allow for
        self._adoptions = 0  # the guard's, when that worker was started
        self._resources = ExitStack()
        self._has_worker = False
        self._has_ended = False
        self._watched: set[int] = set()
        self._to_join: list[int] = []
        self._folder_times: list[tuple[str, int]] = []
        self._renewed: list[int] = []  # the Landlock ruleset, and the scratch workspace
        self._setting: dict[str, Any] = {}
        self._has_failed = False
        self._unanswered = 0

    async def open(self, view: View, borrowed: Sequence[int]) -> None:
        keep = self._resources
        self.events = keep.enter_context(select.epoll())
        self.link, theirs = self._keeper.link_pair()
        keep.enter_context(self.link)
        keep.callback(self._hang_up)
        with theirs:
            gate, far_gate = self._keeper.link_pair()
            self.gate = _Gate(keep.enter_context(gate))
            with far_gate, ExitStack() as always:
                links = [theirs.fileno(), far_gate.fileno()]
                if guard := self._guard:
                    near_guard, far_guard = self._keeper.link_pair()
                    links.append(always.enter_context(far_guard).fileno())
                    self.guard_link, self._masks = guard.attach(near_guard), view["masks"]
                    keep.callback(guard.detach, self.guard_link)
                start = partial(self._keeper.start_cell, view, [*links, *borrowed], is_guarded=bool(guard))
                await self._within(_PATIENCE_TO_PREPARE, start)
        _, handles = await self._until("made")
        self._process, name_server, *self._to_join = handles
        keep.callback(packets.close_all, [self._process, *self._to_join])
        self.name_server = keep.enter_context(socket.socket(fileno=name_server))
        self.name_server.setblocking(False)
        for each in (self.link, self.gate, self.name_server):
            self.watch(each.fileno())
        await self._until_ready()

    @property
    def is_thread(self) -> bool:
        return len(self._to_join) == 1  # a door, in place of namespaces

    @property
    def scratch(self) -> int:
        """The temporary workspace. It can still be read after the cell has moved on to a new one."""
        return self._renewed[1]

    @property
    def has_lost_scratch(self) -> bool:
        """A keeper that leaves takes the folders on the host's disk with it. It renames each one first."""
        return self.is_thread and os.readlink(f"/proc/self/fd/{self.scratch}") != self._setting["workspace"]

    def set_in_use(self, is_in_use: bool) -> None:
        if self.guard_link:
            self.guard_link.is_in_use = is_in_use

    def _modes_of_newly_hidden(self) -> list[int]:
        if self._guard is None or (masks := self._guard.masks) is self._masks:
            return []
        before = {stamp[0] for stamp in self._masks["hidden"].values()} if self._masks else set()
        return [stamp[3] for stamp in masks["hidden"].values() if stamp[0] not in before]

    @property
    def could_start_a_hidden_program(self) -> bool:
        """At the landlock level, only the worker's own rules keep it from that."""
        return self.is_thread and any(
            stat.S_ISDIR(mode) or mode & 0o111 for mode in self._modes_of_newly_hidden()
        )

    @property
    def could_hold_a_guarded_file(self) -> bool:
        """If its waiting worker has run the user's modules."""
        has_adopted = self._guard is not None and self._guard.adoptions != self._adoptions
        return has_adopted or bool(self._modes_of_newly_hidden())

    async def settle_guards(self) -> None:
        """Before anything runs: wait until the cell's masks are right as of now."""
        if self._guard:
            await self._guard.settle(self.guard_link)

    async def guard_refusals(self) -> dict[tuple[str, str], str | None]:
        """After a call or a step: wait until the guard has judged what it left. It cannot be cancelled."""
        return await self._guard.finish(self.guard_link) if self._guard else {}

    def watch(self, descriptor: int) -> None:
        self.events.register(descriptor, select.EPOLLIN)
        self._watched.add(descriptor)

    def ignore(self, descriptor: int) -> None:
        if descriptor in self._watched:
            self._watched.remove(descriptor)
            self.events.unregister(descriptor)

    async def start_worker(self, options: dict[str, Any]) -> None:
        """Have the template fork one. It goes on to prepare itself without us."""
        self._adoptions = self._guard.adoptions if self._guard else 0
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
            handles = [far_report.fileno(), self._renewed[0], far_channel.fileno(), *far, *self._to_join]
            options = options | self._setting
            await self._within(_PATIENCE_TO_PREPARE, lambda: self._keeper.start_worker(options, handles))
            on_failure.pop_all()
        self.worker, self._has_worker, self._has_ended = Worker(channel, report, *near), True, False
        for descriptor in self.worker.descriptors:
            self.watch(descriptor)
        # No request may go to a worker that we could not kill.
        await self._within(_PATIENCE_TO_PREPARE, self._next_report)
        if not self.worker.is_known:
            raise CellGone

    async def _within(self, seconds: float, wait: Callable[[], Awaitable[T]]) -> T:
        """Wait for the sandbox's own processes. If they are stuck, end their keeper and raise `CellGone`.

        The time is split into several tries, so that a pause of the host itself uses up only one.
        """
        for _ in range(_TRIES):
            with trio.move_on_after(seconds / _TRIES):
                return await wait()
        await self._keeper.give_up()
        raise CellGone

    @property
    def is_behind(self) -> bool:
        """Quick steps get no answer from the cell, so they can pile up while it is busy."""
        return self._unanswered > _MOST_UNANSWERED

    async def catch_up(self) -> None:
        await trio.lowlevel.wait_writable(self.link)
        self._unanswered = 0

    def tell(self, *message: object) -> None:
        self._unanswered += 1
        with suppress(ConnectionError):  # the next read says that it has gone
            packets.send(self.link, message)

    def receive_nowait(self) -> tuple[tuple[Any, ...], list[int]]:
        try:
            message, descriptors = packets.receive_to_the_end(self.link)
        except EOFError:
            raise CellGone from None
        self._has_failed |= message[0] == "failed"
        return message, descriptors

    async def _receive(self) -> tuple[tuple[Any, ...], list[int]]:
        while True:
            try:
                return self.receive_nowait()
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self.link)

    async def ask(self, *message: object, until: str) -> tuple[list[tuple[Any, ...]], list[int]]:
        """All that the cell says up to its answer, and the answer's descriptors."""
        said: list[tuple[Any, ...]] = []

        async def listen() -> list[int]:
            while True:
                heard, descriptors = await self._receive()
                said.append(heard)
                if heard[0] == until:
                    return descriptors

        self.tell(*message)
        return said, await self._within(_PATIENCE, listen)

    async def end(self, *, measure: bool) -> list[tuple[Any, ...]]:
        """Kill everything in the cell, and wait until it has gone. Returns what the cell said meanwhile."""
        if self._has_ended:
            return []
        self._has_ended = True
        if not measure:
            self.worker.kill()  # it may not have joined the cell yet
        try:
            return (await self.ask("end", measure, until="ended"))[0]
        except CellGone:
            with suppress(CellGone):
                await self._within(_PATIENCE, self._wait_until_empty)
            self.worker.kill()
            return []

    async def _wait_until_empty(self) -> None:
        # A cell that is a thread kills its processes before it reports a failure. Otherwise they have
        # all gone once this process has.
        if not (self._has_failed and self.is_thread):
            await trio.lowlevel.wait_readable(self._process)
        self.worker.kill()  # in case it had not joined, or the keeper was killed before it could do so
        await self.worker.wait()

    async def restart_worker(self) -> None:
        """Give a session a new interpreter among the same files, once nothing runs in the cell."""
        await self.wait_for_exit_report()
        old = self.worker
        for descriptor in old.descriptors:
            self.ignore(descriptor)
        try:
            await self.start_worker({})
        finally:
            if self.worker is not old:
                old.close()

    def replace_worker(self, process: int) -> socket.socket:
        """A session's copy takes over, with the same output pipes. Returns its end of a new channel."""
        worker = self.worker
        worker.follow(process)
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        for descriptor in (worker.report.fileno(), worker.channel.fileno()):
            self.ignore(descriptor)
        worker.channel.close()
        worker.channel, worker.frames, worker.exit = ours, FrameReader(), None
        self.watch(ours.fileno())
        return theirs

    async def _next_report(self) -> None:
        await trio.lowlevel.wait_readable(self.worker.report)
        self.worker.read_report()

    async def wait_for_exit_report(self) -> None:
        try:
            while not self.worker.has_exited:
                await self._within(_PATIENCE, self._next_report)
        except CellGone:
            self.worker.has_exited = True

    async def clean(self) -> None:
        """Get ready for the next worker."""
        self._masks = self.guard_link.masks_in_force if self.guard_link else None
        self.tell("renew")
        await self._until_ready()
        await self.wait_for_exit_report()
        self._drop_worker()
        # What the last call left queued must not be served with the next call's rights.
        if self.events.poll(0):
            with suppress(BlockingIOError):
                while True:
                    self.gate.accept()[0].close()
            with suppress(BlockingIOError):
                while True:
                    self.name_server.recv(1)

    async def _until(self, word: str) -> tuple[tuple[Any, ...], list[int]]:
        while True:
            message, handles = await self._within(_PATIENCE_TO_PREPARE, self._receive)
            if message[0] == word:
                self._unanswered = 0
                return message, handles
            if message[0] == "failed":
                raise self._keeper.shortage_in(message[1]) or FilesChanged(message[1])

    @property
    def has_outdated_rules(self) -> bool:
        """At the landlock level, whether a folder that the rules depend on has changed."""
        return have_changed(self._folder_times)

    async def _until_ready(self) -> None:
        message, handles = await self._until("ready")
        if handles:
            _, workspace, environment, self._folder_times = message
            self._setting = {"workspace": workspace, "environment": environment}
            stale, self._renewed = self._renewed, handles
            if stale:
                # The last descriptor of a full filesystem frees it all, which takes a while.
                with trio.CancelScope(shield=True):
                    await in_thread(packets.close_all, stale)

    def _drop_worker(self) -> None:
        if self._has_worker:
            self._has_worker = False
            for descriptor in self.worker.descriptors:
                self.ignore(descriptor)  # closing is not enough while a fork of the host holds a copy
            self.worker.close()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)  # closing would do nothing while a fork of the host holds it

    def close(self) -> None:
        """The cell exits when it sees this, and its worker dies with it."""
        if not self._keeper.is_ours:
            return
        self._drop_worker()
        packets.close_all(self._renewed)
        self._renewed = []
        self._resources.close()
