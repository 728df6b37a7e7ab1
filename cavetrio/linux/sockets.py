"""Sockets without the `socket` module, whose enums would take a third of the keeper's start."""

from __future__ import annotations

import _socket


class Socket(_socket.socket):
    """A socket that a `with` block closes."""

    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def accept_one(self) -> tuple[Socket, object]:
        descriptor, peer = self._accept()  # type: ignore[attr-defined]
        return Socket(fileno=descriptor), peer


def packet_pair() -> tuple[Socket, Socket]:
    first, second = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    return Socket(fileno=first.detach()), Socket(fileno=second.detach())
