"""Finds the virtual environments that a command may have used.

A shell passes over a `python` that it cannot start, and runs the next one on PATH without a word.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice

from .complaints import folders_entered

_MOST = 8
_WORD = r"""[^\s'";&|:=()<>`]"""
_NAMED = re.compile(rf"(?<!{_WORD})({_WORD}*?)/?\bbin(?:/activate|/python|:)")
_HERE = re.compile(r"^\$\{?PWD\}?/")
# These run lines that we do not see, or look for the project's environment by themselves.
_INDIRECT = re.compile(r"(?<![\w.-])(make|just|uv|poetry|pdm)(?![\w./-])|\.sh\b|(^|[;&|(]\s*|-c )\./")
_USUAL = (".venv", "venv")


def environments_in(command: str, start: str) -> Iterator[str]:
    """The folders that would be those environments, if they are any. It only reads text."""
    names = [_HERE.sub("", name) for name in _NAMED.findall(command)] if "bin" in command else []
    names += _USUAL if _INDIRECT.search(command) else ()
    if names:
        starts = [start, *folders_entered(command, start)]
        folders = (os.path.normpath(os.path.join(each, name)) for name in names for each in starts)
        yield from islice(dict.fromkeys(folders), _MOST)
