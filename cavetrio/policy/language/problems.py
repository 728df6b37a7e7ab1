"""Mistakes in a policy: where each one is, and the one error that reports them all."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from ...errors import PolicyError
from .model import Origin

INVALID = "cave_sandbox_profile_invalid"
MISSING = "cave_sandbox_profile_missing"
ESCAPES_ROOT = "cave_sandbox_profile_escapes_root"
EXCEEDS_CEILING = "cave_sandbox_profile_exceeds_ceiling"
UNBOUNDED = "cave_sandbox_network_egress_unbounded"
NOT_ALLOWLISTED = "cave_sandbox_credential_env_not_allowlisted"

_MAX_REPORTED = 100
_EXCERPT_WIDTH = 100


@attrs.frozen
class Problem:
    """One mistake. `text` is the offending line; line and column are 0 where there is none."""

    file: str
    line: int
    column: int
    text: str
    message: str
    suggestion: str
    code: str = INVALID

    def __str__(self) -> str:
        lines = [f"{Origin(self.file, self.line, self.column)}: {self.message}"]
        if self.text:
            start = max(0, self.column - _EXCERPT_WIDTH * 3 // 4)
            before = visible(self.text[start : self.column - 1])
            lines += [f"    {self.text[start : start + _EXCERPT_WIDTH]}", f"    {' ' * len(before)}^"]
        if self.suggestion:
            lines.append(f"  {self.suggestion}")
        return "\n".join(map(visible, lines))


class BadPolicy(PolicyError):
    """A `PolicyError` that lists every mistake found."""

    problems: Sequence[Problem] = ()


class Mistake(Exception):
    """The error that abandons one entry of a policy. `Problems.noting` records it, and reading goes on."""

    def __init__(self, origin: Origin, message: str, suggestion: str, code: str = INVALID) -> None:
        super().__init__(message)
        self.origin = origin
        self.message = message
        self.suggestion = suggestion
        self.code = code


@attrs.define
class Problems:
    """The mistakes found so far, and the lines of the files that they point into."""

    _found: dict[Problem, None] = attrs.Factory(dict)
    _lines: dict[str, list[str]] = attrs.Factory(dict)

    def remember(self, file: str, text: str) -> None:
        self._lines[file] = re.split(r"\r\n|\r|\n", text)

    def add(self, origin: Origin, message: str, suggestion: str, code: str = INVALID) -> None:
        lines = self._lines.get(origin.file, [])
        text = lines[origin.line - 1] if 0 < origin.line <= len(lines) else ""
        if "\xa0" in text.partition("#")[0]:  # pasted from a web page, and the cause of all kinds of errors
            suggestion = "replace the no-break space on this line with a plain one"
        self._found[Problem(origin.file, origin.line, origin.column, text, message, suggestion, code)] = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            self.add(mistake.origin, mistake.message, mistake.suggestion, mistake.code)

    def in_order(self) -> list[Problem]:
        rank = {file: index for index, file in enumerate(self._lines)}
        return sorted(self._found, key=lambda found: (rank.get(found.file, -1), found.line, found.column))

    def raise_any(self) -> None:
        """Raises one error for all mistakes. Its code is the first that says more than "invalid"."""
        if not (found := self.in_order()):
            return
        code = next((problem.code for problem in found if problem.code != INVALID), INVALID)
        if len(found) == 1:
            error = BadPolicy(code, str(attrs.evolve(found[0], suggestion="")), visible(found[0].suggestion))
        else:
            report = "\n".join(map(str, found[:_MAX_REPORTED]))
            hint = "correct each one; `cavetrio policy check` lists them all, and docs/policy.md every key"
            error = BadPolicy(code, f"{len(found)} problems\n{report}", hint)
        error.problems = found
        raise error


def visible(text: str) -> str:
    """Escapes what would steer a terminal or hide in a log, since errors quote users' files."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def closest(word: str, known: Iterable[str]) -> str | None:
    import difflib  # only a mistake pays for the import

    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.7)), None)
