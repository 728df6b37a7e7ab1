"""Answers a call that is about to change a guarded path: let it go on, refuse it, or do it for the call."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, NamedTuple

from ...linux.pathnames import nearest
from . import files, vetting
from .entries import Entry
from .files import NameInFolder
from .index import Index
from .startup import Notice
from .walk import is_sample_hook

if TYPE_CHECKING:
    from ...wire.blueprint import Verb


class Answer(NamedTuple):
    """The guard's answer to a system call that the keeper has held up."""

    error: int | None = None  # 0 if the guard made the change; None to let the kernel and the masks decide
    refused: str | None = None
    hint: str | None = None  # None if the policy's rule for the path explains it


def answer(index: Index, verb: Verb, written: str, written_source: str | None) -> Answer:
    """Decide what happens to a call's change of a guarded path.

    The paths come from the call and may be false, so nothing is done that it could not have asked for openly.
    """
    path = os.path.realpath(written) if verb == "write" else _real_name(written)
    source = _real_name(written_source) if written_source else None
    if not index.is_writable(path) or (verb in ("make", "link") and os.path.lexists(path)):
        return Answer()
    if source and (_mask_at(index, source) or source in index.masks["pinned"]):
        return Answer(None, source)
    mask = _mask_at(index, path)
    try:
        if mask == "hidden":
            return Answer(None, path)
        if mask or (path in index.masks["pinned"] and verb != "write"):
            return _answer_for_masked(index, verb, path, source)
        return _answer_for_unmasked(index, verb, path, source)
    except OSError as error:
        if files.is_shortage(error):
            raise
        return Answer(error.errno or errno.EROFS)


def _real_name(path: str) -> str:
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _mask_at(index: Index, path: str) -> str | None:
    masks, tree = index.masks, nearest(path, index.trees)
    if tree and not index.trees[tree] and not nearest(path, masks["hidden"]):
        return "read_only"  # a read grant, which may lie inside the workspace
    if nearest(path, masks["hidden"]):
        return "hidden"
    frozen = nearest(path, masks["read_only"])
    return "read_only" if frozen and len(nearest(path, masks["writable"]) or "") < len(frozen) else None


def _can_move(index: Index, source: str) -> bool:
    """Whether the call could read and remove this file itself.

    It goes by the rules, since the file's mask may not have been made yet.
    """
    scope = index.guards.scope_at(source, False)
    is_guarded = scope.has_stronger_rule or scope.denies_beneath
    return index.is_writable(source) and source not in index.trees and not is_guarded


def _answer_for_masked(index: Index, verb: Verb, path: str, source: str | None) -> Answer:
    if verb == "remove" and os.path.isdir(path) and not os.path.islink(path) and os.listdir(path):
        return Answer(errno.ENOTEMPTY)  # Git tries each folder that it may have emptied
    if verb == "remove" and not os.path.lexists(path):
        return Answer(errno.ENOENT)
    folder = os.path.dirname(path)
    entries = _entries_at(index, folder if is_sample_hook(path) else path)
    if not entries or not all(each.scope.is_only_startup or not each.scope.held for each in entries):
        return Answer(None, path)
    entry = next((each for each in entries if each.scope.is_startup), None)
    if entry is None or _mask_at(index, os.path.dirname(entry.path)):
        return Answer(None, path)
    if is_sample_hook(path):
        if verb != "remove" or index.guards.scope_at(path, False).has_stronger_rule:
            return Answer(None, path)
        with NameInFolder(path) as name:
            name.remove()
        return Answer(0)
    if verb == "remove":
        return _done(index.startup.remove(entry))
    if verb == "rename" and source and _can_move(index, source):
        return _done(index.startup.replace(entry, source))
    if verb == "write" and vetting.is_rewritten_in_place(path) and (contents := files.read(path)):
        index.startup.release(entry, contents)
        index.invalidate()
        return Answer()
    return Answer(None, path)


def _entries_at(index: Index, path: str) -> list[Entry]:
    return [entry for entry in index.walk.marks if entry.path == path] if index.walk else []


def _done(refusal: Notice | None) -> Answer:
    return Answer(errno.EROFS, *refusal) if refusal else Answer(0)


def _answer_for_unmasked(index: Index, verb: Verb, path: str, source: str | None) -> Answer:
    if verb == "remove":
        return Answer()
    scope = index.guards.scope_at(path, verb == "make" or bool(source and os.path.isdir(source)))
    if verb == "make" and not scope.is_default_secret:  # it may be a symlink rather than a folder
        scope = index.guards.scope_at(path, False)
    if scope.is_default_secret:
        index.secrets.claim(path, source)
    # These would be set aside a moment later. Refused now, they never reach the disk, and Git says so.
    if scope.is_startup and path.endswith(".git/commondir"):
        return Answer(errno.EROFS, path)
    is_saving_settings = scope.is_startup and verb == "rename" and vetting.is_git_config(path)
    if is_saving_settings and source and _can_move(index, source) and files.read(source):
        _, refusal = index.startup.check_replacement(path, source)
        return _done(refusal) if refusal else Answer()
    return Answer()
