"""The shape in which a session's virtual environment is described. It is imported for type checking alone."""

from __future__ import annotations

from typing import TypedDict


class Venv(TypedDict):
    """A session's virtual environment, which lies over the host's libraries."""

    folder: str
    site: str  # its site-packages. This path and the keys below start at `folder`.
    files: dict[str, bytes]
    symlinks: dict[str, str]
    hard_links: dict[str, str]
    libraries: list[str]  # the host's folders, without the standard library
    starts_programs: bool  # whether the part of the session that is sent this may start what is in it
    leads_path: bool  # whether its programs go first on PATH
