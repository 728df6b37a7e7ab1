"""Holds the guards of a set of host folders in every cell that shows them, for as long as any does."""

from __future__ import annotations

import errno
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from ... import loops
from ...errors import CallRefused, SandboxError
from ...linux.pathnames import is_beneath
from ...linux.processes import poll_one
from ...linux.sleeper import Sleeper
from ...policy.compiling.blueprints import no_masks
from ...policy.compiling.plan import Plan
from ...wire.guard_messages import CheckWriters, Decision, Hide, Question
from . import requests
from .calls import Calls
from .index import Index
from .link import GuardedCell
from .masks import joined
from .startup import Notice
from .walk import Abandoned, Trees

if TYPE_CHECKING:
    from ...wire.blueprint import Identity, Masks

SETTLE_SECONDS = 10.0
_RECHECK_SECONDS = 0.02  # between looks at what raises no event
_SHARE_FOR_RECHECKS = 0.1  # of a core


class _Wait:
    """A task of the supervisor's that waits for the guard's thread."""

    def __init__(self, link: GuardedCell | None, *, is_start: bool) -> None:
        self.link = link
        self.is_start = is_start
        self.sweep = 0  # the one that the link must have done
        self.number = 0  # the masks that it must have applied
        self.deadline: float | None = None
        self.failure: Exception | None = None
        self.done = loops.ThreadEvent()

    def finish(self, failure: Exception | None = None) -> None:
        self.failure = failure
        self.done.set()


# Plans with the same rules share a guard, so that one's writes cannot pass for the user's with another.
_shared: dict[object, Guard] = {}
_sharing = threading.Lock()


def _leave_to_the_parent() -> None:
    global _sharing
    _shared.clear()
    _sharing = threading.Lock()


os.register_at_fork(after_in_child=_leave_to_the_parent)


def hold_guard(plan: Plan, folders: Iterable[str]) -> Guard:
    """The guard of a plan's grants together with a call's own `folders`. `release` it afterwards."""
    own = dict.fromkeys(folders, plan.rules.side_effects)
    grants = dict(plan.trees)
    others = [*own, *(path for path in grants if grants[path])]
    # Read grants may be vast, and are the same for every workspace. So one guard walks them for all.
    apart = frozenset(
        path
        for path in (grants if plan.workspaces else ())
        if not any(is_beneath(path, other) or is_beneath(other, path) for other in others)
    )
    with _sharing:
        base = _hold(Trees(grants, frozenset(grants) - apart), plan, None) if apart else None
        try:
            return _hold(Trees(grants | own, apart), plan, base)
        finally:
            if base:
                base.holders -= 1
                base.wake()


def _hold(trees: Trees, plan: Plan, base: Guard | None) -> Guard:
    key = plan.guards, frozenset(trees.writable.items()), trees.skipped, plan.system_search_path
    if key not in _shared:
        _shared[key] = Guard(key, plan, trees, base)
    _shared[key].holders += 1
    return _shared[key]


