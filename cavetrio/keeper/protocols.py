"""What an isolation level provides to the parts of the keeper that both levels share.

Import this for type checking alone: `typing` would slow the keeper's start.
"""

from collections.abc import Callable, Collection
from resource import struct_rusage
from typing import Protocol

from ..linux.seccomp import Notification
from ..wire.keeper_messages import OpenCell
from .cell_broker import CellBroker
from .level import CellDescriptors


class CellBackend(Protocol):
    """One cell's processes and scratch space, as its isolation level provides them."""

    workspace: str  # the temporary one
    environment: dict[str, str]  # where it differs from the template's
    host_folders: list[str]  # what a call can fill on the host's disks

    def handles(self) -> list[int]:
        """A pidfd that outlasts its processes, what workers join, and any name server of its own."""

    def ruleset(self) -> tuple[int, list[tuple[str, int]]]:
        """A worker's Landlock layer, which holds while these folders keep these modification times."""

    def processes(self) -> list[int]: ...
    def kill(self, *, but: Collection[int] = ()) -> None:
        """Kill the cell's processes and wait until they have gone. Those in `but` may be left stopped."""

    def reap(self) -> list[tuple[int, int, struct_rusage]]: ...
    def disk_usage(self, *, exactly: bool) -> tuple[int, bool]: ...
    def loopback_address(self) -> str | None:
        """The one of the host's that its servers listen on, if it has no loopback of its own."""

    def share(self) -> list[int]:
        """Descriptors with which another cell can use this one's scratch space and loopback."""

    def renew(self) -> bool:
        """Leave no trace of the last call. True if the ruleset and workspace must be sent again."""


class IsolationLevel(Protocol):
    """One level's way to confine the template and start cells. It is made before the template starts."""

    watched: dict[int, Callable[[], None]]  # descriptors for the keeper's loop, and what to do for each
    shortcuts: dict[str, Callable[[Notification], bool]]  # by call, what is tried first; True if it answered

    def prepare_template(self) -> tuple[int, dict[str, str]]:
        """Prepare the process that is to be the template. Returns its Landlock layer and its variables."""

    def adopt_template(self, pid: int) -> None: ...
    def start_cell(self, order: OpenCell, links: CellDescriptors) -> int | None:
        """Start a cell. Returns a descriptor that has been added to `watched`, if there is one."""

    def broker_of(self, call: Notification) -> CellBroker: ...
