"""Printing results and errors, in which any text may have come from a tool or a user's file."""

from __future__ import annotations

import base64
import json
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import click

from ..errors import SandboxError, ToolFailed

if TYPE_CHECKING:
    from ..results import Result

# Control characters but for tab and line feed, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text`, with whatever a terminal would act on spelt out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_json(data: object) -> None:
    text = json.dumps(data, ensure_ascii=False, indent=2 if sys.stdout.isatty() else None)
    click.echo(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def result_data(result: Result) -> dict[str, Any]:
    """A result as JSON data. Output is read as UTF-8, and files are in base64."""
    return {
        "value": result.value,
        "exit_code": result.exit_code,
        "stdout": result.stdout.decode(errors="backslashreplace"),
        "stderr": result.stderr.decode(errors="backslashreplace"),
        "files": {name: base64.b64encode(content).decode() for name, content in result.files.items()},
        "truncated": result.truncated,
        "masked": result.masked,
        "usage": attrs.asdict(result.usage),
        "denials": [attrs.asdict(denial) for denial in result.denials],
    }


def note(text: str) -> None:
    click.echo(printable(f"cavetrio: {text}"), err=True)


def report(error: SandboxError, *, as_json: bool) -> None:
    if not as_json:
        if error.result:
            _note_masking(error.result)
        return note(str(error))
    details = {"code": error.code, "message": error.message, "hint": error.hint}
    if isinstance(error, ToolFailed):
        details["traceback"] = error.traceback
    return print_json({"error": details, **(result_data(error.result) if error.result else {})})


def note_what_is_missing(result: Result) -> None:
    """Tell the user what the value or the output alone does not show."""
    from ..supervisor.endings.conclude import with_hint

    for denial in result.denials:
        note(with_hint(f"the policy refused {denial.kind} {denial.target!r}", denial.hint))
    _note_masking(result)
    if result.files:
        names = _first_few(list(result.files))
        note(f"the temporary workspace held {names}. To keep files, pass --workspace DIR or --json")


def _note_masking(result: Result) -> None:
    if result.masked:
        note(f"a secret was masked with * in: {_first_few(result.masked)}")


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
