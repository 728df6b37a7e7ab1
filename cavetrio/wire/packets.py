"""Messages with descriptors, on SOCK_SEQPACKET sockets.

They are marshalled, so only a trusted sender's may be read: the supervisor's, the keeper's or a cell's.
"""

from __future__ import annotations

import os
import struct
from _socket import CMSG_SPACE, MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_NOSIGNAL, SCM_RIGHTS, SOL_SOCKET

from ..linux.processes import memory_file
from .message import Message, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Sequence
    from typing import TypeVar

    M = TypeVar("M", bound=Message)

_LARGEST_INLINE = 16384
_IN_FILE = b"\0"  # no marshalled value starts with this
_ROOM_FOR_DESCRIPTORS = CMSG_SPACE(16 * 4)


def send_bytes(
    link: socket, data: bytes | memoryview, descriptors: Sequence[int] = (), flags: int = 0
) -> int:
    rights = (
        [(SOL_SOCKET, SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))] if descriptors else []
    )
    return link.sendmsg([data], rights, flags | MSG_NOSIGNAL)


def receive_bytes(link: socket, size: int = _LARGEST_INLINE) -> tuple[bytes, list[int]]:
    """Receive one packet and its descriptors. Raises EOFError once the other end has closed."""
    try:
        data, extras, flags, _ = link.recvmsg(size, _ROOM_FOR_DESCRIPTORS, MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        raise EOFError from None
    descriptors = memoryview(extras[0][2]).cast("i").tolist() if extras else []
    if flags & MSG_CTRUNC or not data:
        close_all(descriptors)
        raise OSError(24, os.strerror(24)) if data else EOFError  # EMFILE
    return data, descriptors


def send(link: socket, message: Message, descriptors: Sequence[int] = (), flags: int = 0) -> None:
    data = encode(message)
    if len(data) <= _LARGEST_INLINE:
        send_bytes(link, data, descriptors, flags)
        return
    with open(memory_file("packet"), "wb") as file:
        file.write(data)
        file.flush()
        send_bytes(link, _IN_FILE, [*descriptors, file.fileno()], flags)


def receive(link: socket) -> tuple[Message, list[int]]:
    data, descriptors = receive_bytes(link)
    if data == _IN_FILE:
        with open(descriptors.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    return decode(data), descriptors


def expect(link: socket, kind: type[M]) -> tuple[M, list[int]]:
    """The next message, where the protocol allows only one kind."""
    message, descriptors = receive(link)
    assert isinstance(message, kind), message
    return message, descriptors


def receive_to_the_end(link: socket) -> tuple[Message, list[int]]:
    """The next message. Raises EOFError only once all that the other end sent has been read."""
    try:
        return receive(link)
    except EOFError:
        # If it closed with a message of ours unread, the kernel reports that once, ahead of its last words.
        return receive(link)


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
