"""Runs a session's code as a notebook would, and describes its last expression."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from ..wire import codec
from ..wire.frames import weight
from .after_import import after_import
from .bundles import length_of, text_of
from .displays import Displays
from .failures import describe_failure
from .installs import Installs
from .interrupts import Interrupts, cancel_tasks
from .viewers import take_over_viewers

if TYPE_CHECKING:
    from .magics.table import Magics

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_LAST = "<value>"  # no code can name it
_ENVELOPE = 100  # bytes for a reply's keys
_REHEARSAL = "x = len([0.5, 'a'])\nx += 1\nx"
_Show = Callable[[Any], list[dict[str, Any]]]


class StepRunner:
    """The runner of a session's steps, which keeps their variables and their event loop."""

    def __init__(self, interrupts: Interrupts, installs: Installs) -> None:
        self._installs = installs
        self._magics: Magics | None = None
        self._interrupts = interrupts
        self.has_ignored_interrupt = False  # the last step ran to its end in spite of one
        self._earlier_tasks: set[Any] = set()
        module = sys.modules["__main__"] = ModuleType("__main__")  # so that pickle finds what steps define
        self._names = vars(module)
        self._count = 0
        self._loop: Any = None
        self._displays = Displays()
        take_over_viewers(self._displays)
        vars(builtins).update(exit=sys.exit, quit=sys.exit)  # the usual ones close stdin first
        sys.path.append("")  # a step may import what an earlier one wrote
        after_import("multiprocessing.context", _adapt_multiprocessing)

    def run(self, source: str, room: int) -> bytes:
        """Run one step, and return its reply in at most `room` bytes."""
        self._count += 1
        self.has_ignored_interrupt = False
        try:
            self._interrupts.enter_step()
            self._installs.refresh()
            if self._magics:
                self._magics.autoreload.before_step()
            reply = self._run(source, f"<step {self._count}>", self._names, self._displays.take, room)
            self._installs.refresh()  # if the step has outdated a module, its own stderr says so
            self._interrupts.leave_step()
        except KeyboardInterrupt as error:  # before the code ran, or while its outcome was described
            self._interrupts.leave_step()
            reply = _fit(describe_failure("raised", error), None, [], room)
        return reply

    def cancel_tasks(self) -> None:
        """Cancel an interrupted step's tasks, which would otherwise go on when a later step awaits."""
        cancel_tasks(self._loop, self._tasks() - self._earlier_tasks)

    def _tasks(self) -> set[Any]:
        return sys.modules["asyncio"].all_tasks(self._loop) if self._loop else set()

    def rehearse(self) -> None:
        """Touch the pages that a step takes, ahead of each one, and leave no trace."""
        self._earlier_tasks = self._tasks()
        self._run(_REHEARSAL, "<rehearsal>", {}, lambda _: [], 1 << 20)

    def _run(self, source: str, name: str, names: dict[str, Any], show: _Show, room: int) -> bytes:
        lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        linecache.cache[name] = (len(source), None, [line + "\n" for line in lines], name)
        try:
            value = self._evaluate(self._parse(source, name), name, names)
        except BaseException as error:  # `sys.exit()` too: the state is worth more than the wish to leave
            value, reply = None, describe_failure("raised", error)
        else:
            reply, self.has_ignored_interrupt = {"type": "value"}, self._interrupts.has_come
        return _fit(reply, value, show(value), room)

    def _parse(self, source: str, name: str) -> ast.Module:
        """Only what is not Python is searched for magics, so they can change no program's meaning."""
        with suppress(SyntaxError):
            tree = compile(source, name, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
            assert isinstance(tree, ast.Module)
            return tree
        if self._magics is None:
            from .magics.table import Magics

            self._magics = Magics(self._evaluate, self._displays, self._installs)
        return self._magics.parse(source, name)

    def _evaluate(self, tree: ast.Module, name: str, names: dict[str, Any]) -> Any:
        code = _compile(tree, name)
        coroutine = eval(code, names)
        if code.co_flags & inspect.CO_COROUTINE:
            if self._loop is None or self._loop.is_closed():
                import asyncio
                import selectors

                # Not epoll, whose state is the kernel's and would not roll back with ours.
                self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            self._loop.run_until_complete(coroutine)
        return names.pop(_LAST, None)


def _adapt_multiprocessing(context: ModuleType) -> None:
    from .step_processes import adapt_multiprocessing

    adapt_multiprocessing(context)


def _compile(tree: ast.Module, name: str) -> CodeType:
    """Compile a step as one piece of code, so that if any line awaits, all run inside the event loop."""
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        target = ast.copy_location(ast.Name(_LAST, ast.Store()), last)
        tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
    code: CodeType = compile(tree, name, "exec", _FLAGS, dont_inherit=True)
    return code


def _fit(reply: dict[str, Any], value: Any, displays: list[dict[str, Any]], room: int) -> bytes:
    """Adds the text, the displays and the value while there is room, and names what was cut."""
    text, is_cut = (None, False) if value is None else text_of(value)
    cut = ["text"] if is_cut else []
    head = codec.encode(reply)[:-1]
    room -= len(head) + _ENVELOPE

    def take(name: str, part: Any) -> bytes | None:
        nonlocal room
        try:
            # In a list, so that it is as deep as in the reply.
            encoded = codec.encode([part])[1:-1] if length_of(part) <= room else None
        except Exception:
            return None  # not data: its text stands for it
        if encoded is None or (size := weight(encoded)) > room:
            cut.append(name)
            return None
        room -= size + 1
        return encoded

    return b'%b,"text":%b,"displays":[%b],"value":%b,"cut":%b}' % (
        head,
        (text is not None and take("text", text)) or b"null",
        b",".join(filter(None, [take("displays", each) for each in displays])),
        (value is not None and take("value", value)) or b"null",
        codec.encode([*set(cut)]),
    )
