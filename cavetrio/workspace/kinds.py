"""The kinds of workspace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..wire import layout
from .collecting import Collected, KnownContents


class Workspace:
    """The folder that an environment's programs start in."""

    host_path: str | None = None  # if it is one of the host's own folders
    known: KnownContents | None = None  # if its changes go into results
    directory: str  # its path inside, at the namespaces level

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        """The files for a result. `given` are those that the request put there."""
        raise NotImplementedError

    def close(self) -> None:
        """Give up what was kept in order to find changes, once no request is running."""
        if self.known:
            self.known.close()


class TemporaryWorkspace(Workspace):
    """A folder in the environment's scratch space. It starts empty, and its changes go into each result."""

    directory = layout.WORKSPACE
    known: KnownContents

    def __init__(self, *, is_kept: bool) -> None:
        self.known = KnownContents(is_kept=is_kept)

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        return await self.known.collect(scratch, given, globs, room)


class LiveWorkspace(Workspace):
    """A folder of the host's, which is changed in place."""

    def __init__(self, path: str) -> None:
        self.host_path = self.directory = path

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        return Collected({}, [])
