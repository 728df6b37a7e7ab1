"""Has the handlers of `logging` open their files again, where a fork cannot use the ones that they hold."""

from __future__ import annotations

import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any


def detach_log_files(descriptors: Collection[int]) -> list[Any]:
    """Take these files from their handlers, which then append to the same paths. Returns the streams."""
    logging = sys.modules.get("logging")
    streams = []
    for reference in logging._handlerList if logging else ():
        handler = reference()
        with suppress(AttributeError, ValueError, OSError):  # it has no file, or a closed one
            if isinstance(handler, logging.FileHandler) and handler.stream.fileno() in descriptors:  # type: ignore[union-attr]
                streams.append(handler.stream)
                handler.stream, handler.mode = None, "a"
    return streams
