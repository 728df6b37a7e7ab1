"""What a call has printed and been denied so far."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from .job import Job
from .result import Denial, Event

if TYPE_CHECKING:
    from ..egress import Redactor

Stream = Literal["stdout", "stderr"]
_MOST_DENIALS = 100


def redactor_for(job: Job) -> Redactor | None:
    """What masks the secrets that this job's worker holds, if it holds any."""
    exposed = [job.secrets.get(each.name) for each in job.lane.plan.rules.credentials if each.expose]
    if not any(exposed):
        return None
    from ..egress import Redactor

    return Redactor(filter(None, exposed))


class Transcript:
    def __init__(self, job: Job) -> None:
        rules = job.lane.plan.rules
        self._room = {"stdout": rules.limits.output, "stderr": rules.limits.output}
        self._chunks: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        self._is_streamed = job.listener is not None
        self.truncated: list[str] = []
        self.masked: list[str] = []
        self.denials: list[Denial] = []
        self.undelivered: list[Event] = []
        self._redactor = redactor_for(job)
        self.has_secrets = self._redactor is not None
        self._filters = {name: self._redactor.stream() for name in self._chunks} if self._redactor else {}

    def write(self, stream: Stream, data: bytes) -> None:
        self._keep(stream, self._filters[stream].feed(data) if self._filters else data)

    def _keep(self, stream: Stream, data: bytes) -> None:
        if not data:
            return
        self.announce(Event(stream, data))
        room = self._room[stream]
        if len(data) > room and stream not in self.truncated:
            self.truncated.append(stream)
        if room:
            self._chunks[stream].append(data[:room])
            self._room[stream] = max(room - len(data), 0)

    def read(self, stream: Stream) -> bytes:
        """All that was kept. Call it when nothing more will be written."""
        if self._filters:
            self._keep(stream, self._filters[stream].flush())
        return b"".join(self._chunks[stream])

    def deny(self, kind: str, target: str, hint: str) -> None:
        denial = Denial(kind, self.redact(target), self.redact(hint))
        if denial not in self.denials and len(self.denials) < _MOST_DENIALS:
            self.denials.append(denial)
            self.announce(Event("denial", denial))

    def announce(self, event: Event) -> None:
        if self._is_streamed:
            self.undelivered.append(event)

    def mask_reply(self, reply: dict[str, Any]) -> dict[str, Any]:
        """A worker's last frame, without the exposed secrets."""
        return {key: each if key == "type" else self.redact(each) for key, each in reply.items()}

    def redact(self, value: Any) -> Any:
        """Mask the exposed secrets in text, bytes, or lists and dicts of them."""
        if self._redactor is None:
            return value
        if isinstance(value, str):
            return self._redactor.redact_text(value)
        if isinstance(value, bytes):
            return self._redactor.redact(value)
        if isinstance(value, list):
            return [self.redact(each) for each in value]
        if isinstance(value, dict):
            return {self.redact(key): self.redact(each) for key, each in value.items()}
        return value
