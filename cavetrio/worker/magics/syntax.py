"""Rewrites magics as Python calls, line for line."""

from __future__ import annotations

import ast
import re
import tokenize
from collections.abc import Collection
from contextlib import suppress
from itertools import chain

CALL = "__cavetrio_magic__"  # the built-in that the rewritten lines call, with a name, arguments and a body

_CELL = re.compile(r"\s*(?P<name>%%\w+)(?P<arguments>.*)")
_LINE = re.compile(r"(?P<indent>\s*)(?P<target>[^=#!%]+=\s*)?(?P<name>!!?|%%?[A-Za-z]\w*)(?P<arguments>.*)")
_BARE_PIP = re.compile(r"^(\s*)(?=pip +(install|uninstall|list|show|freeze)\b)")
_HELP = re.compile(r"^(\s*)([A-Za-z_][\w.]*)\?\??\s*$")


class UnknownMagic(Exception):
    """The error for a magic that does not exist, or is out of place. `line` counts from 1."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def split_lines(source: str) -> list[str]:
    """As the compiler does: `str.splitlines` knows more separators."""
    return re.split(r"\r\n?|\n", source)


def translate(source: str, known: Collection[str]) -> list[str]:
    """The lines of `source`, with a call in place of each magic. One can start only where a statement can."""
    lines = split_lines(source)
    at, is_first = 0, True
    while at < len(lines):
        if lines[at].lstrip()[:1] in ("", "#"):
            at += 1
            continue
        if is_first and (cell := _CELL.match(lines[at])):
            _check(cell["name"], known, at)
            body = "\n".join(lines[at + 1 :])
            call = f"{CALL}({cell['name']!r}, {cell['arguments'].strip()!r}, {body!r})"
            return [*lines[:at], call, *[""] * (len(lines) - at - 1)]
        is_first = False
        at += _rewrite_magic(lines, at, known) or _length_of_statement(lines, at)
    return lines


def _rewrite_magic(lines: list[str], at: int, known: Collection[str]) -> int:
    """Rewrite the magic that starts at this line, if one does. Returns how many lines it took."""
    found = _LINE.match(_HELP.sub(r"\1%pinfo \2", _BARE_PIP.sub(r"\1%", lines[at])))
    if not found or (found["target"] and not _is_target(found["target"])):
        return 0
    name, arguments, end = found["name"], found["arguments"], at + 1
    _check(name, known, at)
    if name.startswith("%%"):
        raise UnknownMagic(f"{name} must be the first line of a step", at + 1)
    while arguments.endswith("\\") and end < len(lines):
        arguments, end = f"{arguments[:-1]} {lines[end]}", end + 1
    name = "!!" if name == "!" and found["target"] else name
    call = f"{found['indent']}{found['target'] or ''}{CALL}({name!r}, {arguments.strip()!r})"
    lines[at:end] = [call, *[""] * (end - at - 1)]
    return end - at


def _check(name: str, known: Collection[str], at: int) -> None:
    if name not in known:
        listed = " ".join(sorted(each for each in known if each.count("%") == name.count("%")))
        advice = f"Use Python, or ! before a shell command. A step is not IPython, and has only {listed}"
        raise UnknownMagic(f"there is no magic {name}. {advice}", at + 1)


def _is_target(text: str) -> bool:
    """Whether the `=` that ends this text assigns, rather than lies in a string or a call."""
    try:
        ast.parse(text + "0")
    except (SyntaxError, ValueError):
        return False
    return True


def _length_of_statement(lines: list[str], at: int) -> int:
    """How many lines its strings, brackets and backslashes join. All the rest, if it never ends."""
    rest = chain([lines[at].lstrip()], (lines[each] for each in range(at + 1, len(lines))))
    with suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens((line + "\n" for line in rest).__next__):
            if token.type == tokenize.NEWLINE:
                return token.start[0]
    return len(lines) - at


def cover_whole_lines(tree: ast.AST, compiled: list[str], written: list[str]) -> None:
    """Widen the nodes of rewritten lines, whose columns would have a traceback point at the wrong text."""
    pairs = enumerate(zip(compiled, written, strict=False), 1)
    changed = {number: line for number, (other, line) in pairs if line != other}
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.stmt | ast.expr)
            and node.lineno == node.end_lineno
            and node.lineno in changed
        ):
            line = changed[node.lineno]
            node.col_offset = len(line) - len(line.lstrip())
            node.end_col_offset = len(line.encode(errors="replace"))
