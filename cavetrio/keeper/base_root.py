"""Writes the sandbox's own files: the staged sources, a small /etc, and the folders above the grants."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint


def write_base_root(blueprint: Blueprint, root: str) -> None:
    for folder in blueprint["folders"]:
        os.makedirs(root + folder, exist_ok=True)
    for path, content in blueprint["files"].items():
        with open(os.open(root + path, os.O_WRONLY | os.O_CREAT, 0o555), "wb") as file:
            file.write(content)
    # Last, so that nothing above is written through one.
    for path, target in blueprint["links"].items():
        os.symlink(target, root + path)
