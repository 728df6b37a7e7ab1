"""The supervisor's hold on one keeper process and its template."""

from __future__ import annotations

import errno
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeVar, cast

from ... import loops
from ...errors import SandboxError, WorkerFailed
from ...linux.processes import Descriptor, fill_closed_streams, kill_by_pidfd, open_pidfd
from ...policy.compiling.blueprints import PACKAGE_PARENT, loader_environment, start_command
from ...staging import find_interpreter
from ...wire import bulk, codec, packets
from ...wire import keeper_messages as messages
from ...wire.message import Message
from .. import failures

if TYPE_CHECKING:
    from ...wire.blueprint import Blueprint, Level, Program, View

M = TypeVar("M", bound=Message)

_LONGEST_REPORT = 1 << 17
_LARGE = 1 << 19  # bytes that take about a millisecond to copy
_ABOUT_A_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETOOMANYREFS)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_EXIT_PATIENCE = 20.0  # seconds, which include removing the scratch folders
_KILL_PATIENCE = 5.0


def link_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, which never blocks, and the other process's."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    theirs.setblocking(True)  # whatever default timeout the host has set
    return ours, theirs


class KeeperHandle:
    """A keeper process, with the links to it and to its template."""

    level: Level

    def __init__(self) -> None:
        """Starts the process, which makes its namespaces while the plan is compiled."""
        fill_closed_streams()
        with ExitStack() as on_failure, ExitStack() as always:
            self._lifeline, theirs = link_pair()
            on_failure.enter_context(self._lifeline)
            always.enter_context(theirs)
            host = open_pidfd(os.getpid())
            always.callback(os.close, host)
            paths = [PACKAGE_PARENT, *find_interpreter().library_paths]
            command = start_command(sys.executable, "-IS", "cavetrio.keeper.main", paths)
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(host)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(theirs.fileno(), host),
                cwd="/",
                env=loader_environment(),
                start_new_session=True,  # Ctrl-C is for the host to act on
            )
            on_failure.enter_context(self._process)
            on_failure.callback(self._process.kill)
            self._handle = open_pidfd(self._process.pid)
            on_failure.pop_all()
        self._control: socket.socket | None = None
        self._turn = loops.Semaphore(1)
        self._owner = os.getpid()
        self._in_service = loops.cancel_scope()
        self.is_in_service = True
        self._has_closed = loops.new_event()
        self._links: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    @property
    def is_ours(self) -> bool:
        """Not in a fork of the host, which must leave its parent's sandbox alone."""
        return os.getpid() == self._owner

    def link_pair(self) -> tuple[socket.socket, socket.socket]:
        """Our end reads as closed once the keeper has gone, even if a fork of the host holds the other."""
        ours, theirs = link_pair()
        self._links.add(ours)
        return ours, theirs

    async def start_template(
        self, blueprint: Blueprint, view: View, program: Program, user_namespace: int | None
    ) -> None:
        """Returns once the template has loaded. The keeper makes a user namespace if it needs one."""
        self.level = blueprint["level"]
        self._control, theirs = link_pair()
        try:
            with theirs, await _to_file(blueprint["files"]) as files:
                outline = cast("Blueprint", blueprint | {"files": bulk.sizes_of(blueprint["files"])})
                handles = [theirs.fileno(), files, *filter(None, [user_namespace])]
                await self._send(self._lifeline, messages.StartTemplate(outline, view), handles)
            with await _to_file(program["code"]) as code:
                listing = cast("Program", program | {"code": bulk.sizes_of(program["code"])})
                await self._send(self._control, messages.LoadProgram(listing), [code])
            await loops.wait_readable(self._control)
            report, descriptors = packets.receive_bytes(self._control, _LONGEST_REPORT)
        except (EOFError, ConnectionError):
            raise await self._why_gone() from None
        packets.close_all(descriptors)
        if report != b"{}":
            try:
                raise failures.import_failure(codec.decode(report))
            except (codec.Malformed, failures.BadReply):
                raise failures.invalid_output("the template's report is malformed") from None

    def open_user_namespace(self) -> int:
        try:
            return os.open(f"/proc/{self._process.pid}/ns/user", os.O_RDONLY)
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            raise failures.ProcessLost from None

    async def start_cell(self, order: messages.OpenCell, descriptors: Sequence[int]) -> None:
        await self._send(self._lifeline, order, descriptors)

    async def start_worker(self, order: messages.ForkWorker, descriptors: Sequence[int]) -> None:
        assert self._control
        await self._send(self._control, order, descriptors)

    async def _send(self, link: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
        while True:
            if link.fileno() < 0:  # a session can hold its cell for longer than the keeper lives
                raise BrokenPipeError("the keeper has gone")
            try:
                return packets.send(link, message, descriptors)
            except BlockingIOError:
                async with self._turn:
                    await loops.wait_writable(link)

    async def wait(self) -> None:
        """Returns once it has exited or been given up. Its owner then calls `aclose`."""
        try:
            with self._in_service:
                await self._wait_for_exit()
        finally:
            self.is_in_service = False

    async def give_up(self) -> None:
        """Have it closed, with all beneath it, because it or one of its processes no longer answers."""
        self._in_service.cancel()
        await self._has_closed.wait()

    async def _wait_for_exit(self) -> None:
        await loops.wait_readable(self._handle)

    async def report_observations(self, observations: set[tuple[str, str]]) -> None:
        """Collect what the keeper sees of the observed system calls, until it has gone."""
        with suppress(EOFError, OSError):
            while True:
                try:
                    message, _ = packets.receive(self._lifeline)
                except BlockingIOError:
                    await loops.wait_readable(self._lifeline)
                    continue
                if isinstance(message, messages.Observed):
                    observations.add((message.verb, message.target))

    async def _why_gone(self) -> SandboxError:
        await self._wait_for_exit()
        said: list[Message] = []
        with suppress(EOFError, BlockingIOError):
            while True:
                said.append(packets.receive_to_the_end(self._lifeline)[0])
        if _first(said, messages.KeeperKilled):
            return failures.ProcessLost()  # the template may have failed for want of answers from it
        if failure := _first(said, messages.SetupFailed):
            if failure.errno in _ABOUT_A_PATH:
                return failures.FilesChanged(failure.cause)
            return self.shortage_in(failure) or failures.cannot_confine(failure.cause)
        if cause := self._last_words():
            return failures.cannot_confine(cause)
        if exited := _first(said, messages.TemplateExited):
            message = (
                f"the template {failures.describe_status(exited.status)} while it imported the libraries"
            )
            return WorkerFailed("cave_sandbox_import_failed", message, "Try those imports in plain Python.")
        return failures.ProcessLost()

    def shortage_in(self, failure: messages.SetupFailed) -> SandboxError | None:
        """The error for a shortage, which must not be taken for a host that cannot confine at this level."""
        if failure.errno in _SHORTAGES:
            return failures.host_exhausted(failure.cause)
        # At the other level nothing is on the host's disks, and this is how the kernel refuses a namespace.
        if self.level == "landlock" and failure.errno in _NO_ROOM:
            hint = "Make room in the temporary folder, or point $TMPDIR elsewhere."
            return failures.host_exhausted(failure.cause, hint)
        return None

    def _last_words(self) -> str:
        assert self._process.stderr
        os.set_blocking(self._process.stderr.fileno(), False)
        return (self._process.stderr.read() or b"")[-2000:].decode(errors="replace").strip()

    async def aclose(self) -> None:
        """Returns once the keeper and all beneath it have gone, whatever is cancelled.

        Only a process that the kernel cannot kill, as on a dead network mount, is left behind.
        """
        if not self.is_ours:
            return
        with loops.cancel_scope(shield=True):
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_RDWR)  # closing would do nothing while a fork holds it
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGCONT)  # a stopped process clears nothing up
            with loops.move_on_after(_EXIT_PATIENCE):
                await self._wait_for_exit()
                await self._wait_for_second_process()
            kill_by_pidfd(self._handle)
            with loops.move_on_after(_KILL_PATIENCE):
                await self._wait_for_exit()
        self._has_closed.set()
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        assert self._process.stderr
        self._process.stderr.close()
        self._process.poll()  # reaps it
        os.close(self._handle)
        for link in filter(None, (self._lifeline, self._control)):
            loops.notify_closing(link)
            link.close()

    async def _wait_for_second_process(self) -> None:
        """If the first was killed, it is still clearing up. It shares the first's stderr."""
        assert self._process.stderr
        while True:
            await loops.wait_readable(self._process.stderr.fileno())
            if not os.read(self._process.stderr.fileno(), _LONGEST_REPORT):
                return


def _first(said: list[Message], kind: type[M]) -> M | None:
    return next((message for message in said if isinstance(message, kind)), None)


async def _to_file(contents: Mapping[str, bytes]) -> Descriptor:
    is_large = sum(map(len, contents.values())) > _LARGE
    return await loops.in_thread(bulk.write, contents) if is_large else bulk.write(contents)
