"""Writes the sandbox's own files: the staged sources, a small /etc, and the folders above the grants."""

from __future__ import annotations

import os

from ..wire import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint, CellPlan


def write_base_root(blueprint: Blueprint, root: str) -> None:
    for folder in blueprint["folders"]:
        os.makedirs(root + folder, exist_ok=True)
    for path, content in blueprint["files"].items():
        with open(os.open(root + path, os.O_WRONLY | os.O_CREAT, 0o555), "wb") as file:
            file.write(content)
    # Last, so that nothing above is written through one.
    for path, target in blueprint["links"].items():
        os.symlink(target, root + path)


def files_of_cell(blueprint: Blueprint, plan: CellPlan, home: str | None = None) -> dict[str, bytes]:
    """The stand-ins that differ in one cell: its memory limit, and its user's `home` if that has moved."""
    files = blueprint["files"]
    own = {
        path: b"%d\n" % min(plan["memory"], int(bytes(files[path])))
        for path in layout.MEMORY_LIMITS
        if plan is not blueprint["templates_plan"]
    }
    if home:
        own["/etc/passwd"] = bytes(files["/etc/passwd"]).replace(layout.HOME.encode(), os.fsencode(home))
    return own
