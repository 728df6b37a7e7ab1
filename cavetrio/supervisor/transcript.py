"""What has come of a request so far."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..results import Denial, Event, Usage
from .request import Request

if TYPE_CHECKING:
    from .masking import Masker

OutputName = Literal["stdout", "stderr"]
_MOST_DENIALS = 100


def masker_for(request: Request) -> Masker | None:
    """What masks the secrets that this request's worker holds, if it holds any."""
    exposed = [request.secrets.get(each.name) for each in request.plan.rules.credentials if each.expose]
    if not any(exposed):
        return None
    from .masking import Masker

    return Masker(list(filter(None, exposed)))


class Transcript:
    """A request's output, denials, connections and usage, with the exposed secrets masked."""

    def __init__(self, request: Request, *, is_streamed: bool = False) -> None:
        rules = request.plan.rules
        self._room = {"stdout": rules.limits.output, "stderr": rules.limits.output}
        self._chunks: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        self._is_streamed = is_streamed
        self.usage = Usage()
        self.connections: dict[tuple[str, int], None] = {}  # an ordered set
        self.truncated: list[str] = []
        self.masked: list[str] = []
        self.denials: list[Denial] = []
        self.undelivered: list[Event] = []
        self._masker = masker = masker_for(request)
        self.has_secrets = masker is not None
        self._filters = {name: masker.messages.stream() for name in self._chunks} if masker else {}

    def write(self, stream: OutputName, data: bytes) -> None:
        self._keep(stream, self._filters[stream].feed(data) if self._filters else data)

    def _keep(self, stream: OutputName, data: bytes) -> None:
        if not data:
            return
        if self._filters and self._filters[stream].has_masked:
            self.note_masked(stream)
        self.announce(Event(stream, data))
        room = self._room[stream]
        if len(data) > room and stream not in self.truncated:
            self.truncated.append(stream)
        if room:
            self._chunks[stream].append(data[:room])
            self._room[stream] = max(room - len(data), 0)

    def read(self, stream: OutputName) -> bytes:
        """All that was kept. Call it when nothing more will be written."""
        if self._filters:
            self._keep(stream, self._filters[stream].flush())
        return b"".join(self._chunks[stream])

    def carry_over(self, earlier: Transcript) -> None:
        """Start with output that no request was there to take."""
        self.write("stdout", earlier.read("stdout"))
        self.write("stderr", earlier.read("stderr"))
        self.note_masked(*earlier.masked)

    def deny(self, kind: str, target: str, hint: str, *, longest: int | None = None) -> None:
        # Masked before it is cut, or the start of an exposed secret could be left.
        denial = Denial(kind, *(text[:longest] for text in self.mask_data([target, hint], "denials")))
        if denial not in self.denials and len(self.denials) < _MOST_DENIALS:
            self.denials.append(denial)
            self.announce(Event("denial", denial))

    def announce(self, event: Event) -> None:
        if self._is_streamed:
            self.undelivered.append(event)

    def note_masked(self, *parts: str) -> None:
        self.masked = list(dict.fromkeys([*self.masked, *parts]))

    def mask_reply(self, reply: dict[str, Any]) -> dict[str, Any]:
        """A worker's last frame, without the exposed secrets."""
        if self._masker is None:
            return reply
        masked = dict(reply)
        for key, each in reply.items():
            if key in ("message", "traceback") and isinstance(each, str):
                masked[key] = self.redact(each, "error")
            elif key == "displays" and isinstance(each, list):
                masked[key] = self._noted(each, self._masker.displays(each), key)
            elif key != "type":
                masked[key] = self.mask_data(each, key if key in ("value", "text") else "error")
        return masked

    def mask_files(self, files: dict[str, bytes], left_out: list[str]) -> tuple[dict[str, bytes], list[str]]:
        """The files, and the names of those left out. Each that changes is noted under its new name."""
        if self._masker is None:
            return files, left_out
        masked, names = self._masker.data([files, left_out])
        pairs = zip([*files, *left_out], [*masked, *names], strict=True)
        self.note_masked(*(new for old, new in pairs if old != new or files.get(old) is not masked.get(new)))
        return masked, names

    def mask_data(self, value: Any, part: str | None = None) -> Any:
        """JSON or bytes, without the exposed secrets that are too long to be there by chance."""
        return self._noted(value, self._masker.data(value), part) if self._masker else value

    def redact(self, message: str | None, part: str) -> Any:
        """A message for a reader, without any exposed secret."""
        if self._masker is None or message is None:
            return message
        masked = self._masker.messages.redact_text(message)
        return message if masked == message else self._noted(message, masked, part)

    def _noted(self, original: Any, masked: Any, part: str | None) -> Any:
        if part and masked is not original:
            self.note_masked(part)
        return masked
