"""A session's file operations. A process of the session does each, and only the data comes to the host."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from ... import loops
from ...errors import CallRefused, LimitExceeded
from ...linux.pathnames import nearest, resolve
from ...linux.paths import locate_exactly
from ...linux.processes import Descriptor
from ...results import FileInfo, Result
from ...wire import job_messages as messages
from ...wire.message import Message
from ..endings import denials
from ..endings.conclude import with_hint
from ..exchange import Exchange
from ..links.request_writer import write_all
from ..request import FileOperation
from ..run import Run
from .jobs import JobExecutor
from .machine import Machine

if TYPE_CHECKING:
    from ..masking import Masker

CHUNK = 1 << 20
_MOST_LINKS = 40  # in one path, as for the kernel

# Sends or takes an operation's data.
Transfer = Callable[[socket.socket], Awaitable[None]]


class Sending:
    """The `Transfer` of a file's contents to the session, which takes their digest on the way."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self.size = 0
        self.digest = hashlib.sha256()

    async def __call__(self, link: socket.socket) -> None:
        for whole in self._chunks:
            for start in range(0, len(whole), CHUNK):
                chunk = whole[start : start + CHUNK]
                self.size += len(chunk)
                self.digest.update(chunk)
                await write_all(link.fileno(), lambda rest: link.send(rest, socket.MSG_NOSIGNAL), chunk)
                await loops.checkpoint()
        await loops.wait_readable(link)


class FileExecutor(JobExecutor):
    """The executor of one `FileOperation`. What that changes is kept out of the files of later results."""

    may_have_left_files = False

    def __init__(self, machine: Machine, transfer: Transfer) -> None:
        super().__init__(machine)
        self._transfer = transfer
        self._known = machine.home.environment.workspace.known
        self._names: list[str | None] = []  # in a temporary workspace, of the paths that it changes
        self.hosts_error: Exception | None = (
            None  # as with the host's own file, which the caller gets as it is
        )

    def _order(self, run: Run, nursery: loops.Nursery, theirs: ExitStack) -> tuple[Message, Sequence[int]]:
        request = run.request
        assert isinstance(request, FileOperation)
        if self._known:
            self._names = self._names_changed_by(request)
            self._known.in_hosts_hands = [*self._known.in_hosts_hands, *filter(None, self._names)]
        ours, far = socket.socketpair()
        ours.setblocking(False)
        nursery.start_soon(self._move_data, ours, run)
        order = messages.OperateOnFile(request.operation, request.path, request.argument)
        return order, [theirs.enter_context(far).fileno()]

    def _names_changed_by(self, request: FileOperation) -> list[str | None]:
        paths = [request.path] if request.operation in ("write", "move", "remove") else []
        paths += [str(request.argument)] if request.operation == "move" else []
        cell, follow = self._machine.cell, request.operation == "write"
        return [_name_in_workspace(cell.scratch, cell.workspace, path, follow=follow) for path in paths]

    async def release(self, run: Run, exchange: Exchange) -> None:
        try:
            if exchange.reply and exchange.reply.get("code") == 0:
                await self._note_change()
        finally:
            await super().release(run, exchange)

    async def _note_change(self) -> None:
        if not (self._known and any(self._names)):
            return
        first, target = [*self._names, None][:2]
        if first and isinstance(self._transfer, Sending):
            await self._known.note_written(first, (self._transfer.size, self._transfer.digest.digest()))
        else:
            with suppress(OSError):  # the cell has gone, or at worst the files come back with the next result
                await self._known.note_moved(self._machine.cell.scratch, first, target)

    def _let_go(self) -> None:
        if self._known:
            left = list(self._known.in_hosts_hands)  # a walk in another thread may be reading it
            for name in filter(None, self._names):
                left.remove(name)
            self._known.in_hosts_hands, self._names = left, []
        super()._let_go()

    async def _move_data(self, link: socket.socket, run: Run) -> None:
        with link:
            try:
                await self._transfer(link)
            except ConnectionError:
                pass  # the operation has failed, and its exit says how
            except Exception as error:
                self.hosts_error = error
                run.stop("cancelled")
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # closing would do nothing while a fork of the host holds it


def _name_in_workspace(folder: int, workspace: str, path: str, *, follow: bool) -> str | None:
    """Where a session's path leads, relative to the workspace that `folder` holds. None if it is outside."""
    left, real, links = os.path.join(workspace, path).rstrip("/").split("/")[::-1], "/", 0
    while left and links <= _MOST_LINKS:
        step = os.path.normpath(os.path.join(real, left.pop()))
        if step.startswith(workspace + "/") and (left or follow):
            with suppress(OSError):  # it is no symlink
                target = os.readlink(step.removeprefix(workspace + "/"), dir_fd=folder)
                left += reversed(target.split("/"))
                step, links = "/" if target.startswith("/") else real, links + 1
        real = step
    return real.removeprefix(workspace + "/") if real.startswith(workspace + "/") and not left else None


