"""Why a connection or a request goes no further."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from .. import loops
from . import limits


class Refusal(Exception):
    """A reason to go no further. An HTTP client is told `status` and the message; any other is reset.

    The message never quotes what a server sent, which may hold a secret.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    async def answer(self, send: Callable[[bytes], Awaitable[None]], method: bytes) -> None:
        """Responds to a request with this method. The caller then closes the connection."""
        text = f"cavetrio: {self}".encode("ascii", "backslashreplace")
        # Of a refused CONNECT, most clients show the reason phrase alone.
        reason = text[:512] if method == b"CONNECT" else HTTPStatus(self.status).phrase.encode()
        head = b"HTTP/1.1 %d %b\r\nContent-Type: text/plain\r\n" % (self.status, reason)
        head += b"Content-Length: %d\r\nConnection: close\r\n\r\n" % (len(text) + 1)
        with loops.move_on_after(limits.HEAD_TIME):
            await send(head if method == b"HEAD" else head + text + b"\n")


class PolicyRefusal(Refusal):
    """A refusal that is the sandbox's own decision, and so shows in the call's result."""

    def __init__(self, target: str, hint: str, *, kind: str = "network", status: int = 403) -> None:
        """`hint` is the YAML that would allow it or, where none would, a sentence."""
        lead = "to allow it, add " if hint.startswith("network:") else ""
        super().__init__(status, f"{target} is denied: {lead}{hint}")
        self.kind = kind
        self.target = target
        self.hint = hint
