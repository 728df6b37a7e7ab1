"""inotify, with one instance for the whole process: a user has few, and closing one blocks."""

from __future__ import annotations

import ctypes
import errno
import os
import select
import struct
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any, Generic, TypeVar

from .mounts import mount_point
from .sleeper import Sleeper

T = TypeVar("T", bound=Hashable)

MODIFY, ATTRIB, CLOSE_WRITE = 0x2, 0x4, 0x8
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
IS_FOLDER = 0x4000_0000
MOVED = MOVED_FROM | MOVED_TO
REPLACED = MOVED | CREATE | DELETE
_UNMOUNT, _OVERFLOW = 0x2000, 0x4000
_ONLY_FOLDER, _MASK_ADD = 0x100_0000, 0x2000_0000

_EVENT = struct.Struct("iIII")
_LARGEST_EVENT = _EVENT.size + 256
_READ_SIZE = 4096
_BATCH_SECONDS = 0.003  # between reads, so that a build's many events cost few wake-ups
_MAX_PENDING = 100_000
_DRAIN_EVERY = 512  # calls; each removed watch queues an event, and the kernel's queue is short

# By statfs type. Changes made by another machine, a daemon or the kernel itself raise no event.
_SILENT_FILESYSTEMS = {
    0x6969: "nfs",
    0x65735546: "fuse and virtiofs",
    0x01021997: "9p",
    0x517B: "smb",
    0xFF534D42: "cifs",
    0xFE534D42: "smb2",
    0x00C36400: "ceph",
    0x5346414F: "openafs",
    0x6B414653: "afs",
    0x73757245: "coda",
    0x0BD00BD0: "lustre",
    0x47504653: "gpfs",
    0x19830326: "beegfs",
    0x01161970: "gfs2",
    0x7461636F: "ocfs2",
    0x786F4256: "vboxsf",
    0x7C7C6673: "prl_fs",
    0x9FA0: "proc",
}

_libc = ctypes.CDLL(None, use_errno=True)


def _delivers_events(path: bytes) -> bool:
    statfs = (ctypes.c_ulong * 32)()  # the type is the first field
    return _libc.statfs(path, statfs) == 0 and statfs[0] & 0xFFFF_FFFF not in _SILENT_FILESYSTEMS


