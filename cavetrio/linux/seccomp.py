"""Loading compiled seccomp filters, and answering their notifications."""

from __future__ import annotations

import errno
import fcntl
import os
import struct

from .libc import address_of, syscall
from .remote_memory import open_memory, write_memory

_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3
# Once the keeper has taken a call, only a fatal signal interrupts it, so that it is not done twice.
_WAIT_KILLABLY = 1 << 5
_CONTINUE = 1
_INSTRUCTION_SIZE = 8

_RECEIVE = 0xC050_2100
_SEND = 0xC018_2101
_ID_VALID = 0x4008_2102
_ADD_DESCRIPTOR = 0x4018_2103
_SET_FLAGS = 0x4008_2104
_SYNC_WAKE_UP = 1
_AND_ANSWER = 2
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_BLANK = bytes(_NOTIFICATION.size)
_RESPONSE = struct.Struct("QqiI")
_NEW_DESCRIPTOR = struct.Struct("Q4I")


def load(program: bytes, flags: int = 0) -> int:
    header = struct.pack("HP", len(program) // _INSTRUCTION_SIZE, address_of(program))
    return syscall("seccomp", _SET_MODE_FILTER, flags, header)


def load_with_listener(program: bytes) -> int:
    try:
        return load(program, _NEW_LISTENER | _WAIT_KILLABLY)
    except OSError:  # before Linux 5.19
        return load(program, _NEW_LISTENER)


def hand_over_directly(listener: int) -> None:
    """Since Linux 6.6: wake the keeper on the core that its caller has just left, which is much quicker."""
    try:
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    except OSError:
        return


class Notification:
    """A system call that waits for an answer. Raises FileNotFoundError if its thread has given up."""

    __slots__ = ("_id", "_listener", "arguments", "number", "starts", "texts", "thread")

    def __init__(self, listener: int) -> None:
        self._listener = listener
        fields = _NOTIFICATION.unpack(fcntl.ioctl(listener, _RECEIVE, _BLANK))
        self._id: int = fields[0]
        self.thread: int = fields[1]
        self.number: int = fields[3]
        self.arguments: tuple[int, ...] = fields[6:]
        self.texts: dict[int, str] = {}  # by address, those that have been read
        self.starts: dict[int, str] = {}  # by descriptor, the folders that have been looked up

    def check_waiting(self) -> None:
        """Raise unless the call still waits. Use it after looking up the thread, whose id may be reused."""
        fcntl.ioctl(self._listener, _ID_VALID, struct.pack("Q", self._id))

    def answer(self, error: int = 0, *, value: int = 0) -> None:
        """End the call without running it: with this value, or with this errno."""
        fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, value, -error, 0))

    def write(self, address: int, data: bytes) -> None:
        """Put a result in the caller's memory."""
        with open_memory(self.thread, os.O_WRONLY) as memory:
            self.check_waiting()
            write_memory(memory, address, data)

    def fail(self, error: Exception) -> None:
        try:
            self.answer(getattr(error, "errno", None) or errno.EINVAL)
        except OSError:
            return  # its thread has been killed

    def give(self, descriptor: int, *, close_on_exec: int, at_once: bool = False) -> int:
        """End the call with one of our descriptors, and return its number there. Ours is always closed.

        `at_once` is quicker, but closes ours only after the caller has gone on.
        """
        flags = os.O_CLOEXEC if close_on_exec else 0
        try:
            if at_once:
                try:
                    return self._add(descriptor, _AND_ANSWER, flags)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # as before Linux 5.14
                        raise
            number = self._add(descriptor, 0, flags)
        finally:
            os.close(descriptor)  # before the answer: a file that we hold open for writing cannot be run
        self.answer(value=number)
        return number

    def _add(self, descriptor: int, how: int, flags: int) -> int:
        request = bytearray(_NEW_DESCRIPTOR.pack(self._id, how, descriptor, 0, flags))
        number: int = fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)
        return number

    def proceed(self) -> None:
        """Let the kernel run the call. What its pointers lead to may have changed by then."""
        fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, 0, 0, _CONTINUE))
