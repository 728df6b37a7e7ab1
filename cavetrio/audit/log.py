"""Delivers audit records to a file or a callable, on a thread, so that a slow one cannot stall the calls."""

from __future__ import annotations

import json
import logging
import os
import queue
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from inspect import iscoroutinefunction

from .. import loops
from ..errors import CallRefused, PolicyError
from ..supervisor.arguments import PathLike
from ..supervisor.failures import host_exhausted
from .records import Record

AuditTarget = PathLike | Callable[[Record], object]

_CODE = "cave_sandbox_audit_failed"
_PATIENCE = 0.25  # seconds that a call waits for its record to be written
_CLOSING_PATIENCE = 5.0
_RETRY = 0.1
_MOST_BEHIND = 10_000
_logger = logging.getLogger("cavetrio")


class AuditLog:
    """A queue of records, and the thread that delivers them in order."""

    def __init__(self, target: AuditTarget) -> None:
        if iscoroutinefunction(target):
            raise TypeError("audit= takes a path or a plain function: it is called on a thread of its own")
        self._sink = target if callable(target) else _LogFile(target)
        self._queue: queue.SimpleQueue[tuple[Record | None, loops.ThreadEvent]] = queue.SimpleQueue()
        self._overdue: loops.ThreadEvent | None = None
        self._failure: OSError | None = None
        self._is_abandoned = threading.Event()
        try:
            threading.Thread(target=self._deliver_all, name="cavetrio audit", daemon=True).start()
        except RuntimeError as error:
            if isinstance(self._sink, _LogFile):
                self._sink.close()
            raise host_exhausted(error) from None

    def check(self) -> None:
        """Nothing new runs while it could not be recorded."""
        if (failure := self._failure) or self._queue.qsize() > _MOST_BEHIND:
            cause = f"cannot be written: {failure.strerror}" if failure else "has fallen far behind"
            hint = "Free its disk, or unblock its reader. Calls are taken again once it has caught up."
            raise CallRefused(_CODE, f"the audit log {cause}", hint)

    async def write(self, record: Record) -> None:
        if self._queue.qsize() > 2 * _MOST_BEHIND:
            return  # `check` has been refusing all along, so this call never ran
        self._queue.put((record, written := loops.ThreadEvent()))
        if self._overdue is None or self._overdue.is_set():  # one call waits for a stalled log, not each
            with loops.move_on_after(_PATIENCE, shield=True):
                await written.wait()
        if not written.is_set():
            self._overdue = written

    async def aclose(self) -> None:
        self._queue.put((None, closed := loops.ThreadEvent()))
        with loops.move_on_after(_CLOSING_PATIENCE, shield=True):
            await closed.wait()
        if not closed.is_set():
            _logger.error("the sandbox closed with %d audit records unwritten", self._queue.qsize())
        self._is_abandoned.set()

    def _deliver_all(self) -> None:
        while True:
            record, done = self._queue.get()
            if record is not None:
                self._deliver(record)
            elif isinstance(self._sink, _LogFile):
                self._sink.close()
            done.set()
            if record is None:
                return

    def _deliver(self, record: Record) -> None:
        while True:
            try:
                self._sink(record)
            except BaseException as error:
                if isinstance(self._sink, _LogFile) and isinstance(error, OSError):
                    self._failure = error
                    if not self._is_abandoned.wait(_RETRY):
                        continue
                    return
                _logger.exception("the audit function raised, and its record is lost")
            self._failure = None
            return


class _LogFile:
    """A file of JSON Lines. Each line is one appending write, so any number of processes can share it."""

    def __init__(self, path: PathLike) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK  # a pipe needs a reader
        try:
            self._descriptor = os.open(path, flags, 0o600)
        except OSError as error:
            message = f"the audit log {os.fspath(path)!r} cannot be opened: {error.strerror}"
            raise PolicyError(_CODE, message, "Name a file in a folder that this user may write.") from None
        os.set_blocking(self._descriptor, True)
        self._is_mid_line = False
        if stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            with suppress(OSError), open(path, "rb") as file:  # an earlier host may have filled the disk
                file.seek(-1, os.SEEK_END)
                self._is_mid_line = file.read(1) != b"\n"

    def __call__(self, record: Record) -> None:
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        while True:
            data = b"\n" + line if self._is_mid_line else line
            self._is_mid_line = os.write(self._descriptor, data) < len(data)
            if not self._is_mid_line:
                return

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)
