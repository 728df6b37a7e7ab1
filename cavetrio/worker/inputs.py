"""Applies a request's `files=`. The worker writes them, so a planted link leads nowhere new."""

from __future__ import annotations

import errno
import os

from .channel import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def apply_inputs(request: dict[str, Any], workspace: str) -> bytes | None:
    """Write the request's files. Returns a refusal if one cannot be written."""
    for name, content in request.pop("files").items():
        try:
            _write(workspace, name, content)
        except OSError as error:
            reason = "a symlink is in the way" if error.errno == errno.ELOOP else error.strerror
            return refusal("files", f"files[{name!r}] cannot be written: {reason}")
    return None


def _write(workspace: str, name: str, content: memoryview) -> None:
    path = workspace
    *folders, last = name.split("/")
    for folder in folders:
        path += "/" + folder
        if os.path.islink(path):
            raise OSError(errno.ELOOP, path)
        if not os.path.isdir(path):
            os.mkdir(path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(f"{path}/{last}", flags, 0o666), "wb") as file:
        file.write(content)
