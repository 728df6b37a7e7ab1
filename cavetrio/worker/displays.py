"""Collects what a step shows, as a notebook would."""

from __future__ import annotations

import builtins
import os
import sys
import warnings
from typing import Any

from .bundles import PLAIN, PYPLOT, Bundle, attempt, drawer_of, rich_forms, sendable, text_of


class Displays:
    """The bundles of the step that is running. Its methods take the arguments of IPython's functions."""

    def __init__(self) -> None:
        self._shown: list[tuple[object, Bundle]] = []  # each with its display id
        builtins.display = self.display  # type: ignore[attr-defined]
        warnings.filterwarnings("ignore", message=".*non-interactive, and thus cannot be shown")

    def take(self, value: Any) -> list[Bundle]:
        """Take the displays of a step that has ended with this value."""
        if type(value) not in PLAIN and not _shows_itself(value) and (rich := rich_forms(value)):
            self._add(value, rich)
        self.show_figures()
        shown, self._shown = self._shown, []
        return [bundle for _, bundle in shown]

    def display(
        self,
        *values: object,
        raw: bool = False,
        display_id: object = None,
        clear: bool = False,
        **options: Any,
    ) -> DisplayHandle | None:
        if clear:
            self.clear_output()
        display_id = os.urandom(8).hex() if display_id is True else display_id
        for value in values:
            if raw:
                self._publish(sendable(value), display_id, options.get("update", False))
            elif not _shows_itself(value):
                self._add(value, rich_forms(value), display_id, options.get("update", False))
        return DisplayHandle(self, display_id) if display_id else None

    def update_display(self, value: object, **options: Any) -> None:
        self.display(value, **options, update=True)

    def publish_display_data(self, data: object, *_: object, **__: object) -> None:
        self.display(data, raw=True)

    def clear_output(self, wait: bool = False) -> None:
        """Drop the step's displays so far. What it has printed has already gone to the host."""
        self._shown.clear()

    def show_figures(self, *_: object, **__: object) -> None:
        if (pyplot := sys.modules.get(PYPLOT)) and hasattr(pyplot, "get_fignums"):
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                if rich := rich_forms(figure):
                    self._add(figure, rich)

    def _add(self, value: object, rich: Bundle, display_id: object = None, replaces: bool = False) -> None:
        text = rich["text/plain"] if "text/plain" in rich else text_of(value)[0]
        self._publish({"text/plain": text, **rich}, display_id, replaces)

    def _publish(self, bundle: Bundle, display_id: object, replaces: bool) -> None:
        """An update of what an earlier step showed is a new display."""
        earlier = [each for its_id, each in self._shown if its_id == display_id] if replaces else []
        for each in earlier:
            each.clear()
            each.update(bundle)
        if not earlier:
            self._shown.append((display_id, bundle))


class DisplayHandle:
    """What `display` returns when it is given a `display_id`."""

    def __init__(self, displays: Displays, display_id: object) -> None:
        self._displays = displays
        self.display_id = display_id

    def display(self, value: object, **options: Any) -> None:
        self._displays.display(value, display_id=self.display_id, **options)

    def update(self, value: object, **options: Any) -> None:
        self._displays.update_display(value, display_id=self.display_id, **options)


def _shows_itself(value: Any) -> bool:
    """Have a value call `display` itself, if that is its way. Says whether it did."""
    if not hasattr(type(value), "_ipython_display_") or drawer_of(value):
        return False
    return bool(attempt(value, lambda: [value._ipython_display_()]))
