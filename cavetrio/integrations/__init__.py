"""Hands a sandbox's tools to agent frameworks. Runs in the host. Each module needs the extra of its name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ImportError):
    """The error for a framework that is not installed. It names the extra to install."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn an ImportError in the block into a `MissingExtra`."""
    try:
        yield
    except ImportError as error:
        message = f"this needs the extra {extra!r} ({error}). Install it: pip install 'cavetrio[{extra}]'"
        raise MissingExtra(message, name=error.name) from error
