"""Ways for tasks to wait for one another. Each is fair, and does not yield unless it has to wait."""

from __future__ import annotations

from .running import new_event
from .types import Flag


class WaitQueue:
    """Tasks that sleep until they are woken, the longest asleep first."""

    def __init__(self) -> None:
        self._sleepers: dict[Flag, None] = {}

    def __len__(self) -> int:
        return len(self._sleepers)

    async def wait(self) -> None:
        self._sleepers[woken := new_event()] = None
        try:
            await woken.wait()
        except BaseException:
            if woken.is_set():
                self.wake_one()  # it was cancelled before it could use its turn
            else:
                del self._sleepers[woken]
            raise

    def wake_one(self) -> None:
        if (first := next(iter(self._sleepers), None)) is not None:
            del self._sleepers[first]
            first.set()

    def wake_all(self) -> None:
        while self._sleepers:
            self.wake_one()


class Semaphore:
    """A number of places that tasks take and give back."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._queue = WaitQueue()
        self._waiting = 0  # with those that have been woken, and have yet to run

    def try_acquire(self) -> bool:
        if self._free <= self._waiting:
            return False
        self._free -= 1
        return True

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        self._waiting += 1
        try:
            await self._queue.wait()
        finally:
            self._waiting -= 1
        self._free -= 1

    def release(self) -> None:
        self._free += 1
        self._queue.wake_one()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()
