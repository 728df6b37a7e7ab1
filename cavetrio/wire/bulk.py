"""Named contents that travel beside a message, end to end, while the message holds only their sizes.

Marshalling them would take a copy at each end, and stall the host for as long.
"""

from __future__ import annotations

import os

from ..linux.processes import Descriptor, memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def sizes_of(contents: Mapping[str, bytes]) -> dict[str, int]:
    return {name: len(content) for name, content in contents.items()}


def cut(sizes: Mapping[str, Any], data: memoryview) -> dict[str, Any]:
    """The contents with which `data` ends."""
    start = len(data) - sum(sizes.values())
    return {name: data[start : (start := start + size)] for name, size in sizes.items()}


def write(contents: Mapping[str, bytes]) -> Descriptor:
    """Write the contents end to end to a file in memory."""
    with open(memory_file("bulk"), "wb") as file:
        for content in contents.values():
            file.write(content)
        return Descriptor(os.dup(file.fileno()))


def read(sizes: Mapping[str, Any], descriptor: int) -> dict[str, Any]:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return cut(sizes, memoryview(file.read()))
