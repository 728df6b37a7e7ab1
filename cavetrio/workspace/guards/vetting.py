"""Says whether given contents are harmless in a start-up file, for the kinds whose text can tell."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import Any

from . import git_config
from .repository import pointed_to
from .walk import is_git_folder

_EDITOR_SETTINGS = re.compile(r"(editor|files|search|explorer|workbench|cSpell)\..+|\[[\w\]\[-]+\]")
_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\r\n\u2028\u2029]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)
_MERCURIAL_PATHS = re.compile(r"(#.*\n|\n|\[(paths|ui)\]\n|(default|username) ?= ?[^\[\n]*\n)*")

UNKNOWN = "the host would run it, or what it names"


def is_git_config(path: str) -> bool:
    folder, name = os.path.split(path)
    return name in ("config", "config.worktree") and (folder.endswith(".git") or is_git_folder(folder))


def is_pointer(path: str) -> bool:
    """Whether it tells Git where a repository is, so that its meaning depends on where it lies."""
    return path.endswith(("/.git", "/commondir"))


def is_rewritten_in_place(path: str) -> bool:
    """Whether everyday tools write it without removing it first, and mostly with harmless contents."""
    return path.endswith(("/.vscode/settings.json", "/.git")) or is_generated(path)


def is_generated(path: str) -> bool:
    """Whether it is one of husky's stubs, which each `npm install` writes again."""
    return os.path.dirname(path).endswith("/_")


def may_be_commondir(path: str) -> bool:
    return path.split("/")[-3:-2] == ["worktrees"]


def objection(path: str, data: bytes, before: bytes | None, is_watched: Callable[[str], bool]) -> str | None:
    """Why the contents may make the host run something that `before` did not. None if they cannot.

    `is_watched` says whether a real path lies where a call's changes are judged in turn.
    """
    folder, text = os.path.dirname(path), os.fsdecode(data)
    if is_git_config(path):
        return _config_objection(folder, text, os.fsdecode(before or b""), is_watched)
    if is_pointer(path):
        is_usual = (
            text.startswith("gitdir: ")
            if path.endswith("/.git")
            else text == "../..\n" and may_be_commondir(path)
        )
        if is_usual and is_watched(os.path.realpath(pointed_to(text, folder))):
            return None
        return "it would send the host's Git to other hooks and settings"
    if path.endswith("/.vscode/settings.json"):
        return _editor_objection(text, os.fsdecode(before or b"{}"))
    is_plain = (
        (not data and before is None)
        or (path.endswith("/.hg/requires") and "shared" not in text)
        or (path.endswith("/.hg/hgrc") and "\r" not in text and _MERCURIAL_PATHS.fullmatch(text))
    )
    return None if is_plain else UNKNOWN


def _config_objection(folder: str, text: str, before: str, is_watched: Callable[[str], bool]) -> str | None:
    def is_harmless(key: str, value: str | None) -> bool:
        if key == "core.worktree" and value and ".git/modules/" in folder:
            return is_watched(os.path.realpath(os.path.join(folder, value)))
        return git_config.is_harmless((key, value))

    try:
        new, old = (
            [each for each in git_config.parse(one) if not is_harmless(*each)] for one in (text, before)
        )
    except ValueError as error:
        return f"its settings cannot be checked, as {error}"
    if new == old:
        return None
    changed = [each for each in (*new, *old) if each not in new or each not in old] or new
    return f"Git's setting {changed[0][0]!r:.200} is not known to be harmless"


def _editor_settings(text: str) -> Any:
    """Parse an editor's settings: JSON that may have comments, and a comma after the last item."""
    return json.loads(
        _LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1 ", text.removeprefix("\ufeff"))).strip() or "{}"
    )


def _editor_objection(text: str, before: str) -> str | None:
    try:
        new, old = map(_editor_settings, (text, before))
        changed = [key for key in new.keys() | old.keys() if new.get(key) != old.get(key)]
    except (ValueError, AttributeError, RecursionError):
        return "its settings cannot be checked, as they are not a JSON object"
    for key in sorted(changed):
        inner = [*new.get(key, ())] if key.startswith("[") and isinstance(new.get(key), dict) else []
        if not all(map(_EDITOR_SETTINGS.fullmatch, [key, *inner])):
            return f"the editor's setting {key!r:.200} is not known to be harmless"
    return None
