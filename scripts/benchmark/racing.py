"""Gives the contenders their turns, one at a time and in a new order each round."""

from __future__ import annotations

import multiprocessing
import random
import time
from contextlib import ExitStack, closing, suppress

from .hosting import host
from .model import Contender, Figures, Outcome, Turn, Work

_ROUNDS = 8
_QUICK_ROUNDS = 2
_WARM_UP = 0.1
_SETTLING = 0.02  # for the last contender to finish what it does behind its caller's back
_PATIENCE = 60
_PROCESSES = multiprocessing.get_context("spawn")


class _Hosts:
    """A contender's process. One that blocks gets a process for each caller, so that no lock is shared."""

    def __init__(self, work: Work, contender: Contender) -> None:
        self._links, self._processes = [], []
        first = Turn(0, 0, 1, work.watches_loop)
        for _ in range(1 if contender.loop else work.callers_of(contender)):
            ours, theirs = _PROCESSES.Pipe()
            process = _PROCESSES.Process(target=host, args=(contender, work.expected, first, theirs))
            with theirs:
                process.start()
            self._links.append(ours)
            self._processes.append(process)

    def take(self, turn: Turn) -> Figures:
        self._send(turn)
        return self.hear()

    def hear(self) -> Figures:
        replies = []
        for link in self._links:
            try:
                replies.append(link.recv() if link.poll(_PATIENCE) else Figures(failure="it hung"))
            except (EOFError, OSError):
                replies.append(Figures(failure="its process died"))
        if len(replies) == 1 or any(reply.failure for reply in replies):
            return max(replies, key=lambda reply: bool(reply.failure))
        values = [value for reply in replies for value in reply.values]
        return Figures(values, elapsed=len(values) / sum(1 / reply.cost for reply in replies))

    def _send(self, turn: Turn | None) -> None:
        for link in self._links:
            with suppress(OSError):  # `hear` reports it
                link.send(turn)

    def close(self) -> None:
        self._send(None)
        for link, process in zip(self._links, self._processes, strict=True):
            process.join(10)
            process.kill()
            process.join()
            link.close()


def race(work: Work, *, is_quick: bool) -> Outcome:
    totals = {contender.name: Figures() for contender in work.contenders}
    with ExitStack() as stack:
        warm = {}
        for contender in (each for each in work.contenders if not each.is_cold):
            hosts = warm[contender.name] = stack.enter_context(closing(_Hosts(work, contender)))
            total = totals[contender.name] = hosts.hear()
            if not total.failure:
                # The pulse would disturb the timed turns, so stalls are looked for in this one.
                later = hosts.take(Turn(_WARM_UP, work.period, work.callers_of(contender), work.watches_loop))
                total.failure, total.stall = later.failure, later.stall and max(later.stall, total.stall or 0)
            total.values, total.elapsed = [], 0.0
        order, shuffler = list(work.contenders), random.Random(0)
        # Short work has fewer rounds, as one sample may outlast a turn.
        rounds = min(_ROUNDS, max(_QUICK_ROUNDS, round(work.seconds / 0.15)))
        for _ in range(_QUICK_ROUNDS if is_quick else rounds):
            shuffler.shuffle(order)
            for contender in (each for each in order if not totals[each.name].failure):
                time.sleep(_SETTLING)
                if contender.is_cold:
                    with closing(_Hosts(work, contender)) as hosts:
                        figures = hosts.hear()
                else:
                    turn = Turn(work.seconds / rounds, work.period, work.callers_of(contender))
                    figures = warm[contender.name].take(turn)
                total = totals[contender.name]
                total.values += figures.values
                total.elapsed += figures.elapsed
                total.failure = figures.failure
    return Outcome(work, totals)
