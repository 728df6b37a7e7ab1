"""The staged bytes, and the one place that decides whether a file may join them."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import PolicyError
from ..linux.pathnames import is_beneath
from ..policy.compiling.guards import is_default_secret

MAX_FILES = 100_000
MAX_BYTES = 512 << 20
MAX_SOURCE_BYTES = 16 << 20  # parsing takes about a hundred times a file's size in memory


def escape(what: str, real: str, roots: list[str]) -> PolicyError:
    return PolicyError(
        "cave_tool_sandbox_source_escapes_root",
        f"{what} resolves to {real!r}, outside {', '.join(map(repr, roots))}",
        "Move it beneath the root, choose a higher root, or add its folder to sources.roots.",
    )


class StagedFiles:
    """The files staged so far, by the paths that a worker sees.

    `roots` and `editable_roots` have no symlinks in them.
    """

    def __init__(self, roots: list[str], editable_roots: list[str]) -> None:
        self.roots = roots
        self.editable_roots = editable_roots
        self.contents: dict[str, bytes] = {}
        self.aliases: dict[str, str] = {}  # a folder or file that is shown under an importable name
        self.size = 0

    def on_host(self, path: str) -> str:
        for shown, actual in self.aliases.items():
            if is_beneath(path, shown):
                return actual + path[len(shown) :]
        return path

    def beneath_roots(self, path: str) -> str | None:
        """Respell `path` with its root's real name, and keep any symlinks below that. None if outside."""
        parts = path.split("/")
        for count in range(1, len(parts) + 1):
            real = os.path.realpath("/".join(parts[:count]) or "/")
            if any(is_beneath(real, root) for root in self.roots):
                return os.path.join(real, *parts[count:])
        return None

    def add(self, path: str, reason: str, *, secret_allowed: bool = False) -> bytes:
        if path not in self.contents:
            if len(self.contents) >= MAX_FILES:
                raise _too_large(f"there are more than {MAX_FILES:,} source files")
            try:
                self.contents[path] = self._read(self.on_host(path), reason, secret_allowed)
            except OSError as error:
                raise PolicyError(
                    "cave_sandbox_source_unreadable",
                    f"{path!r} ({reason}) cannot be read: {error.strerror}",
                    "Check that it exists and that this user may read it.",
                ) from None
            self.size += len(self.contents[path])
        return self.contents[path]

    def _read(self, path: str, reason: str, secret_allowed: bool) -> bytes:
        with _held(path) as (name, real):
            if not any(is_beneath(real, root) for root in self.roots):
                own = any(is_beneath(path, root) for root in self.roots)
                if own or not any(is_beneath(real, root) for root in self.editable_roots):
                    raise escape(f"{path!r} ({reason})", real, self.roots)
            if real != path and not secret_allowed and is_default_secret(real):
                raise PolicyError(
                    "cave_tool_sandbox_source_escapes_root",
                    f"{path!r} ({reason}) is a link to {real!r}, a well-known place for secrets",
                    "Remove the link, or name it exactly in sources.include.",
                )
            status = os.stat(name)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "not a regular file")
            if path.endswith(".py") and status.st_size > MAX_SOURCE_BYTES:
                raise _too_large(f"{path!r} is larger than {MAX_SOURCE_BYTES >> 20} MiB")
            if self.size + status.st_size > MAX_BYTES:
                raise _too_large(f"with {path!r}, the sources are larger than {MAX_BYTES >> 20} MiB")
            with open(name, "rb") as file:
                return file.read(status.st_size)


@contextmanager
def _held(path: str) -> Iterator[tuple[str, str]]:
    """Open a file, and yield a name for that descriptor and its real path.

    So a symlink that is swapped in later cannot get past the checks.
    """
    if sys.platform != "linux":  # only to explain a policy: no sandbox opens here
        yield path, os.path.realpath(path)
        return
    handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{handle}", os.readlink(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)


def _too_large(message: str) -> PolicyError:
    return PolicyError(
        "cave_sandbox_source_limit",
        message,
        "Narrow sources.include, and grant large data with filesystem.read, which copies nothing.",
    )
