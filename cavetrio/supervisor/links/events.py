"""Several descriptors behind one, so that one wait is enough for them all."""

from __future__ import annotations

import select


class EventSet:
    """An epoll that knows what it watches."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: set[int] = set()
        self.fileno, self.poll = self._epoll.fileno, self._epoll.poll

    def watch(self, *descriptors: int) -> None:
        for descriptor in descriptors:
            self._epoll.register(descriptor, select.EPOLLIN)
            self._watched.add(descriptor)

    def ignore(self, *descriptors: int) -> None:
        """Call it before closing one. Closing is not enough while a fork of the host holds a copy."""
        for descriptor in self._watched.intersection(descriptors):
            self._watched.remove(descriptor)
            self._epoll.unregister(descriptor)

    def close(self) -> None:
        self._watched.clear()
        self._epoll.close()
