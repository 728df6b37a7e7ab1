"""The guard's end of its link to one cell. `keeper/guard_link.py` is the other."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from ...wire import guard_messages as messages
from ...wire import packets
from ...wire.guard_messages import Question
from ...wire.message import Message

if TYPE_CHECKING:
    from ...wire.blueprint import Masks

_MOST_REFUSALS = 100


class GuardedCell:
    """What a guard knows of one cell. Only the guard's thread uses the socket."""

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
                message, _ = packets.receive_to_the_end(self.socket)
            except BlockingIOError:
                return
            except EOFError:
                self.has_ended = True
                return
            match message:
                case messages.Writing():
                    self.is_writing, self.says_quiet = True, False
                    self.spells += 1
                case messages.Quiet():
                    self.is_writing = self.says_quiet = True
                case messages.Renaming():
                    self.has_renamed = True
                case messages.WritersChecked():
                    self.sweeps_done += 1
                case messages.Applied():
                    self.applied = message.number
                    self.masks_in_force = self._on_their_way.pop(self.applied)
                    self.landed = self.applied if message.has_landed else self.landed
                case messages.ReadRefused():
                    self.refuse("read", message.path, None)
                case Question():
                    self._questions.append(message)

    def take_questions(self) -> list[Question]:
        questions, self._questions = self._questions, []
        return questions

    def refuse(self, kind: str, path: str, hint: str | None) -> None:
        if len(self.refusals) < _MOST_REFUSALS:
            self.refusals[kind, path] = hint or self.refusals.get((kind, path))

    def send(self, message: Message) -> None:
        try:
            packets.send(self.socket, message)
        except OSError:
            self.cut()

    def send_masks(self, number: int, masks: Masks) -> None:
        if self.sent != number and not self.has_ended:
            self.sent, self._on_their_way[number] = number, masks
            self.send(messages.NewMasks(number, masks))

    def cut(self) -> None:
        """The keeper ends a cell that has lost its guard."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
