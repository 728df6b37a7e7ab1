"""Hands a sandbox's tools to agent frameworks. Runs in the host. Each module needs the extra of its name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ImportError):
    pass


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around a framework's imports."""
    try:
        yield
    except ImportError as error:
        message = f"this needs the extra {extra!r} ({error}). Install it: pip install 'cavetrio[{extra}]'"
        raise MissingExtra(message, name=error.name) from error
