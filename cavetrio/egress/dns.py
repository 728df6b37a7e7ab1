"""Answers a worker's DNS queries with stand-in addresses. Nothing here looks a name up."""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable, Sequence

from ..policy.language.hosts import allow_hint, canonical_host, host_matches, is_address
from ..policy.language.model import Destination
from . import limits
from .addresses import STAND_INS
from .refusal import PolicyRefusal

_NO_ERROR, _FORMAT_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME, _NOT_IMPLEMENTED = range(5)
_HEADER = struct.Struct("!6H")
_IS_RESPONSE, _OPCODE, _RECURSION_DESIRED = 0x8000, 0x7800, 0x0100
_AUTHORITATIVE_WITH_RECURSION = 0x0480
_A_IN = b"\0\1\0\1"
# Points back at the question's name. Not to be cached, as a stand-in means nothing to another call.
_A_RECORD = b"\xc0\x0c" + _A_IN + struct.pack("!IH", 0, 4)
_FIRST_STAND_IN = 256  # past the proxy's own address


class StandIns:
    """One call's names, each with the address that was made up for it."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        report: Callable[[PolicyRefusal], None],
        names: dict[str, str] | None = None,
    ) -> None:
        """`names`, by address, may be shared with others that answer for the same loopback."""
        self._destinations = destinations
        self._report = report
        self._addresses: dict[str, str] = {}
        self.names = {} if names is None else names

    def answer(self, query: bytes) -> bytes | None:
        """The response, or None for what is not a query."""
        if len(query) < _HEADER.size:
            return None
        ident, flags, questions, *_ = _HEADER.unpack_from(query)
        if flags & _IS_RESPONSE:
            return None
        question = record = b""
        if flags & _OPCODE:
            code = _NOT_IMPLEMENTED
        elif questions != 1 or not (parsed := _read_question(query)):
            code = _FORMAT_ERROR
        else:
            name, question = parsed
            code, address = self._look_up(name)
            if address and question.endswith(_A_IN):
                record = _A_RECORD + socket.inet_aton(address)
        flags = flags & (_OPCODE | _RECURSION_DESIRED) | _IS_RESPONSE | _AUTHORITATIVE_WITH_RECURSION | code
        return _HEADER.pack(ident, flags, bool(question), bool(record), 0, 0) + question + record

    def lists_name_in(self, query: bytes) -> bool:
        try:
            return (parsed := _read_question(query)) is not None and self._lists(canonical_host(parsed[0]))
        except ValueError:
            return False

    def _lists(self, host: str) -> bool:
        return any(host_matches(entry.host, host) for entry in self._destinations)

    def _look_up(self, name: str) -> tuple[int, str | None]:
        try:
            host = canonical_host(name)
        except ValueError:
            return _NO_SUCH_NAME, None
        if name.lower() == "localhost":
            return _NO_ERROR, host
        if is_address(host) or host.endswith(".arpa"):  # libraries make reverse look-ups unasked
            return _NO_SUCH_NAME, None
        if not self._lists(host):
            self._report(PolicyRefusal(host, f"{allow_hint(host, 443)}  # with :PORT unless the port is 443"))
            return _NO_SUCH_NAME, None
        if len(self._addresses) < len(self.names):
            self._addresses = {name: address for address, name in self.names.items()}
        if host not in self._addresses:
            if len(self.names) >= limits.NAMES:
                self._report(
                    PolicyRefusal(host, f"one call may look up {limits.NAMES} names; split the work")
                )
                return _SERVER_FAILURE, None
            address = str(STAND_INS[_FIRST_STAND_IN + len(self.names)])
            self._addresses[host], self.names[address] = address, host
        return _NO_ERROR, self._addresses[host]


def _read_question(query: bytes) -> tuple[str, bytes] | None:
    """The name asked for, and the question as it was written."""
    labels: list[str] = []
    position = _HEADER.size
    while position < min(len(query) - 4, _HEADER.size + 255):
        length = query[position]
        if length == 0:
            return ".".join(labels), query[_HEADER.size : position + 5]
        if length > 63:
            break
        label = query[position + 1 : position + 1 + length]
        labels.append(label.replace(b".", b"\\.").decode("ascii", "backslashreplace"))
        position += 1 + length
    return None
