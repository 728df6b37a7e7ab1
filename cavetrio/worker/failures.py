"""Describes an exception for the supervisor."""

from __future__ import annotations

import os
import traceback
from itertools import dropwhile
from typing import Any

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + "/"
# These also stand between a step's own frames.
_NEVER_SHOWN = ("<frozen importlib", _OWN_FOLDER + "worker/magics/", _OWN_FOLDER + "worker/steps.py")
# What stands between our own frames and an async tool's.
_EVENT_LOOPS = (os.path.dirname(os.__file__) + "/asyncio/", "/trio/_core/")
# Together they fit one packet from the template, and any message limit that leaves room for a result.
_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 16_000
_MOST_PATHS = 8


def describe_failure(kind: str, error: BaseException) -> dict[str, Any]:
    code = _attempt(lambda: error.code, None)  # type: ignore[attr-defined]
    return {
        "type": kind,
        "code": code[:200] if isinstance(code, str) and not isinstance(error, SystemExit) else None,
        "exception": type(error).__name__,
        "message": _shorten(_attempt(lambda: str(error), "<unprintable>"), _LONGEST_MESSAGE),
        "traceback": _shorten(_attempt(lambda: _traceback(error), ""), _LONGEST_TRACEBACK),
        "paths": _attempt(lambda: _paths(error), []),
        "errno": _attempt(lambda: int(error.errno), None),  # type: ignore[attr-defined]
        "is_relative": _attempt(lambda: not os.path.isabs(error.filename), False),  # type: ignore[attr-defined]
    }


def _traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    frames = (frame for frame in report.stack if not frame.filename.startswith(_NEVER_SHOWN))
    report.stack[:] = list(dropwhile(_is_plumbing, frames))
    return "".join(report.format())


def _is_plumbing(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_OWN_FOLDER) or any(loop in frame.filename for loop in _EVENT_LOOPS)


def _attempt(read: Any, otherwise: Any) -> Any:
    """Return `read()`, or `otherwise` if it raises: an exception's own methods are the user's code."""
    try:
        return read()
    except BaseException:
        return otherwise


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def _paths(error: BaseException) -> list[tuple[int, str]]:
    """The files that the failure, or what caused it, was about. The supervisor holds them to the policy."""
    found: list[tuple[int, str]] = []
    pending, seen = [error], set()
    while pending and len(found) < _MOST_PATHS:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, OSError) and each.errno:
            names = (
                name
                for name in (each.filename, each.filename2)
                if isinstance(name, str | bytes | os.PathLike)
            )
            found += [(each.errno, os.path.abspath(os.fsdecode(name))[:4096]) for name in names]
        pending += filter(None, (each.__cause__, each.__context__))
        pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return found