class _Instance:
    """The descriptor, opened when first needed, and who holds each watch. Use it under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fd = -1
        self.holders: dict[int, tuple[Watcher[Any], ...]] = {}
        self._calls = 0
        self._followers = 0
        self._reader: tuple[threading.Thread, Sleeper] | None = None  # waking it stops it

    def follow(self) -> None:
        """Have a thread read the events as they come, until each such call has had its `unfollow`."""
        self._open()
        if not self._followers:
            sleeper = Sleeper()
            thread = threading.Thread(target=self._read_on, args=[sleeper], name="cavetrio", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                sleeper.close()
                raise OSError(errno.EAGAIN, "the machine has no room for a thread") from None
            self._reader = thread, sleeper
        self._followers += 1

    def unfollow(self) -> threading.Thread | None:
        """If that stops the thread, it is returned, to be joined once `lock` is free."""
        self._followers -= 1
        if self._followers or not self._reader:
            return None
        thread, sleeper = self._reader
        sleeper.wake()
        return thread

    def _read_on(self, sleeper: Sleeper) -> None:
        with closing(sleeper):
            sleeper.watch(self.fd)
            while not sleeper.sleep():
                with self.lock:
                    is_empty = self.read()
                if is_empty:
                    sleeper.ignore(self.fd)
                    if sleeper.sleep(_BATCH_SECONDS):
                        return
                    sleeper.watch(self.fd)

    def _open(self) -> None:
        if self.fd < 0:
            self.fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self.fd < 0:
                raise OSError(errno.ENOSPC, "no inotify instance is left")

    def add(self, path: bytes, mask: int, holder: Watcher[Any]) -> int:
        self._open()
        self._keep_up()
        watch: int = _libc.inotify_add_watch(self.fd, path, mask | _ONLY_FOLDER | _MASK_ADD)
        if watch < 0:
            raise OSError(ctypes.get_errno(), "inotify_add_watch failed")
        if holder not in (holders := self.holders.get(watch, ())):
            self.holders[watch] = holders + holder.alone if holders else holder.alone
        return watch

    def release(self, watch: int, holder: Watcher[Any]) -> None:
        self.holders[watch] = tuple(each for each in self.holders[watch] if each is not holder)
        if not self.holders[watch]:
            del self.holders[watch]
            _libc.inotify_rm_watch(self.fd, watch)  # fails only if it went with its folder
            self._keep_up()

    def _keep_up(self) -> None:
        self._calls += 1
        if self._calls % _DRAIN_EVERY == 0:
            self.drain()

    def read(self) -> bool:
        """Hand one batch of events to their watchers. True if that emptied the queue."""
        try:
            data = os.read(self.fd, _READ_SIZE) if self.fd >= 0 else b""
        except BlockingIOError:
            return True
        offset = 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            if mask & _OVERFLOW:
                self.lose_all()
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            for holder in self.holders.get(watch, ()):
                holder._receive(watch, name, mask)
        return len(data) <= _READ_SIZE - _LARGEST_EVENT

    def drain(self) -> None:
        """Read all that was queued by now. The bound keeps a busy writer from holding us here."""
        for _ in range(_MAX_PENDING * _EVENT.size // _READ_SIZE * 4):
            if self.read():
                return
        self.lose_all()

    def lose_all(self) -> None:
        for holder in set().union(*self.holders.values()):
            holder.lost = True
            holder._wake()


_instance = _Instance()


def _leave_instance_to_parent() -> None:
    global _instance
    if _instance.fd >= 0:
        os.close(_instance.fd)
    _instance = _Instance()


os.register_at_fork(after_in_child=_leave_instance_to_parent)


class Watcher(Generic[T]):
    """One user's watches on folders. Events are collected for the listeners that it names."""

    def __init__(self, *, exhausted: bool = False, on_event: Callable[[], None] | None = None) -> None:
        """`on_event` is called, from any thread, when there are events to take."""
        self.exhausted = exhausted  # watches or instances ran out; it holds none and tries no more
        self.lost = False  # events were missed
        self._instance = _instance
        self._pending: dict[tuple[T, str], int] = {}
        self.alone = (self,)
        # The usual watch is of a whole folder, for one listener. A large tree's take no container each.
        self._usual_listener: dict[int, T] = {}
        self._usual_watch: dict[T, int] = {}
        # The others.
        self._listeners: dict[int, dict[str | None, set[T]]] = {}
        self._places: dict[T, set[tuple[int, str | None]]] = {}
        self._devices: dict[int, bool] = {}
        self._on_event = None
        if on_event and not exhausted:
            try:
                with self._instance.lock:
                    self._instance.follow()
                self._on_event = on_event
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                self.exhausted = True

    def _wake(self) -> None:
        if self._on_event:
            self._on_event()

    @property
    def reliable(self) -> bool:
        """Whether every change so far has been reported. A forked child's watcher never is."""
        return not (self.lost or self.exhausted) and self._instance is _instance

    def watch(self, folder: str, device: int, mask: int, listener: T, name: str | None = None) -> bool:
        """Report changes to a folder's entries, or to the one with `name`. False if any may be missed."""
        path = os.fsencode(folder)
        if device not in self._devices:
            self._devices[device] = _delivers_events(path)
        if self.exhausted:
            return False
        try:
            with self._instance.lock:
                watch = self._instance.add(path, mask, self)
                if name is None and watch not in self._usual_listener and listener not in self._usual_watch:
                    self._usual_listener[watch], self._usual_watch[listener] = listener, watch
                else:
                    self._listeners.setdefault(watch, {}).setdefault(name, set()).add(listener)
                    self._places.setdefault(listener, set()).add((watch, name))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self.close()  # the user's other programs need watches too
                self.exhausted = True
            return False
        return self._devices[device]

    def forget(self, listener: T) -> None:
        with self._instance.lock:
            if (usual := self._usual_watch.pop(listener, None)) is not None:
                del self._usual_listener[usual]
                self._release_if_unused(usual)
            for watch, name in self._places.pop(listener, ()):
                names = self._listeners[watch]
                names[name].discard(listener)
                if not names[name]:
                    del names[name]
                if not names:
                    del self._listeners[watch]
                    self._release_if_unused(watch)

    def _release_if_unused(self, watch: int) -> None:
        if watch not in self._usual_listener and watch not in self._listeners:
            self._instance.release(watch, self)

    def close(self) -> None:
        self.lost = True
        if self._instance is _instance:
            for listener in [*self._usual_watch, *self._places]:
                self.forget(listener)
            with self._instance.lock:
                reader = self._instance.unfollow() if self._on_event else None
                self._on_event = None
            if reader:
                reader.join()

    def is_quiet(self) -> bool:
        """Whether there is no event to take. It does not block, and is False if it would have to."""
        instance = self._instance
        if instance is not _instance or not instance.lock.acquire(blocking=False):
            return False
        try:
            return instance.read() and not self._pending
        finally:
            instance.lock.release()

    def take(self) -> dict[tuple[T, str], int]:
        """The events since the last call, merged by listener and name."""
        with self._instance.lock:
            if self._instance is _instance:
                self._instance.drain()
            events, self._pending = self._pending, {}
        return events

    def _receive(self, watch: int, name: str, mask: int) -> None:
        was_quiet = not self._pending
        if mask & _UNMOUNT or len(self._pending) > _MAX_PENDING:
            self.lost = True
        elif name:
            names = self._listeners.get(watch, {})
            whole = [*names.get(None, ())] if not mask & MODIFY else []  # another listener asked for that
            if watch in self._usual_listener and not mask & MODIFY:
                whole.append(self._usual_listener[watch])
            for listener in (*whole, *names.get(name, ())):
                self._pending[listener, name] = self._pending.get((listener, name), 0) | mask
        if was_quiet and (self._pending or self.lost):
            self._wake()


class MountWatcher:
    """Tells of mounts that come and go, for which inotify has no event."""

    def __init__(self) -> None:
        self._table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._table.close)
        self._poll = select.poll()
        self._poll.register(self._table, select.POLLPRI)
        self._mounts = self._read()
        self._changed = False

    def _read(self) -> set[bytes]:
        self._table.seek(0)
        return set(self._table.read().splitlines())

    def changed(self) -> bool:
        self._changed = self._changed or bool(self._poll.poll(0))  # the kernel says so only once
        return self._changed

    def take(self) -> set[str]:
        """The mount points that have changed since the last call."""
        if not self.changed():
            return set()
        before, self._mounts, self._changed = self._mounts, self._read(), False
        return set(map(mount_point, before ^ self._mounts))

    def close(self) -> None:
        self._table.close()
