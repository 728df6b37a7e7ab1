"""A session's one view of the proxy: its cells' connections, and the name server that they share."""

from __future__ import annotations

import socket
from contextlib import suppress

from ... import loops
from ..links.cell import CellHandle
from ..links.proxy import LONGEST_QUERY, ProxyLink
from .background import Reactor


class SessionNetwork:
    """Serves each cell's connections all the time, with the rights of that cell's plan."""

    def __init__(self, reactor: Reactor, name_server: socket.socket) -> None:
        self._reactor = reactor
        self._name_server = name_server
        self._cells: dict[CellHandle, tuple[ProxyLink, loops.TaskSet]] = {}

    def add(self, cell: CellHandle, proxy: ProxyLink, connections: loops.TaskSet) -> None:
        def accept() -> None:
            with suppress(OSError):  # the host is out of descriptors, and the client sees a reset
                if not proxy.accept():
                    self._reactor.ignore(cell.proxy_link.fileno())

        if not self._cells:
            self._reactor.watch(self._name_server.fileno(), self._answer_query)
        self._cells[cell] = proxy, connections
        cell.events.ignore(cell.proxy_link.fileno())
        self._reactor.watch(cell.proxy_link.fileno(), accept)

    def remove(self, cell: CellHandle) -> None:
        if cell in self._cells:
            self._cells.pop(cell)[1].cancel()
            self._reactor.ignore(cell.proxy_link.fileno())
            if not self._cells:
                self._reactor.ignore(self._name_server.fileno())

    def _answer_query(self) -> None:
        """Who asks cannot be told. So any plan's names are answered, and each cell's connections judged."""
        with suppress(OSError):
            query, asker = self._name_server.recvfrom(LONGEST_QUERY)
            proxies = [proxy for proxy, _ in self._cells.values()]
            willing = [proxy for proxy in proxies if proxy.lists_name_in(query)][:1]
            for proxy in willing or [proxy for proxy in proxies if proxy.is_busy] or proxies[:1]:
                answer = proxy.answer(query)
            if answer:
                self._name_server.sendto(answer, asker)
