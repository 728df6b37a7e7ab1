"""The guard's end of its link to one cell. `keeper/guard_link.py` is the other, and lists the messages."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ...wire import packets

if TYPE_CHECKING:
    from ...wire.blueprint import Masks, Verb

_MOST_REFUSALS = 100


class Question(NamedTuple):
    """A system call that waits to hear whether it may go on."""

    number: int
    verb: Verb
    path: str
    source: str | None


class CellLink:
    """Only the guard's thread uses the socket. The supervisor sets the two flags that say so."""

    def __init__(self, link: socket.socket) -> None:
        self.socket = link
        self.is_in_use = False  # set by the supervisor: a call or a session has the cell
        self.is_detached = False  # set by the supervisor: it has closed the cell
        self.has_ended = False  # the keeper has hung up, which it does once the cell's processes have gone
        self.is_writing = False
        self.says_quiet = False  # since its last write; `is_writing` holds until a pass has seen all of those
        self.has_renamed = False
        self.spells = 0  # of writing
        self.sweeps_asked = self.sweeps_done = 0
        self.sent = self.applied = 0  # the numbers of the last masks
        self.landed = 0  # of the last that found every path where it was said to be
        self.masks_in_force: Masks | None = None
        self._on_their_way: dict[int, Masks] = {}
        self._questions: list[Question] = []
        self.refusals: dict[tuple[str, str], str | None] = {}  # by kind and path, the hint

    def hear(self) -> None:
        """Take the messages that have come."""
        while not self.has_ended:
            try:
                (word, *details), _ = packets.receive_to_the_end(self.socket)
            except BlockingIOError:
                return
            except EOFError:
                self.has_ended = True
                return
            if word in ("writing", "quiet"):
                self.is_writing, self.says_quiet = True, word == "quiet"
                self.spells += word == "writing"
            elif word == "renaming":
                self.has_renamed = True
            elif word == "swept":
                self.sweeps_done += 1
            elif word == "applied":
                self.applied = details[0]
                self.masks_in_force = self._on_their_way.pop(self.applied)
                self.landed = self.applied if details[1] else self.landed
            elif word == "refused":
                self.refuse("read", details[0], None)
            else:
                self._questions.append(Question(*details))

    def take_questions(self) -> list[Question]:
        questions, self._questions = self._questions, []
        return questions

    def refuse(self, kind: str, path: str, hint: str | None) -> None:
        if len(self.refusals) < _MOST_REFUSALS:
            self.refusals[kind, path] = hint or self.refusals.get((kind, path))

    def send(self, *message: object) -> None:
        try:
            packets.send(self.socket, message)
        except OSError:
            self.cut()

    def send_masks(self, number: int, masks: Masks) -> None:
        if self.sent != number and not self.has_ended:
            self.sent, self._on_their_way[number] = number, masks
            self.send("masks", number, masks)

    def cut(self) -> None:
        """The keeper ends a cell that has lost its guard."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
