"""Chooses the parts of a folder to show, around the files that may hold a login. It walks nothing."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...linux.pathnames import ancestors, nearest, read_link

_LARGEST_SETTINGS = 1 << 16
# Maven's own file has these three passwords as examples, in comments.
_MAVEN_LOGIN = (
    rb"<pass(word|phrase)\b(?!>(proxypass|repopwd|optional; leave empty if not used\.)<)"
    rb"|<httpHeaders|://[^/\s<]*@|://[^\s<]*(\?|\w{20})|\0"
)
_MAVEN_PRIVATE_SECTION = rb"<(server|proxy|properties)\b"
_INI_LOGIN = rb"(?i)(pass|pw|secret|token|key|licen[cs]e|auth)[\w.]*\s*=|://[^/\s]*@|\0"


class Parts(NamedTuple):
    """Real paths to show, and the symlinks among them with their targets. A symlink grants nothing."""

    paths: tuple[str, ...] = ()
    links: tuple[tuple[str, str], ...] = ()


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def expand(folder: str, pattern: str) -> Iterator[str]:
    """The paths in `folder` that match, where each name may have one `*`. Only the last may be a symlink."""
    name, _, rest = pattern.partition("/")
    start, star, end = name.partition("*")
    names = (
        [n for n in sorted(listing(folder)) if n.startswith(start) and n.endswith(end)] if star else [name]
    )
    for path in (f"{folder}/{each}" for each in names):
        if not os.access(path, os.F_OK, follow_symlinks=False):  # quicker than an exception
            continue
        if not rest:
            yield path
        elif read_link(path) is None:
            yield from expand(path, rest)


def find_parts(folder: str, public: Iterable[str], private: Iterable[str] = ()) -> Parts:
    """What matches `public` in a real folder, where "" is all of it, less what matches `private`."""
    pending = [path for pattern in public for path in (expand(folder, pattern) if pattern else [folder])]
    withheld = {path for pattern in private for path in expand(folder, pattern) if not _has_no_login(path)}
    split = {above for path in withheld for above in ancestors(path)}
    paths, links = [], []
    for path in pending:
        if nearest(path, withheld):
            continue
        if (target := read_link(path)) is not None:
            links.append((path, target))
        elif path in split:  # a grant has no exceptions, so its other entries are granted one by one
            pending += (f"{path}/{name}" for name in sorted(listing(path)))
        else:
            paths.append(path)
    return Parts(tuple(paths), tuple(links))


def read_start(path: str, most: int) -> bytes | None:
    """The first bytes of a regular file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(most) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None
    except OSError:
        return None


def _has_no_login(path: str) -> bool:
    """Only Maven's and PHP's settings are looked into: they are needed, and most are as they came."""
    if not path.endswith(("/settings.xml", ".ini")):
        return False
    if read_link(path) is not None:
        return True  # it grants nothing
    if (data := read_start(path, _LARGEST_SETTINGS)) is None or len(data) == _LARGEST_SETTINGS:
        return False
    if path.endswith(".ini"):
        return not re.search(_INI_LOGIN, data)
    in_force = b"".join(piece.partition(b"<!--")[0] for piece in data.split(b"-->"))
    return not (re.search(_MAVEN_LOGIN, data) or re.search(_MAVEN_PRIVATE_SECTION, in_force))
