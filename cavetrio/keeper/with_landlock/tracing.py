"""Has the kernel carry out a call on another path, where the keeper cannot do it in the caller's place."""

from __future__ import annotations

import errno

from ...linux import ptrace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...linux.seccomp import Notification
    from ..cell_broker import CellBroker


class Tracer:
    """The repeater of one cell's `chdir` and `execve` calls, and of its `open` calls with `O_PATH`."""

    def __init__(self, broker: CellBroker) -> None:
        self._broker = broker
        self.expected: set[int] = set()  # the traced threads whose next notification is the repeated call

    def repeat(
        self,
        call: Notification,
        changes: dict[int, ptrace.Argument],
        path: str,
        *,
        check_program: Callable[[int], object] = lambda pid: None,
        can_do_without: Callable[[], bool] = lambda: False,
    ) -> None:
        """`path` is for the denial, on a host that refuses tracing."""

        def work() -> None:
            thread, expected = call.thread, self.expected
            try:
                ptrace.repeat(
                    call,
                    changes,
                    before=lambda: expected.add(thread),
                    after=lambda: expected.discard(thread),
                    check_program=check_program,
                )
            except ptrace.CannotTrace:
                if not changes and can_do_without():
                    return call.proceed()
                self._broker.report(call, "untraced", path)
                call.answer(errno.EACCES)

        self._broker.in_a_thread(call, work)
