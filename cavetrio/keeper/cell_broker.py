"""What the keeper holds for one cell in order to answer its system calls."""

from __future__ import annotations

import _socket
import _thread
import errno

from ..linux.marks import job_mark
from ..linux.sockets import Socket
from ..wire import packets
from ..wire.cell_messages import Denied

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..linux.seccomp import Notification
    from ..wire.blueprint import CellPlan
    from .guard_link import GuardLink

_MOST_THREADS = 256


class Refused(Exception):
    """The error for a connection to `target` that the policy does not allow."""

    def __init__(self, target: str) -> None:
        self.target = target


class CellBroker:
    """The base class of what answers one cell's system calls. Each level has a subclass.

    The template has a broker too, whose `link` and `proxy_link` are None.
    """

    def __init__(self, plan: CellPlan, link: Socket | None, proxy_link: Socket | None) -> None:
        self.plan = plan
        self.link = link
        self.proxy_link = proxy_link  # takes the connections that the supervisor is to serve
        self.guard: GuardLink | None = None  # if the cell shows any of the host's own folders
        self._waiting: set[Notification] = set()

    def is_alone(self, call: Notification) -> bool:
        """Whether the caller is the cell's only process."""
        raise NotImplementedError

    def connect(self, call: Notification) -> None:
        """Make the caller's connection, which may block.

        Raises the OSError that it should get, or `Refused`.
        """
        raise NotImplementedError

    def broker(self, call: Notification, name: str) -> None:
        """Answer a call that only this level refers to the keeper, or raise its OSError."""
        raise NotImplementedError

    def screen(self, call: Notification, name: str) -> None:
        """Pass a call that writes to the `broker` method, once any guard has heard of it."""
        if self.guard:
            self.guard.screen(call, name, lambda: self.broker(call, name))
        else:
            self.broker(call, name)

    def start_connecting(self, call: Notification) -> None:
        def work() -> None:
            self.connect(call)
            call.answer()

        self.in_a_thread(call, work)

    def in_a_thread(self, call: Notification, work: Callable[[], object]) -> None:
        """Run work that may block in a thread. The work answers the call unless it raises."""

        def run() -> None:
            try:
                work()
            except Refused as refusal:
                self.report(call, "connect", refusal.target)
                call.fail(OSError(errno.EACCES, "refused"))
            except Exception as error:
                call.fail(error)
            finally:
                self._waiting.discard(call)

        if len(self._waiting) >= _MOST_THREADS:
            raise OSError(errno.EAGAIN, "too many calls are waiting")
        self._waiting.add(call)
        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:
            self._waiting.discard(call)
            raise OSError(errno.EAGAIN, "the machine has no room for a thread") from None

    def report(self, call: Notification, kind: str, target: str) -> None:
        try:
            call.check_waiting()
            if self.link:
                packets.send(
                    self.link, Denied(kind, target, job_mark(call.thread)), flags=_socket.MSG_DONTWAIT
                )
        except OSError:
            return  # the call is over, or the supervisor has more reports than it has read
