"""The socket files that a call has made. It may connect to no other.

Where a file lies proves nothing, as a call can link or move a host's socket out of a write grant.
"""

from __future__ import annotations

import _thread
import errno
import os
import stat

from ...linux import landlock
from .. import arguments, connector
from ..cell_broker import Refused
from .places import exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

    from ...linux.seccomp import Notification
    from .places import Places

_MOST_FILES = 1024


class SocketFiles:
    """The handler of one cell's `bind` and `connect` calls on socket files."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._loopback = places.backend.loopback

    def bind(self, call: Notification, held: socket.socket, written: str) -> None:
        if self._loopback.forget_files(deleted_only=True) >= _MOST_FILES:
            raise OSError(errno.ENOBUFS, "too many socket files")
        places = self._places
        real = places.resolve(_full_path(places, call, written), follow=False)
        if os.path.lexists(real):
            raise OSError(errno.EADDRINUSE, "it exists")
        permissions = os.fstat(held.fileno()).st_mode & 0o777 & ~places.umask_of(call)
        with places.reach_name(real) as place:
            call.check_waiting()
            # The file is born with this mode, which no worker can give to one that it puts in its place.
            os.fchmod(held.fileno(), stat.S_ISUID | permissions)
            _bind_from(f"/proc/self/fd/{place.folder}", held, place.name, os.path.dirname(real))
            with place.find() as file:
                status = os.fstat(file)
                if stat.S_ISSOCK(status.st_mode) and status.st_mode & stat.S_ISUID:
                    os.chmod(f"/proc/self/fd/{file}", permissions)
                    self._loopback.add_file(file)

    def connect(self, call: Notification, held: socket.socket, written: str) -> None:
        real = self._places.resolve(_full_path(self._places, call, written), follow=True)
        if not self._places.path_rules.is_granted(real):
            raise OSError(errno.ENOENT, "outside the grants")
        with exactly(real) as file:
            status = os.fstat(file)
            if not stat.S_ISSOCK(status.st_mode):
                raise OSError(errno.ECONNREFUSED, "not a socket")
            if not self._loopback.has_file(file):
                raise Refused(real)
            connector.connect_to_file(held.fileno(), file)


def _full_path(places: Places, call: Notification, written: str) -> str:
    return arguments.past_own_link(call, places.absolute(call, None, written))


def _bind_from(start: str, held: socket.socket, path: str, folder: str) -> None:
    """Bind on a thread that Landlock holds to the checked folder, since `bind` follows symlinks."""
    failures: list[Exception] = []
    done = _thread.allocate_lock()

    def bind() -> None:
        try:
            landlock.enforce(landlock.make_ruleset(1, [(folder, landlock.MAKE_SOCKET)]))
            held.bind(path)
        except Exception as error:
            failures.append(error)
        finally:
            done.release()

    done.acquire()
    os.chdir(start)  # for every thread, but no other uses relative paths
    try:
        _thread.start_new_thread(bind, ())
        done.acquire()
    except RuntimeError:
        raise OSError(errno.EAGAIN, "the machine has no room for a thread") from None
    finally:
        os.chdir("/")
    if failures:
        raise failures[0]
