"""The kinds of workspace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..wire import layout
from .collecting import Collected, KnownContents


class Workspace:
    """The folder that an environment's programs start in."""

    host_path: str | None = None  # if it is one of the host's own folders
    directory: str  # its path inside, at the namespaces level

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        """The files for a result. `given` are those that the request put there."""
        raise NotImplementedError


class TemporaryWorkspace(Workspace):
    """A folder in the environment's scratch space. It starts empty, and its changes go into each result."""

    directory = layout.WORKSPACE

    def __init__(self, *, is_kept: bool) -> None:
        self._known = KnownContents(keeps_digests=is_kept)

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        return await self._known.collect(scratch, given, globs, room)


class LiveWorkspace(Workspace):
    """A folder of the host's, which is changed in place."""

    def __init__(self, path: str) -> None:
        self.host_path = self.directory = path

    async def collect(
        self, scratch: int, given: Mapping[str, bytes], globs: Sequence[str] | None, room: int
    ) -> Collected:
        return Collected({}, [])
