"""Helpers for both isolation levels: a cell's descriptors and paths, and forking the keeper's processes."""

from __future__ import annotations

import os
import select

from ..linux.pathnames import nearest
from ..linux.processes import SIGKILL, Descriptor, open_pidfd, poll_one
from ..linux.sockets import Socket
from ..wire import packets
from ..wire.keeper_messages import KeeperKilled, SetupFailed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import NoReturn

    from ..wire.blueprint import BindMode, Blueprint, View
    from ..wire.keeper_messages import OpenCell

_EXIT_PATIENCE_MS = 2000


class CellDescriptors:
    """The descriptors that come with the order for a cell."""

    def __init__(self, order: OpenCell, descriptors: list[int]) -> None:
        link, proxy_link, *rest = descriptors
        self.link = Socket(fileno=link)
        self.proxy_link = Socket(fileno=proxy_link)
        self.guard = Socket(fileno=rest.pop(0)) if order.is_guarded else None
        self.shared = rest  # from `CellBackend.share`, if this cell is to join another


def binds_of(blueprint: Blueprint, view: View) -> dict[str, BindMode]:
    """The host's paths that a cell reaches, parents first."""
    wanted = dict(blueprint["binds"])
    if workspace := view["workspace"]:
        wanted |= dict.fromkeys(filter(None, [workspace[0], view["repository"]]), workspace[1])
    binds: dict[str, BindMode] = {}
    for path, mode in sorted(wanted.items()):
        # A write grant inside a writable workspace only lifts a default. A mount would stop renames onto it.
        if mode != "write" or binds.get(nearest(path, binds) or "") != "write":
            binds[path] = mode
    return binds


def fingerprint(folders: Iterable[str]) -> list[object]:
    """A value that changes with anything that is done to these folders, or to the names in them."""
    marks: list[object] = []
    for folder in folders:
        status = os.stat(folder)
        marks.append((status[:7], status.st_ctime_ns, status.st_mtime_ns))
    return marks


def run_and_exit(link: Socket, job: Callable[[], object]) -> NoReturn:
    try:
        job()
    except (EOFError, ConnectionError):
        pass  # the supervisor has hung up
    except Exception as error:
        report_failure(link, error)
    finally:
        os._exit(0)


def report_failure(link: Socket, error: Exception) -> None:
    packets.send(link, SetupFailed(f"{type(error).__name__}: {error}", getattr(error, "errno", None)))


def fork(link: Socket, job: Callable[[], object]) -> int:
    return os.fork() or run_and_exit(link, job)


def fork_keeper(lifeline: Socket, control: int, job: Callable[[], object]) -> None:
    """Run `job` in a child, the keeper, and wait for it to exit.

    It is killed if it does not leave once the supervisor has hung up.
    """
    keeper = fork(lifeline, job)
    os.close(control)
    with Descriptor(open_pidfd(keeper)) as has_exited:
        events = select.poll()
        events.register(has_exited, select.POLLIN)
        events.register(lifeline, select.POLLHUP)
        events.poll()
        if not poll_one(has_exited, select.POLLIN, _EXIT_PATIENCE_MS):
            os.kill(keeper, SIGKILL)
    if os.WIFSIGNALED(os.waitpid(keeper, 0)[1]):
        packets.send(lifeline, KeeperKilled())
