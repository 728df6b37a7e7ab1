"""A new process pays a fault for each page that it first touches. A waiting worker touches them early."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .channel import Channel


def rehearse_libraries(channel: Channel) -> None:
    """Exercise the loaded libraries until the request comes.

    Call it before the user's modules run, which could otherwise notice.
    """
    if pandas := sys.modules.get("pandas"):
        # With another version of the library, the call may be slower, but must be no different.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            for _ in _pandas(pandas):
                if channel.has_message():
                    return


def _pandas(pandas: Any) -> Iterator[object]:
    """Exercise pandas, whose first use takes a thousand faults, mostly in code that all operations share."""
    yield None
    yield (frame := pandas.DataFrame({"name": ["a", "b", "a"], "count": [3, 1, 2], "share": [0.5, 1.5, 2.5]}))
    yield frame[frame["count"] > 1].to_dict("records")
    yield frame.groupby("name")["share"].mean().to_dict()
    yield frame.sort_values("count")["share"].sum()
    yield pandas.read_csv(io.StringIO("name,count\na,1\n"))
