"""Hands a cell's connections and name look-ups to the proxy, with the rights of its plan."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ...linux.socket_table import tcp_listeners
from ...loops import TaskStarter
from ...policy.explaining.hints import network_hint
from ..request import Request
from ..run import Run
from .cell import CellHandle

if TYPE_CHECKING:
    from ...egress import CallEgress, Egress

LONGEST_QUERY = 1024
_LONGEST_DENIAL = 1024
_MOST_REFUSALS = 256


class ProxyLink:
    """One cell's way to the proxy. Its connections belong to `nursery`."""

    def __init__(
        self,
        request: Request,
        running: Callable[[], Sequence[Run]],
        cell: CellHandle,
        nursery: TaskStarter,
        egress: Callable[[], Egress],
        names: dict[str, str],
        background: Run | None,
    ) -> None:
        """What happens is reported to those that are `running`, or else to `background`.

        `names` has the environment's stand-in addresses, which mean the same in all of its cells.
        """
        self.plan = request.plan
        self._secrets = request.secrets
        self._running = running
        self._background = [background] if background else []
        self._cell = cell
        self._nursery = nursery
        self._get_egress = egress
        self._names = names
        self._addressee: list[Run] = []  # while a refusal of a known run is being reported

    @property
    def is_busy(self) -> bool:
        return bool(self._running())

    def _audience(self) -> Sequence[Run]:
        return self._addressee or self._running() or self._background

    @cached_property
    def _egress(self) -> CallEgress:
        from ...egress import CallEgress

        listeners = self._note_denial, self._note_connection, self._note_masking
        return CallEgress(self._get_egress(), self._secrets, *listeners, names=self._names)

    def _note_masking(self) -> None:
        for run in self._audience():
            run.transcript.note_masked("network")

    def _note_denial(self, kind: str, target: str, hint: str) -> None:
        for run in self._audience():
            plan = self.plan if run in self._background else run.request.plan
            run.transcript.deny(kind, target, network_hint(plan, hint), longest=_LONGEST_DENIAL)

    def _note_connection(self, host: str, port: int) -> None:
        for run in self._audience():
            run.transcript.connections[host, port] = None

    def note_refusal(self, target: str, run: Run) -> None:
        """The keeper has refused a connection to this address and port."""
        host, _, port = target.rpartition(":")
        refused = run.transcript.refused_addresses
        if target not in refused and len(refused) < _MOST_REFUSALS:
            refused.add(target)
            # A test that waits for its own server to start is refused too, but not by the policy. The
            # kernel's tables tell, since a trial connection would reach what the policy has not listed.
            is_loopback = host.startswith("127.") or host == "[::1]"
            if not is_loopback or any(number == int(port) for _, number in tcp_listeners()):
                self._addressee = [run]
                try:
                    self._egress.deny_address(host.strip("[]"), int(port))
                finally:
                    self._addressee = []

    def accept(self) -> bool:
        """Serve the next connection, if there is one. False once the keeper has gone."""
        try:
            self._nursery.start_soon(self._egress.serve, self._cell.accept())
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        return True

    def lists_name_in(self, query: bytes) -> bool:
        return self._egress.lists_name_in(query)

    def answer(self, query: bytes) -> bytes | None:
        return self._egress.answer_dns(query)

    def answer_query(self, name_server: socket.socket) -> None:
        with suppress(OSError):
            query, asker = name_server.recvfrom(LONGEST_QUERY)
            if answer := self.answer(query):
                name_server.sendto(answer, asker)