def raise_for_failure(request: FileOperation, result: Result) -> None:
    """Raise the OSError that the operation got, with a note of any rule that would allow it."""
    if not (number := result.exit_code):
        return
    number = errno.EINTR if number < 0 else number  # another of the session's programs has killed it
    target = request.argument if request.operation == "move" else None
    error = OSError(number, os.strerror(number), request.path, None, target)
    if number == errno.ENXIO:
        error.strerror = "Not a regular file"
    if number == errno.EFBIG and request.operation == "read":
        error.add_note("It is larger than limits.memory. Use download().")
    refused = [(each.kind, each.target, each.hint) for each in result.denials]
    for kind, path, hint in refused or denials.from_file_operation(request, number):
        error.add_note(with_hint(f"The policy refused {kind} {path!r}", hint))
    raise error


def receiving(take: Callable[[bytes], object], most: float, masker: Masker | None) -> Transfer:
    async def transfer(link: socket.socket) -> None:
        taken, redacting = 0, masker.data_stream() if masker else None
        while True:
            await loops.wait_readable(link)
            with suppress(BlockingIOError):
                if not (chunk := link.recv(CHUNK)):
                    take(redacting.flush() if redacting else b"")
                    return
                if (taken := taken + len(chunk)) > most:
                    message = f"the answer takes more than {most:,} bytes"
                    raise LimitExceeded("cave_sandbox_output_limit", message, "Raise limits.message.")
                take(redacting.feed(chunk) if redacting else chunk)

    return transfer


def parse_infos(data: bytes) -> list[FileInfo]:
    """The entries that `worker.file_operations` has described, by name."""
    infos = []
    for record in data.split(b"\0")[:-1]:
        mode, size, modified, name = record.split(b" ", 3)
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
        kind = kinds.get(stat.S_IFMT(int(mode)), "other")
        infos.append(
            FileInfo(os.fsdecode(name), kind, int(size), stat.S_IMODE(int(mode)), int(modified) / 1e9)
        )
    return sorted(infos, key=lambda info: info.name)


@contextmanager
def host_file_to_read(path: str, writable: Iterable[str]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Its size and its chunks. `writable` are the host's folders that a session may have changed."""
    with _locate(_without_planted_links(path, writable)) as found:
        status = os.fstat(found)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(
                errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO, "Not a regular file", path
            )
        with open(f"/proc/self/fd/{found}", "rb", buffering=0) as file:

            def chunks() -> Iterator[bytes]:
                for start in range(0, status.st_size, CHUNK):
                    wanted = min(CHUNK, status.st_size - start)
                    if len(chunk := os.pread(file.fileno(), wanted, start)) < wanted:
                        raise OSError(errno.EIO, "It shrank while it was read", path)
                    yield chunk

            yield status.st_size, chunks()


@contextmanager
def host_file_to_write(path: str, writable: Iterable[str]) -> Iterator[Callable[[bytes], object]]:
    """A function that appends to it. It replaces any earlier file only when the block ends well."""
    folder, name = os.path.split(_without_planted_links(path, writable))
    temporary = f".cavetrio-{os.urandom(6).hex()}.part"
    with _locate(folder) as parent:
        mode = None
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(mode := os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
                raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO, "Not a regular file", path)
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
        try:
            with open(descriptor, "wb") as file:
                if mode is not None:
                    os.fchmod(descriptor, mode & 0o777)
                # Holes cost a session nothing, so they must not fill the host's disk.
                yield (
                    lambda chunk: (
                        file.write(chunk) if chunk.count(0) < len(chunk) else file.seek(len(chunk), 1)
                    )
                )
                file.truncate()
            os.replace(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=parent)
            raise


def _without_planted_links(path: str, writable: Iterable[str]) -> str:
    real, links = resolve(os.path.join(os.getcwd(), path))
    folders = set(writable)
    for link in links:
        if folder := nearest(os.path.dirname(link), folders):
            message = (
                f"{path!r} leads through the symlink {link!r}, in {folder!r} where sandboxed code can write"
            )
            raise CallRefused(
                "cave_sandbox_workspace_denied", message, f"If that is meant, name {real!r} itself."
            )
    return real


def _locate(real: str) -> Descriptor:
    """A symlink that has appeared in the path since it was resolved is an error."""
    with Descriptor("/") as root:
        return Descriptor(locate_exactly(root, real))
