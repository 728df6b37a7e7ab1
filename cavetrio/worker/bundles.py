"""Turns a value into a MIME bundle, by Jupyter's protocols. Its own methods may fail; the step must not."""

from __future__ import annotations

import base64
import io
import reprlib
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any

from ..wire import codec
from ..wire.objects import loaded_class

Bundle = dict[str, Any]

LONGEST_TEXT = 100_000
PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict, set)
PYPLOT = "matplotlib.pyplot"
_FORMATS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}


def rich_forms(value: Any) -> Bundle:
    """A value's forms other than its `repr`, by MIME type. Bytes are in base64, as in Jupyter."""
    if draw := drawer_of(value):
        return sendable(attempt(value, lambda: draw(value)))
    forms = {}
    if hasattr(type(value), "_repr_mimebundle_"):
        forms = sendable(attempt(value, lambda: value._repr_mimebundle_(include=None, exclude=None)))
    for kind, method in _FORMATS.items():
        if kind not in forms and hasattr(type(value), method):
            forms |= sendable({kind: attempt(value, lambda: getattr(value, method)())})  # noqa: B023
    return forms


def attempt(value: object, show: Callable[[], Any]) -> Any:
    """What one of a value's methods gives, without any metadata. If it fails, stderr says so."""
    try:
        shown = show()
    except NotImplementedError:
        return None
    except Exception as error:
        _complain(f"A {type(value).__name__}", error)
        return None
    return shown[0] if isinstance(shown, tuple) and len(shown) == 2 else shown


def sendable(forms: object) -> Bundle:
    """A copy in JSON types, so that neither a later change nor one bad form spoils the rest."""
    bundle = {}
    for kind, form in forms.items() if isinstance(forms, Mapping) else ():
        try:
            if isinstance(form, bytes):
                is_text = kind.startswith("text/") or kind.endswith("+xml")
                bundle[kind] = (form if is_text else base64.b64encode(form)).decode(errors="replace")
            elif form is not None:
                bundle[kind] = form if isinstance(form, str) else codec.decode(codec.encode(form))
        except Exception as error:
            _complain(f"A display's {kind}", error)
    return bundle


def _complain(subject: str, error: Exception) -> None:
    print(f"{subject} could not be drawn: {type(error).__name__}: {error}", file=sys.__stderr__)


def drawer_of(value: object) -> Callable[[Any], Bundle] | None:
    """What draws a figure whose library offers a bundle only to a real notebook, or never."""
    return next(
        (draw for kind, draw in _DRAWERS.items() if issubclass(type(value), loaded_class(*kind))), None
    )


def _draw_matplotlib(figure: Any) -> Bundle:
    try:
        figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
    finally:
        if pyplot := sys.modules.get(PYPLOT):
            pyplot.close(figure)  # shown once
    return {"image/png": image.getvalue()}


def _draw_plotly(figure: Any) -> Bundle:
    return {
        "text/plain": f"<plotly {type(figure).__name__}>",  # its repr is all of its data
        "application/vnd.plotly.v1+json": codec.decode(figure.to_json().encode()),
        "text/html": figure.to_html(include_plotlyjs="cdn", full_html=False),
    }


def _draw_bokeh(plot: Any) -> Bundle:
    from importlib import import_module

    page = import_module("bokeh.embed").file_html(plot, import_module("bokeh.resources").CDN)
    return {"text/plain": f"<bokeh {type(plot).__name__}>", "text/html": page}


_DRAWERS = {
    ("matplotlib.figure", "Figure"): _draw_matplotlib,
    ("plotly.basedatatypes", "BaseFigure"): _draw_plotly,
    ("bokeh.models.layouts", "LayoutDOM"): _draw_bokeh,
}


def length_of(value: Any) -> int:
    """A floor for the size of its JSON, so that a huge value is not copied only to be dropped."""
    try:
        return int(value.size) if hasattr(value, "nbytes") else len(value) if isinstance(value, Sized) else 0
    except Exception:
        return 0


def text_of(value: Any) -> tuple[str, bool]:
    """Its repr, and whether that had to be cut."""
    try:
        if type(value) in PLAIN and length_of(value) > LONGEST_TEXT:
            is_text = type(value) in (str, bytes)
            return (repr(value[:LONGEST_TEXT])[:LONGEST_TEXT] if is_text else reprlib.repr(value)), True
        text = repr(value)
    except Exception as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}>", False
    return text[:LONGEST_TEXT], len(text) > LONGEST_TEXT
