"""Why a connection or a request goes no further."""

from __future__ import annotations

import trio

CONNECTION_ERRORS = (OSError, trio.BrokenResourceError)


class Refusal(Exception):
    """An HTTP client is told `status` and the message; any other client is reset.

    The message never quotes what a server sent, which may hold a secret.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Denial(Refusal):
    """A refusal that is the sandbox's own decision, and so shows in the call's result."""

    def __init__(self, target: str, hint: str, *, kind: str = "network", status: int = 403) -> None:
        super().__init__(status, f"{target} is denied: {hint}")
        self.kind = kind
        self.target = target
        self.hint = hint
