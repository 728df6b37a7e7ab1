"""Runs a session's code as a notebook would, and describes its last expression and its figures."""

from __future__ import annotations

import ast
import base64
import builtins
import inspect
import io
import linecache
import reprlib
import sys
import warnings
from collections.abc import Sized
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any

from ..wire import codec
from .failures import describe_failure

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_LONGEST_TEXT = 100_000
_FORMATS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict, set)
_ENVELOPE = 100  # bytes for a reply's keys


class Interpreter:
    def __init__(self) -> None:
        module = sys.modules["__main__"] = ModuleType("__main__")  # so that pickle finds what steps define
        self._names = vars(module)
        self._count = 0
        self._loop: Any = None
        self._displays: list[dict[str, Any]] = []
        builtins.display = self._display  # type: ignore[attr-defined]
        sys.path.append("")  # a step may import what an earlier one wrote
        warnings.filterwarnings("ignore", message=".*non-interactive, and thus cannot be shown")

    def run(self, source: str, room: int) -> bytes:
        """The reply, in at most `room` bytes."""
        self._displays = []
        try:
            statements, last = self._compile(source)
            self._evaluate(statements)
            value = self._evaluate(last) if last else None
        except BaseException as error:  # `sys.exit()` too: the state is worth more than the wish to leave
            reply = describe_failure("raised", error)
            value = None
        else:
            reply = {"type": "value"}
        if type(value) not in _PLAIN and len(bundle := _bundle(value)) > 1:
            self._displays.append(bundle)
        self._display_figures()
        return _fit(reply, value, self._displays, room)

    def _compile(self, source: str) -> tuple[CodeType, CodeType | None]:
        self._count += 1
        name = f"<step {self._count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = compile(source, name, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = None
        if tree.body and isinstance(ending := tree.body[-1], ast.Expr):
            tree.body.pop()
            last = compile(ast.Expression(ending.value), name, "eval", _FLAGS, dont_inherit=True)
        return compile(tree, name, "exec", _FLAGS, dont_inherit=True), last

    def _evaluate(self, code: CodeType) -> Any:
        value = eval(code, self._names)
        if not code.co_flags & inspect.CO_COROUTINE:
            return value
        if self._loop is None:
            import asyncio
            import selectors

            # Not epoll, whose state is the kernel's and would not roll back with ours.
            self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        return self._loop.run_until_complete(value)

    def _display(self, *values: object) -> None:
        self._displays += map(_bundle, values)

    def _display_figures(self) -> None:
        if (pyplot := sys.modules.get("matplotlib.pyplot")) and hasattr(pyplot, "get_fignums"):
            for number in pyplot.get_fignums():
                if len(bundle := _bundle(pyplot.figure(number))) > 1:
                    self._displays.append(bundle)


def _bundle(value: Any) -> dict[str, Any]:
    """Images are in base64, as in Jupyter. A value's own methods may fail, and the step must not."""
    bundle = {"text/plain": _text(value)[:_LONGEST_TEXT]}
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
    if isinstance(value, figure):
        with suppress(Exception):
            value.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
            bundle["image/png"] = base64.b64encode(image.getvalue()).decode()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(value)  # shown once
        return bundle
    for kind, method in _FORMATS.items():
        with suppress(Exception):
            if hasattr(type(value), method) and isinstance(shown := getattr(value, method)(), str | bytes):
                bundle[kind] = shown if isinstance(shown, str) else base64.b64encode(shown).decode()
    return bundle


def _length(value: Any) -> int:
    """A floor for the size of its JSON, so that a huge value is not copied only to be dropped."""
    with suppress(Exception):
        return int(value.size) if hasattr(value, "nbytes") else len(value) if isinstance(value, Sized) else 0
    return 0


def _text(value: Any) -> str:
    try:
        return (
            reprlib.repr(value) if type(value) in _PLAIN and _length(value) > _LONGEST_TEXT else repr(value)
        )
    except Exception as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}>"


def _fit(reply: dict[str, Any], value: Any, displays: list[dict[str, Any]], room: int) -> bytes:
    """Adds the text, the displays and the value while there is room, and names what was cut."""
    text = None if value is None else _text(value)
    is_cut = len(text or "") > _LONGEST_TEXT or (type(value) in _PLAIN and _length(value) > _LONGEST_TEXT)
    cut = ["text"] if is_cut else []
    head = codec.encode(reply)[:-1]
    room -= len(head) + _ENVELOPE
    parts = []
    for name, part, empty in (
        ("text", text and text[:_LONGEST_TEXT], b"null"),
        ("displays", displays, b"[]"),
        ("value", value, b"null"),
    ):
        try:
            encoded = codec.encode([part])[1:-1] if _length(part) <= room else None  # as deep as in the reply
        except (codec.Unsendable, MemoryError):
            encoded = empty
        if encoded is None or len(encoded) > room:
            cut += [] if encoded == empty else [name]
            encoded = empty
        room -= len(encoded)
        parts.append(b'"%b":%b' % (name.encode(), encoded))
    return b'%b,%b,"cut":%b}' % (head, b",".join(parts), codec.encode(cut))
