"""Which folder is opened for reading, so that a worker can import what was staged. Pure path logic."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..errors import PolicyError
from ..linux.pathnames import is_beneath


def source_read_grant(files: Iterable[str], staging_root: str | None) -> str:
    """The deepest folder that holds all of `files`, which must lie within `staging_root`."""
    if not staging_root or not os.path.isabs(staging_root):
        raise PolicyError(
            "cave_sandbox_source_staging_root_required",
            "the sources have no staging folder to be read from",
            "Give the absolute path of the folder that holds them.",
        )
    root = _normalise(staging_root)
    folders = {os.path.dirname(file) for file in files}
    grant = os.path.commonpath([_normalise(os.path.join(root, folder)) for folder in folders] or [root])
    if grant == "/":
        raise PolicyError(
            "cave_sandbox_source_read_root_refused",
            "reading the sources would need a grant of /, the whole file system",
            "Move them into a folder of their own, and use that as the root.",
        )
    if not is_beneath(grant, root):
        raise PolicyError(
            "cave_sandbox_source_read_grant_escapes_staging",
            f"reading the sources would need a grant of {grant!r}, which is outside {root!r}",
            "Move them beneath the root, or add their folder to sources.roots.",
        )
    return grant


def _normalise(path: str) -> str:
    return "/" + os.path.normpath(path).lstrip("/")  # normpath keeps a leading //
