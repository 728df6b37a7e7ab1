"""The files of a session, as a host holds them."""

from __future__ import annotations

import builtins
import os
from collections.abc import Awaitable, Callable

from ..results import FileInfo
from ..supervisor import arguments as checks
from ..supervisor.arguments import PathLike
from ..supervisor.core import Seat
from ..supervisor.request import FileOperation
from ..supervisor.run import Run
from ..supervisor.sessions import files
from ..supervisor.transcript import masker_for
from .session_client import SessionClient


class Files:
    """File operations with just the rights of the session's programs, and the `OSError` that they would get.

    A relative path starts at the workspace.
    """

    def __init__(self, link: SessionClient) -> None:
        self._link = link
        self._run = link.client.bridge.run

    async def read(self, path: PathLike) -> bytes:
        chunks: builtins.list[bytes] = []
        most = self._link.client.supervisor.setup.plan_for_commands().rules.limits.memory
        await self._run(lambda: self._fetch("read", path, most, chunks.append, most))
        return b"".join(chunks)

    async def write(self, path: PathLike, data: bytes | str) -> None:
        """Make or replace a file, and the folders above it."""
        content = checks.as_bytes(data, "the data")
        await self._run(
            lambda: self._operate("write", path, len(content), lambda _: files.Sending([content]))
        )

    async def list(self, path: PathLike = ".") -> builtins.list[FileInfo]:
        """What a folder holds, by name. Symlinks are described, and not followed."""
        return await self._describe("list", path, None)

    async def stat(self, path: PathLike, *, follow_symlinks: bool = True) -> FileInfo:
        return (await self._describe("stat", path, bool(follow_symlinks)))[0]

    async def mkdir(self, path: PathLike) -> None:
        """Make a folder and those above it, unless it is there."""
        await self._run(lambda: self._fetch("mkdir", path, None, len))

    async def move(self, source: PathLike, target: PathLike) -> None:
        """Rename a file or a folder. `target` is its new path, and a file there is replaced."""
        checked = checks.check_path(target)
        await self._run(lambda: self._fetch("move", source, checked, len))

    async def remove(self, path: PathLike, *, recursive: bool = False) -> None:
        """Remove a file, a symlink or an empty folder. With `recursive`, a folder goes with all in it."""
        await self._run(lambda: self._fetch("remove", path, bool(recursive), len))

    async def upload(self, host_path: PathLike, path: PathLike) -> None:
        """`write` the contents of one of the host's files, in constant memory."""

        async def work() -> None:
            with files.host_file_to_read(os.fspath(host_path), self._writable()) as (size, chunks):
                await self._operate("write", path, size, lambda _: files.Sending(chunks), "upload")

        await self._run(work)

    async def download(self, path: PathLike, host_path: PathLike) -> None:
        """Copy a file to the host, in constant memory. If that fails, `host_path` stays as it was."""

        async def work() -> None:
            with files.host_file_to_write(os.fspath(host_path), self._writable()) as append:
                await self._fetch("read", path, None, append, method="download")

        await self._run(work)

    def _writable(self) -> builtins.list[str]:
        """The host's folders in which any of the sandbox's code may have put a symlink."""
        plans = self._link.client.supervisor.setup.plans.values()
        trees = (path for plan in plans for path, is_writable in plan.trees if is_writable)
        return [*trees, *(path for plan in plans for path in plan.workspaces)]

    async def _describe(self, operation: str, path: PathLike, argument: object) -> builtins.list[FileInfo]:
        chunks: builtins.list[bytes] = []
        most = self._link.client.supervisor.setup.plan_for_commands().rules.limits.message
        await self._run(lambda: self._fetch(operation, path, argument, chunks.append, most))
        return files.parse_infos(b"".join(chunks))

    def _fetch(
        self,
        operation: str,
        path: PathLike,
        argument: object,
        take: Callable[[bytes], object],
        most: float = float("inf"),
        method: str | None = None,
    ) -> Awaitable[None]:
        return self._operate(
            operation,
            path,
            argument,
            lambda request: files.receiving(take, most, masker_for(request)),
            method,
        )

    async def _operate(
        self,
        operation: str,
        path: PathLike,
        argument: object,
        transfer: Callable[[FileOperation], files.Transfer],
        method: str | None = None,
    ) -> None:
        """`method` is the name for errors, where it is not the operation's."""
        link, dispatcher, checked = self._link, self._link.client.dispatcher, checks.check_path(path)
        subject = link.subject("file", operation)
        request = await dispatcher.admit(
            subject,
            lambda: link.admission.file_operation(
                operation, checked, argument, link.inherit({}), link.workspace, method or operation
            ),
        )
        executor = files.FileExecutor(link.state.machine, transfer(request))
        result = await dispatcher.run(subject, Run(request), Seat(link.state, executor))
        if executor.hosts_error:
            raise executor.hosts_error
        files.raise_for_failure(request, result)
