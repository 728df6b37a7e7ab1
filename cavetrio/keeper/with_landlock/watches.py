"""inotify for a call. Landlock does not cover it, so the keeper makes each instance and adds each watch."""

from __future__ import annotations

import errno
import os

from ...linux import processes
from ...linux.libc import syscall
from ...linux.pathnames import read_link
from .. import arguments
from .places import Places, exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...linux.seccomp import Notification

_LINK = "anon_inode:inotify"
_DONT_FOLLOW = 0x0200_0000
_MOST_INSTANCES = 32  # the user has 128 by default, for the host's programs too


class Watches:
    """One cell's inotify instances.

    The kernel gives them all one inode, so each is known by the process and the number that it was given as.
    """

    def __init__(self, places: Places) -> None:
        self._places = places
        self._instances: dict[tuple[int, int], int] = {}

    def forget(self) -> None:
        while self._instances:
            os.close(self._instances.popitem()[1])

    def make(self, call: Notification, name: str) -> None:
        flags = arguments.integer(call, 0) if name == "inotify_init1" else 0
        self._drop_closed()
        if len(self._instances) >= _MOST_INSTANCES:
            raise OSError(errno.EMFILE, "too many instances")
        process = processes.status_field(call.thread, b"Tgid")
        instance = syscall("inotify_init1", flags | os.O_CLOEXEC)
        try:
            number = call.give(os.dup(instance), close_on_exec=flags & os.O_CLOEXEC)
        except OSError:
            os.close(instance)
            raise
        if (replaced := self._instances.pop((process, number), None)) is not None:
            os.close(replaced)
        self._instances[process, number] = instance

    def _drop_closed(self) -> None:
        gone = [key for key in self._instances if read_link("/proc/{}/fd/{}".format(*key)) != _LINK]
        tree = self._places.backend.processes() if gone else []
        for key in gone:
            if os.path.exists(f"/proc/{key[0]}") or all(
                read_link(f"/proc/{pid}/fd/{key[1]}") != _LINK for pid in tree
            ):
                os.close(self._instances.pop(key))

    def _find(self, call: Notification) -> int:
        if os.readlink(arguments.descriptor_link(call, 0)) == _LINK:
            wanted = processes.status_field(call.thread, b"Tgid"), arguments.integer(call, 0)
            # A child has its parent's number, and a duplicate its original's process.
            for fits in (wanted.__eq__, lambda key: key[1] == wanted[1], lambda key: key[0] == wanted[0]):
                for key in filter(fits, reversed(self._instances)):
                    return self._instances[key]
        raise OSError(errno.EINVAL, "not an instance")

    def add(self, call: Notification, name: str) -> None:
        instance, places, mask = self._find(call), self._places, call.arguments[2] & 0xFFFF_FFFF
        path = places.path_in(call, None, 1)
        actual = places.elsewhere(path, folders=True) or path
        with exactly(places.follow(actual, follow=not mask & _DONT_FOLLOW)) as file:
            places.check_file(file, writing=False)
            call.check_waiting()
            watch = syscall("inotify_add_watch", instance, b"/proc/self/fd/%d" % file, mask & ~_DONT_FOLLOW)
        call.answer(value=watch)
