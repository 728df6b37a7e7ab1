"""The sandbox that a host holds, the same under trio and asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ..audit.records import Subject, program_of
from ..policy import PolicySource
from ..results import Result, Tool
from ..supervisor.arguments import Arguments, PathLike, check_keywords, find_tool
from ..supervisor.setup import Options
from .client import Client, Order, open_client
from .stream import Events

if TYPE_CHECKING:
    from ..audit.log import AuditTarget
    from .session import Session


class SessionOptions(TypedDict, total=False):
    """What a session is opened with."""

    workspace: PathLike | None  # a host folder, in place of a new and empty one
    env: Mapping[str, str] | None
    secrets: Mapping[str, str] | None
    labels: Mapping[str, str] | None  # for its audit records and spans
    idle_timeout: float | None  # seconds without use, after which it is closed


class Sandbox:
    """An open sandbox, from `open_sandbox`. Any number of tasks may use it at once."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._sessions: dict[str, Session] = {}

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._client.supervisor.tools

    @property
    def isolation(self) -> str:
        return self._client.supervisor.setup.level.name

    async def call(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[Arguments]
    ) -> Result:
        """Run one tool in a fresh worker."""
        return await self._client.finish(self._tool_call(tool, params, arguments))

    async def run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[Arguments],
    ) -> Result:
        """Run a program with these arguments, and no shell. A non-zero `exit_code` is not an error."""
        return await self._client.finish(self._command(command, stdin, cwd, arguments))

    def stream(
        self, tool: str, params: Mapping[str, Any] | None = None, **arguments: Unpack[Arguments]
    ) -> AbstractAsyncContextManager[Events]:
        """`call`, with its events as they happen. Leaving the block ends the call."""
        return self._client.follow(self._tool_call(tool, params, arguments))

    def stream_run(
        self,
        command: Sequence[PathLike],
        *,
        stdin: bytes | str | None = None,
        cwd: PathLike | None = None,
        **arguments: Unpack[Arguments],
    ) -> AbstractAsyncContextManager[Events]:
        """`run`, with its events as they happen. Leaving the block ends the command."""
        return self._client.follow(self._command(command, stdin, cwd, arguments))

    @property
    def sessions(self) -> Mapping[str, Session]:
        """Those that are open, by their ids."""
        return MappingProxyType(
            {id: session for id, session in self._sessions.copy().items() if not session.closed}
        )

    async def open_session(self, **options: Unpack[SessionOptions]) -> Session:
        """Start a session, which lasts until its `close`, its `idle_timeout` or the end of the sandbox."""
        from .session import open_session

        check_keywords(options, SessionOptions)
        arguments = Arguments(
            workspace=options.get("workspace"), env=options.get("env"), secrets=options.get("secrets")
        )
        session = await open_session(
            self._client, arguments, options.get("labels"), options.get("idle_timeout")
        )
        for id, each in self._sessions.copy().items():
            if each.closed:
                self._sessions.pop(id, None)
        self._sessions[session.id] = session
        return session

    @asynccontextmanager
    async def session(self, **options: Unpack[SessionOptions]) -> AsyncIterator[Session]:
        """`open_session`, for a block. Leaving the block ends all that the session started."""
        session = await self.open_session(**options)
        try:
            yield session
        finally:
            self._sessions.pop(session.id, None)
            await session.close()

    def _tool_call(self, name: str, params: Mapping[str, Any] | None, arguments: Arguments) -> Order:
        check_keywords(arguments, Arguments)
        supervisor = self._client.supervisor
        return Order(
            Subject("call", name),
            lambda: supervisor.admission.tool_call(find_tool(supervisor.tools, name), params, arguments),
        )

    def _command(
        self, command: Sequence[PathLike], stdin: object, cwd: PathLike | None, arguments: Arguments
    ) -> Order:
        check_keywords(arguments, Arguments)
        admission = self._client.supervisor.admission
        return Order(
            Subject("command", program_of(command)),
            partial(admission.command, command, stdin, cwd, arguments),
        )


def client_of(box: Sandbox) -> Client:
    """For our own front ends, which need more of a sandbox than is public."""
    return box._client


@asynccontextmanager
async def open_sandbox(
    entry: PathLike | None = None,
    *,
    policy: PolicySource = None,
    root: PathLike | None = None,
    ceiling: PolicySource = None,
    secrets: Mapping[str, str] | None = None,
    host_functions: Mapping[str, Callable[..., Any]] | None = None,
    lock: PathLike | None = None,
    max_concurrency: int | None = None,
    audit: AuditTarget | None = None,
) -> AsyncIterator[Sandbox]:
    """Open a sandbox for the tools in `entry`, a file or a package folder, and for commands and sessions.

    `policy` and `ceiling` are each a path, a preset's name, a mapping or a `Policy`. `lock` is a file
    from `cavetrio build`, and any drift from it is refused. `audit` is a JSON Lines file, or a function,
    that gets a record of each call. Leaving the block ends the calls in flight, and waits until every
    process has gone.
    """
    options = Options(
        entry, policy, root, ceiling, dict(secrets or {}), max_concurrency, lock=lock, audit=audit
    )
    async with open_client(options, host_functions) as client:
        yield Sandbox(client)
