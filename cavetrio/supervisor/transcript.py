"""What has come of a request so far."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..results import Denial, Event, Usage
from .newest import NewestBytes
from .request import Request

if TYPE_CHECKING:
    from ..egress.redact import RedactingStream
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

    def __init__(
        self, request: Request, *, is_streamed: bool = False, keeps_newest: bool = False, share: float = 1
    ) -> None:
        """Of each stream it keeps a `share` of `limits.output`: the start, or else the newest."""
        room = int(request.plan.rules.limits.output * share)
        self._room = {"stdout": room, "stderr": room}
        self._chunks: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        self._newest = {name: NewestBytes(room) for name in self._chunks} if keeps_newest else {}
        self._is_streamed = is_streamed
        self.usage = Usage()
        self.connections: dict[tuple[str, int], None] = {}  # an ordered set
        self.refused_addresses: set[str] = set()
        self.truncated: list[str] = []
        self.masked: list[str] = []
        self.denials: list[Denial] = []
        self.undelivered: list[Event] = []
        self._masker = masker = masker_for(request)
        self.has_secrets = masker is not None
        self._filters: dict[tuple[OutputName, int], RedactingStream] = {}

    def write(self, stream: OutputName, data: bytes, *, source: int = 0) -> None:
        """Each `source` is masked apart, as a secret may span two of its writes. No data is its end."""
        if self._masker:
            if (stream, source) not in self._filters:
                self._filters[stream, source] = self._masker.messages.stream()
            redacting = self._filters[stream, source]
            data = redacting.feed(data) if data or not source else self._filters.pop((stream, source)).flush()
            if redacting.has_masked:
                self.note_masked(stream)
        self._keep(stream, data)

    def _keep(self, stream: OutputName, data: bytes) -> None:
        if not data:
            return
        self.announce(Event(stream, data))
        room = self._room[stream]
        if len(data) > room:
            self.note_truncated(stream)
        self._room[stream] = max(room - len(data), 0)
        if self._newest:
            self._newest[stream].write(data)
        elif room:
            self._chunks[stream].append(data[:room])

    def note_truncated(self, stream: str) -> None:
        if stream not in self.truncated:
            self.truncated.append(stream)

    def flush(self, stream: OutputName) -> None:
        """Let out what is being held back because it may be the start of a secret."""
        for (name, _), redacting in self._filters.items():
            if name == stream:
                self._keep(stream, redacting.flush())
                if redacting.has_masked:
                    self.note_masked(stream)

    def read(self, stream: OutputName) -> bytes:
        """All that was kept. Call it when nothing more will be written."""
        self.flush(stream)
        return self.take(stream) if self._newest else b"".join(self._chunks[stream])

    def take(self, stream: OutputName) -> bytes:
        """Where the newest is kept: that, which is then forgotten."""
        self._room[stream] = self._newest[stream].limit
        return self._newest[stream].take()

    def carry_over(self, earlier: Transcript) -> None:
        """Start with output that no request was there to take."""
        self.write("stdout", earlier.read("stdout"))
        self.write("stderr", earlier.read("stderr"))
        self.note_masked(*earlier.masked)
        for stream in earlier.truncated:
            self.note_truncated(stream)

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
