"""Finds what the user's Git would run on continuing a rebase or a cherry-pick that a call left unfinished."""

from __future__ import annotations

import os
import re

from . import files
from .files import FileContents
from .walk import is_git_folder

REPLAYS = ("rebase-merge", "sequencer")
_STRATEGY = rb"(?:ort|recursive|resolve|octopus|ours|subtree)"
_STEP = rb"p|pick|r|reword|e|edit|s|squash|f|fixup|b|break|d|drop|l|label|t|reset|m|merge|u|update-ref|noop"
# What each line of a file must be. Any other strategy is the name of a program.
_HARMLESS_LINES = {
    "git-rebase-todo": re.compile(rb"\s*(?:[#;].*|(?:%b)(?:\s.*)?)?" % _STEP),
    "strategy": re.compile(_STRATEGY + b"?"),
    "opts": re.compile(rb"(?i)(?!.*strategy(?!-)).*|\s*strategy = " + _STRATEGY),
}


def runnable_in(folder: str) -> list[str]:
    """The files in a replay's folder that name a command, or the folder if it is a symlink."""
    if not is_git_folder(os.path.dirname(folder)):
        return []
    if os.path.islink(folder):
        return [folder]
    paths = {f"{folder}/{name}": line for name, line in _HARMLESS_LINES.items()}
    return [path for path in paths if os.path.lexists(path) and not _is_harmless(path, paths[path])]


def _is_harmless(path: str, line: re.Pattern[bytes]) -> bool:
    contents = files.read(path)
    return (
        contents is not None and not contents.is_link and all(map(line.fullmatch, contents.data.splitlines()))
    )


def without_commands(path: str) -> FileContents | None:
    """The harmless lines of a list of steps, so that the rebase can still be finished."""
    contents, line = files.read(path), _HARMLESS_LINES.get(os.path.basename(path))
    if not (contents and line) or contents.is_link or not path.endswith("-todo"):
        return None
    return contents._replace(
        data=b"".join(each + b"\n" for each in contents.data.splitlines() if line.fullmatch(each))
    )
