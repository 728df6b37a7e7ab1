"""Makes the record of each request, and gives it to the audit log and to OpenTelemetry."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ..results import Result
from ..supervisor.run import Run
from . import records
from .records import Record, Subject

if TYPE_CHECKING:
    from .log import AuditLog, AuditTarget


class Recorder:
    """One sandbox's records. It does next to nothing while there is neither a log nor a tracer."""

    def __init__(self, describe_sandbox: Callable[[], tuple[str, str]]) -> None:
        """`describe_sandbox` gives the policy's digest and the isolation level."""
        self._describe_sandbox = describe_sandbox
        self._log: AuditLog | None = None

    def open_log(self, target: AuditTarget) -> None:
        from .log import AuditLog

        self._log = AuditLog(target)

    def check(self) -> None:
        """Refuse a request that could not be recorded."""
        if self._log:
            self._log.check()

    @property
    def is_on(self) -> bool:
        return bool(self._log or records.find_tracer())

    async def record_refusal(self, subject: Subject, error: Exception) -> None:
        record = records.begin(subject, *self._describe_sandbox())
        with records.span_for(records.find_tracer(), record):
            records.complete(record, error, None)
        await self._write(record)

    async def record(self, subject: Subject, run: Run, running: Awaitable[Result]) -> Result:
        """Wait for `running`, and record how it ends."""
        record = records.begin(subject, *self._describe_sandbox())
        try:
            with records.span_for(records.find_tracer(), record):
                try:
                    result = await running
                except BaseException as error:
                    records.complete(record, error, run)
                    raise
                records.complete(record, result, run)
                return result
        finally:
            await self._write(record)

    async def _write(self, record: Record) -> None:
        if self._log:
            await self._log.write(record)

    async def aclose(self) -> None:
        if log := self._log:
            self._log = None
            await log.aclose()
