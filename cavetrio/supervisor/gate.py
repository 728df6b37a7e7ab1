"""Hands a cell's connections and name look-ups to the proxy, with the rights of the call that it serves."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import trio

from ..policy.explaining.hints import network_hint
from .cell import Cell
from .denials import plan_of
from .job import Job
from .transcript import Transcript

if TYPE_CHECKING:
    from ..egress import CallEgress

_LONGEST_QUERY = 1024
_LONGEST_DENIAL = 1024
_MOST_REFUSALS = 256
_LISTENING = "0A"


class Gate:
    """A session keeps one for all its steps."""

    def __init__(self, job: Job, cell: Cell, transcript: Transcript, nursery: trio.Nursery) -> None:
        self.job = job
        self.transcript = transcript
        self._cell = cell
        self._nursery = nursery
        self._refused: set[str] = set()

    def turn_to(self, job: Job, transcript: Transcript) -> None:
        """Report to a new step, which has not heard what the earlier ones were denied."""
        self.job, self.transcript = job, transcript
        self._refused.clear()

    @cached_property
    def _egress(self) -> CallEgress:
        from ..egress import CallEgress

        listeners = self._note_denial, self._note_connection, self._note_masking
        return CallEgress(self.job.lane.egress, self.job.secrets, *listeners)

    def _note_masking(self) -> None:
        self.transcript.note_masked("network")

    def _note_denial(self, kind: str, target: str, hint: str) -> None:
        hint = network_hint(plan_of(self.job), hint)
        self.transcript.deny(kind, target, hint, longest=_LONGEST_DENIAL)

    def _note_connection(self, host: str, port: int) -> None:
        self.job.connections[host, port] = None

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
            connection, _ = self._cell.gate.accept()
            self._nursery.start_soon(self._egress.serve, connection)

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
