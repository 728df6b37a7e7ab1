"""Following the host's paths one symlink at a time."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator

_MOST_LINKS = 40  # as in the kernel


def is_beneath(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies inside it."""
    return (path + "/").startswith(folder.rstrip("/") + "/")


def lineage(path: str) -> Iterator[str]:
    """The path and then each of its ancestors, but for the root."""
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def nearest(path: str, folders: Container[str]) -> str | None:
    """The deepest of `folders` that holds `path`."""
    return next((each for each in lineage(path) if each in folders), None)


class Resolver:
    """Resolves absolute paths, and asks the disk about each name once."""

    def __init__(self) -> None:
        self._targets: dict[str, str | None] = {}

    def resolve(self, path: str) -> tuple[str, dict[str, str]]:
        """The real path, and the symlinks on the way to it with their targets."""
        links: dict[str, str] = {}
        real, pending, followed = "", path.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                target = self._target(f"{real}/{name}") if followed < _MOST_LINKS else None
                if target is None:
                    real = f"{real}/{name}"
                    continue
                followed += 1
                links[f"{real}/{name}"] = target
                real = "" if target.startswith("/") else real
                pending += target.split("/")[::-1]
        return real or "/", links

    def _target(self, path: str) -> str | None:
        if path not in self._targets:
            try:
                self._targets[path] = os.readlink(path)
            except OSError:
                self._targets[path] = None
        return self._targets[path]
