"""Absolute paths as text, and the way that the kernel takes through their symlinks. It needs no Linux."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterator

    LinkReader = Callable[[str], str | None]

_MOST_LINKS = 40  # the kernel follows no more in one path


def is_beneath(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies inside it."""
    return (path + "/").startswith(folder.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, from the innermost to the root."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def lineage(path: str) -> list[str]:
    return [path, *ancestors(path)]


def nearest(path: str, folders: Container[str]) -> str | None:
    """The deepest of `folders` that is `path` or holds it."""
    return path if path in folders else next((each for each in ancestors(path) if each in folders), None)


def read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def trace(path: str, read_link: LinkReader = read_link) -> Iterator[tuple[str, list[str]]]:
    """Resolve `path`, yielding each real path before it is looked at, with the names left, last first.

    The final item is the resolved path, which need not exist.
    """
    here, left, links = "", path.split("/")[::-1], 0
    while left and links <= _MOST_LINKS:
        name = left.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            yield (step := f"{here}/{name}"), left
            if (target := read_link(step)) is None:
                here = step
            else:
                here = "" if target.startswith("/") else here
                left += target.split("/")[::-1]
                links += 1
    yield (here or "/") if links <= _MOST_LINKS else step, []


def resolve(path: str, read_link: LinkReader = read_link) -> tuple[str, dict[str, str]]:
    """The real path, and the symlinks on the way to it with their targets."""
    *steps, real = (step for step, _ in trace(path, read_link))
    return real, {step: target for step in steps if (target := read_link(step)) is not None}
