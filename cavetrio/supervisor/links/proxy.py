"""Hands a cell's connections and name look-ups to the proxy, with the rights of its request."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from ...loops import TaskStarter
from ...policy.explaining.hints import network_hint
from ..run import Run
from .cell import CellHandle

if TYPE_CHECKING:
    from ...egress import CallEgress, Egress

_LONGEST_QUERY = 1024
_LONGEST_DENIAL = 1024
_MOST_REFUSALS = 256
_LISTENING = "0A"


class ProxyLink:
    """One cell's way to the proxy. Its connections belong to `nursery`, and are reported to `run`."""

    def __init__(
        self,
        run: Run,
        cell: CellHandle,
        nursery: TaskStarter,
        egress: Callable[[], Egress],
        names: dict[str, str],
    ) -> None:
        """`names` has the environment's stand-in addresses, which mean the same in all of its cells."""
        self._run = run
        self._cell = cell
        self._nursery = nursery
        self._get_egress = egress
        self._names = names
        self._refused: set[str] = set()

    def turn_to(self, run: Run) -> None:
        """Report to a new step, which has not heard what the earlier ones were denied."""
        self._run = run
        self._refused.clear()

    @cached_property
    def _egress(self) -> CallEgress:
        from ...egress import CallEgress

        listeners = self._note_denial, self._note_connection, self._note_masking
        return CallEgress(self._get_egress(), self._run.request.secrets, *listeners, names=self._names)

    def _note_masking(self) -> None:
        self._run.transcript.note_masked("network")

    def _note_denial(self, kind: str, target: str, hint: str) -> None:
        hint = network_hint(self._run.request.plan, hint)
        self._run.transcript.deny(kind, target, hint, longest=_LONGEST_DENIAL)

    def _note_connection(self, host: str, port: int) -> None:
        self._run.transcript.connections[host, port] = None

    def note_refusal(self, target: str) -> None:
        """The keeper has refused a connection to this address and port."""
        host, _, port = target.rpartition(":")
        if target not in self._refused and len(self._refused) < _MOST_REFUSALS:
            self._refused.add(target)
            # A test that waits for its own server to start is refused too, but not by the policy.
            is_loopback = host.startswith("127.") or host == "[::1]"
            if not is_loopback or _host_listens(int(port)):
                self._egress.deny_address(host.strip("[]"), int(port))

    def accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._nursery.start_soon(self._egress.serve, self._cell.accept())

    def answer_query(self) -> None:
        with suppress(OSError):
            query, asker = self._cell.name_server.recvfrom(_LONGEST_QUERY)
            if answer := self._egress.answer_dns(query):
                self._cell.name_server.sendto(answer, asker)


def _host_listens(port: int) -> bool:
    """Read from the kernel's tables, since a trial connection would reach what the policy has not listed."""
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            sockets = (row.split() for row in islice(rows, 1, None))
            listeners = takewhile(lambda fields: fields[3] == _LISTENING, sockets)  # they come first
            if any(fields[1].endswith(f":{port:04X}") for fields in listeners):
                return True
    return False
