"""Turns a step's values and figures into MIME bundles. A value's own methods may fail; the step must not."""

from __future__ import annotations

import base64
import builtins
import io
import reprlib
import sys
import warnings
from collections.abc import Sized
from contextlib import suppress
from types import ModuleType
from typing import Any

from .after_import import after_import

LONGEST_TEXT = 100_000
_FORMATS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict, set)
_PYPLOT = "matplotlib.pyplot"


class Displays:
    """A collector of what `display` and `pyplot.show` are given, as a notebook would show it."""

    def __init__(self) -> None:
        self._bundles: list[dict[str, Any]] = []
        builtins.display = self._display  # type: ignore[attr-defined]
        warnings.filterwarnings("ignore", message=".*non-interactive, and thus cannot be shown")
        after_import(_PYPLOT, self._take_over_show)

    def take(self, value: Any) -> list[dict[str, Any]]:
        """Take the displays of a step that has ended with this value."""
        if type(value) not in _PLAIN and (rich := _rich_forms(value)):
            self._add(value, rich)
        self._show_figures()
        bundles, self._bundles = self._bundles, []
        return bundles

    def _display(self, *values: object) -> None:
        for value in values:
            self._add(value, _rich_forms(value))

    def _add(self, value: Any, rich: dict[str, str]) -> None:
        self._bundles.append({"text/plain": text_of(value)[0], **rich})

    def _show_figures(self) -> None:
        if (pyplot := sys.modules.get(_PYPLOT)) and hasattr(pyplot, "get_fignums"):
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                if rich := _rich_forms(figure):
                    self._add(figure, rich)

    def _take_over_show(self, pyplot: ModuleType) -> None:
        """Replace `pyplot.show`, which with no screen would leave the next plot to be drawn over this one."""

        def show(*_: object, **__: object) -> None:
            self._show_figures()

        pyplot.show = show  # type: ignore[attr-defined]


def _rich_forms(value: Any) -> dict[str, str]:
    """A value's rich forms, by MIME type. Images are in base64, as in Jupyter."""
    if issubclass(type(value), getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        return _draw(value)
    forms = {}
    for kind, method in _FORMATS.items():
        with suppress(Exception):
            if hasattr(type(value), method) and isinstance(shown := getattr(value, method)(), str | bytes):
                forms[kind] = shown if isinstance(shown, str) else base64.b64encode(shown).decode()
    return forms


def _draw(figure: Any) -> dict[str, str]:
    try:
        figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
    except Exception as error:
        print(f"A figure could not be drawn: {type(error).__name__}: {error}", file=sys.__stderr__)
        return {}
    finally:
        if pyplot := sys.modules.get(_PYPLOT):
            pyplot.close(figure)  # shown once
    return {"image/png": base64.b64encode(image.getvalue()).decode()}


def length_of(value: Any) -> int:
    """A floor for the size of its JSON, so that a huge value is not copied only to be dropped."""
    try:
        return int(value.size) if hasattr(value, "nbytes") else len(value) if isinstance(value, Sized) else 0
    except Exception:
        return 0


def text_of(value: Any) -> tuple[str, bool]:
    """Its repr, and whether that had to be cut."""
    try:
        if type(value) in _PLAIN and length_of(value) > LONGEST_TEXT:
            is_text = type(value) in (str, bytes)
            return (repr(value[:LONGEST_TEXT])[:LONGEST_TEXT] if is_text else reprlib.repr(value)), True
        text = repr(value)
    except Exception as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}>", False
    return text[:LONGEST_TEXT], len(text) > LONGEST_TEXT
