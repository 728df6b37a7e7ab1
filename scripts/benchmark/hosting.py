"""The process of one contender. It takes the turns that it is sent, and checks every answer."""

from __future__ import annotations

import os
import reprlib
import time
from multiprocessing.connection import Connection
from time import perf_counter

from .model import Contender, Figures, Measured, Turn


class WrongAnswer(Exception):
    pass


def host(contender: Contender, expected: object, first: Turn, link: Connection) -> None:
    os.dup2(2, 1)  # stdout is for the tables
    try:
        _kept = contender.before and contender.before()
        if contender.loop:
            from .looping import serve  # here, or anyio would slow down the peers that fork their host

            serve(contender, expected, first, link)
        else:
            _serve(contender, expected, first, link)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        link.send(Figures(failure=" ".join(f"{type(error).__name__}: {error}".split())[:200]))


def record(figures: Figures, began: float, answer: object, expected: object) -> None:
    measured = answer if isinstance(answer, Measured) else Measured([perf_counter() - began], answer)
    if measured.answer != expected:
        raise WrongAnswer(f"{reprlib.repr(measured.answer)} in place of {reprlib.repr(expected)}")
    figures.values += measured.values


def _serve(contender: Contender, expected: object, turn: Turn | None, link: Connection) -> None:
    opened = perf_counter()
    with contender.open() as once:
        while turn:
            figures, start = Figures(), perf_counter()
            while not figures.values or perf_counter() < start + turn.seconds:
                began = perf_counter()
                record(figures, began, once(), expected)
                if (rest := began + turn.period - perf_counter()) > 0:
                    time.sleep(rest)
            figures.elapsed, figures.opening = perf_counter() - start, perf_counter() - opened
            link.send(figures)
            turn = link.recv()
