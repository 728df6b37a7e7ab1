"""One use of a magic."""

from __future__ import annotations

import getopt
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

_FIELD = re.compile(
    r"\{(?P<escaped>\{[^{}]*\})\}|(?<!\$)\{(?P<expression>[^{}]+)\}|\$(?P<dollar>\$)|\$(?P<name>[A-Za-z_]\w*)"
)


class UsageError(Exception):
    """The error for a magic that was given arguments which it does not take."""


class MagicCall(NamedTuple):
    """A magic's name and text, and the step's variables where it stands."""

    name: str
    arguments: str
    body: str | None  # of a cell magic
    names: dict[str, Any]
    # Parses code that starts so many lines further down. What it returns runs that, and gives its value.
    prepare: Callable[[str, int], Callable[[], Any]]

    def expanded(self) -> str:
        return expand(self.arguments, self.names)

    def words(self, flags: str = "", *long_flags: str) -> tuple[dict[str, str], list[str]]:
        """Its options, as `getopt` spells them, and its other words."""
        try:
            options, words = getopt.getopt(shlex.split(self.expanded()), flags, long_flags)
        except (getopt.GetoptError, ValueError) as error:
            raise UsageError(f"{self.name}: {error}") from None
        return dict(options), words

    def misused(self, usage: str) -> UsageError:
        return UsageError(f"write it as: {self.name} {usage}")


def expand(text: str, names: dict[str, Any]) -> str:
    """Fill in `{expression}` and `$name` where they use the step's variables. The rest is the shell's."""

    def fill(field: re.Match[str]) -> str:
        if name := field["name"]:
            is_quoted = text.count("'", 0, field.start()) % 2
            return str(names[name]) if name in names and not is_quoted else field[0]
        if not field["expression"]:
            return field["escaped"] or field["dollar"]
        try:
            code = compile(f'f"""{field[0]}"""', "<magic>", "eval")
            return field[0] if names.keys().isdisjoint(code.co_names) else str(eval(code, names))
        except (SyntaxError, NameError):
            return field[0]

    return _FIELD.sub(fill, text)