class Guard(Calls):
    """The thread that guards one set of host folders, and the supervisor's ways to wait for it.

    Having a thread, it keeps up while the supervisor's loop is stalled. A busy loop must lend it time.
    """

    def __init__(self, key: object, plan: Plan, trees: Trees, base: Guard | None) -> None:
        """`base` guards the trees that this one skips."""
        self.holders = 0
        self.adoptions = 0  # a worker that has waited since an earlier one may hold a file that is now masked
        self.masks = no_masks()
        self._key = key
        self._index = Index(plan.guards, trees, plan.system_search_path, self)
        self._base = base
        self._dependants: list[Guard] = []
        self._parts: tuple[Masks | None, Masks | None] = None, None  # what `masks` was made of
        self._number = 1  # of the masks
        self._links: list[GuardedCell] = []
        self._new_links: deque[GuardedCell] = deque()
        self._waits: list[_Wait] = []
        self._new_waits: deque[_Wait] = deque()
        self._next_recheck = 0.0
        self._busy = threading.Lock()
        self._has_news = False  # messages came during the turn
        self.has_exited = False
        self._owner = os.getpid()
        self._sleeper = Sleeper()
        try:
            threading.Thread(target=self._run, name="cavetrio guard", daemon=True).start()
        except RuntimeError:
            self._sleeper.close()
            raise OSError(errno.EAGAIN, "the machine has no room for a thread") from None
        if base:
            base._dependants = [*base._dependants, self]

    @property
    def roots(self) -> list[Identity | None]:
        """Changes when a tree has been replaced, which takes new cells."""
        return self._index.roots + (self._base.roots if self._base else [])

    def attach(self, link: socket.socket) -> GuardedCell:
        """Guard one more cell. The guard closes the socket."""
        self._new_links.append(attached := GuardedCell(link))
        self.wake()
        return attached

    def detach(self, link: GuardedCell) -> None:
        link.is_detached = True
        self.wake()

    def release(self) -> None:
        if os.getpid() == self._owner:
            with _sharing:
                self.holders -= 1
            self.wake()

    async def settle(self, link: GuardedCell | None = None) -> None:
        """Before a call or a step: wait until the masks are right as of now, in that cell too."""
        if self._base:
            await self._base.settle()
        if not self._is_settled(link):
            await self._wait(_Wait(link, is_start=True))

    async def finish(self, link: GuardedCell | None) -> dict[tuple[str, str], str | None]:
        """After a call or a step: wait until all that it left has been judged. Returns what was refused.

        With no link, it waits for the cells that have just been closed.
        """
        if link is None or not self._has_nothing_to_judge(link):
            with loops.move_on_after(2 * SETTLE_SECONDS, shield=True), suppress(SandboxError, OSError):
                await self._wait(_Wait(link, is_start=False))  # a failure is among the refusals
        if link is None:
            return await self._base.finish(None) if self._base else {}
        refusals, link.refusals = link.refusals, {}
        return refusals

    async def _wait(self, wait: _Wait) -> None:
        with _sharing:
            if self.has_exited or os.getpid() != self._owner:
                return
            self._new_waits.append(wait)
        self.wake()
        await wait.done.wait()
        if wait.failure:
            raise wait.failure

    def _is_settled(self, link: GuardedCell | None) -> bool:
        if not self._busy.acquire(blocking=False):
            return False
        try:
            if (link and link.landed != self._number) or self._is_behind_its_base():
                return False
            return self.masks["complete"] and not self._can_adopt() and self._index.is_current()
        finally:
            self._busy.release()

    def _is_behind_its_base(self) -> bool:
        return self._base is not None and self._base.masks is not self._parts[1]

    def _has_nothing_to_judge(self, link: GuardedCell) -> bool:
        if not self._busy.acquire(blocking=False):
            return False
        try:
            if (
                link.is_writing
                or link.has_ended
                or self._index.needs_recheck
                or self._index.checkouts.replays
                or not self._index.masks["complete"]  # a call can open a closed folder with no write
            ):
                return False
            return not poll_one(link.socket.fileno(), select.POLLIN)
        finally:
            self._busy.release()

    def wake(self) -> None:
        if os.getpid() == self._owner:
            self._sleeper.wake()

    def is_any_running(self) -> bool:
        return any(link.is_in_use for guard in (self, *self._dependants) for link in guard._links)

    def is_any_writing(self) -> bool:
        self._hear()
        return any(link.is_writing for link in self._links)

    def has_any_renamed(self) -> bool:
        self._hear()
        return any(link.is_writing and link.has_renamed for link in self._links)

    def report(self, notice: Notice) -> None:
        writers = [link for link in self._links if link.is_writing]
        for link in writers or [link for link in self._links if link.is_in_use]:
            link.refuse("write", *notice)

    def hide(self, masks: Masks) -> None:
        for link in self._links:
            if not link.has_ended and poll_one(link.socket.fileno(), select.POLLOUT):
                link.send(Hide(masks))

    def is_abandoned(self) -> bool:
        return not (self.holders or self._links or self._new_links or self._dependants)

    def _hear(self) -> None:
        while self._new_links:
            self._links.append(link := self._new_links.popleft())
            self._sleeper.watch(link.socket.fileno())
        listening = select.poll()
        live = {link.socket.fileno(): link for link in self._links if not link.has_ended}
        for descriptor in live:
            listening.register(descriptor, select.POLLIN)
        for descriptor, _ in listening.poll(0):
            live[descriptor].hear()
            if live[descriptor].has_ended:
                self._sleeper.ignore(descriptor)
            self._has_news = True

    def _run(self) -> None:
        try:
            while self._sleep():
                with self._busy:
                    self._take_turn()
        finally:
            self._exit()

    def _sleep(self) -> bool:
        """Until there is something to do. False if there never will be."""
        with _sharing:
            if self.is_abandoned():
                del _shared[self._key]
                return False
        self._sleeper.sleep(self._patience())
        return True

    def _patience(self) -> float | None:
        """The seconds until a turn is due even if nothing happens."""
        index, now = self._index, time.monotonic()
        if self._has_news or index.is_behind:
            return 0
        times = [wait.deadline for wait in self._waits if wait.deadline]
        is_writing = any(link.is_writing for link in self._links)
        is_blind = index.is_polled and (self.is_any_running() or bool(self._waits or self._dependants))
        if (
            index.needs_recheck
            or is_blind
            or (is_writing and (index.startup.has_fresh or index.walk is None))
        ):
            times.append(self._next_recheck)
        return min(times) - now if times else None

    def _take_turn(self) -> None:
        while self._new_waits:
            self._waits.append(self._new_waits.popleft())
        self._hear()
        self._has_news = False
        try:
            self._work()
        except Abandoned:
            self._index.drop_walk()
        except Exception as error:
            self._fail(error)

    def _work(self) -> None:
        index, began, cpu_before = self._index, time.monotonic(), time.thread_time()
        for wait in self._waits:
            if wait.link and wait.link.is_writing and not wait.sweep and not wait.is_start:
                wait.link.sweeps_asked = wait.sweep = wait.link.sweeps_asked + 1
                wait.link.send(CheckWriters())
        # Taken before the pass, which is then sure to see all that they stand for.
        gone = [link for link in self._links if link.is_detached and link.has_ended]
        quiet = {
            link: link.spells for link in self._links if link.is_writing and (link.says_quiet or link in gone)
        }
        due = [w for w in self._waits if not w.link or w.link.has_ended or w.link.sweeps_done >= w.sweep]
        questions = [(link, question) for link in self._links for question in link.take_questions()]
        writers = [link for link in self._links if link.is_writing]
        if index.walk is None and not (due or writers):
            return self._drop(gone)  # nobody has asked for the first pass yet
        if self._base and self._base._index.walk is None and (due or self._links):
            raise OSError(errno.EIO, "the guard of the read grants has failed")
        is_first = any(not wait.number for wait in due)
        has_ended = any(not wait.is_start for wait in due)
        is_last = bool(quiet or has_ended) and all(link in quiet or link.has_ended for link in writers)
        recheck = began >= self._next_recheck or is_first or (index.is_polled and bool(questions))
        self._catch_up(between_calls=is_first, is_last=is_last, recheck=recheck)
        if has_ended:
            index.set_aside_replays()
        if index.has_seen_all:
            for link, spells in quiet.items():
                link.is_writing = link.spells != spells
                link.has_renamed &= link.is_writing
            self._drop(gone)
        else:
            self._has_news = True
        if self._can_adopt():
            index.adopt_the_fresh()
            self.adoptions += 1
            self._catch_up()
        for link, question in questions:
            self._answer(link, question)
        while index.search_history(between_calls=is_first):
            self._catch_up()
        if recheck:
            pause = (time.thread_time() - cpu_before) / _SHARE_FOR_RECHECKS
            self._next_recheck = began + max(_RECHECK_SECONDS, pause if index.is_polled else min(pause, 0.2))
        for wait in due:
            self._serve(wait)
        self._send_masks()

    def _catch_up(self, **kind: bool) -> None:
        """Make a pass, and send on the masks if they have changed."""
        self._index.catch_up(**kind)
        own, base = self._index.masks, self._base.masks if self._base else None
        if own is self._parts[0] and base is self._parts[1]:
            return
        self.masks, self._parts = joined(base, own) if base else own, (own, base)
        self._number += 1
        self._send_masks()
        for guard in self._dependants:
            guard.wake()

    def _send_masks(self) -> None:
        for link in self._links:
            if link.applied == link.sent:  # otherwise it gets the latest once it has answered
                link.send_masks(self._number, self.masks)

    def _can_adopt(self) -> bool:
        if not self._index.startup.has_changes or self._index.needs_recheck:
            return False
        return not any(link.is_in_use or link.is_writing for link in self._links)

    def _answer(self, link: GuardedCell, question: Question) -> None:
        error, refused, hint = requests.answer(self._index, question.verb, question.path, question.source)
        if refused:
            link.refuse("write", refused, hint)
        else:
            self._catch_up(recheck=self._index.is_polled)
            link.send_masks(self._number, self.masks)
        link.send(Decision(question.number, error))

    def _serve(self, wait: _Wait) -> None:
        """Finish it if it can be."""
        if self.is_abandoned():
            return  # it is finished as the thread exits, with all descriptors closed
        link, now = wait.link, time.monotonic()
        wait.deadline = wait.deadline or now + SETTLE_SECONDS
        if wait.is_start and self.masks["complete"]:
            wait.number = wait.number or self._number
            if link and link.landed < wait.number <= link.applied == self._number:
                self._number += 1  # a folder moved under it, so it is to try again
        is_right = wait.number and (not link or link.has_ended or link.landed >= wait.number)
        if is_right if wait.is_start else self._index.has_seen_all:
            wait.finish()
        elif now >= wait.deadline:
            wait.finish(_unsettled())
        else:
            return
        self._waits.remove(wait)

    def _drop(self, links: list[GuardedCell]) -> None:
        for link in links:
            self._links.remove(link)
            link.socket.close()

    def _fail(self, error: Exception) -> None:
        """Nothing may run unguarded, so every cell is ended. A later turn judges what they left."""
        self._index.drop_walk()
        self._index.history.close()
        self._next_recheck = time.monotonic() + 5 * _RECHECK_SECONDS
        cause = (
            f"{error.message}. {error.hint}" if isinstance(error, SandboxError) else f"they failed: {error}"
        )
        for link in self._links:
            link.refuse("write", next(iter(self._index.trees)), f"the guards ended the call, as {cause}")
            link.cut()
        # A shortage passes, and the writes are then still judged. Too many masks are found after the judging.
        if isinstance(error, SandboxError) or not self.holders:
            self._drop([link for link in self._links if link.is_detached and link.has_ended])
        while self._waits:
            self._waits.pop().finish(error)
        for guard in self._dependants:
            guard.wake()

    def _exit(self) -> None:
        try:
            self._index.close()
        finally:
            with _sharing:
                self.has_exited = True
                if _shared.get(self._key) is self:
                    del _shared[self._key]
            self._sleeper.close()
            if base := self._base:
                with _sharing:
                    base._dependants = [guard for guard in base._dependants if guard is not self]
                base.wake()
            for wait in (*self._waits, *self._new_waits):
                wait.finish()


def _unsettled() -> CallRefused:
    return CallRefused(
        "cave_sandbox_guard_unsettled",
        "folders in the granted paths keep moving, so the files to hide cannot be found",
        "Try again once the program that is changing them has finished.",
    )
