"""Sends to a step's displays what libraries would show in a window, a browser or a notebook.

Posing as IPython would be shorter, but libraries would then draw widgets and colours that no caller can show.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from .after_import import after_import
from .bundles import PYPLOT
from .displays import Displays

_IPYTHONS_FUNCTIONS = ("display", "update_display", "publish_display_data", "clear_output")
_IMAGE_TYPES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "svg": "image/svg+xml"}


def take_over_viewers(displays: Displays) -> None:
    for name, hook in _HOOKS.items():
        after_import(name, partial(hook, displays))


def _pyplot(displays: Displays, pyplot: Any) -> None:
    """With no screen, its `show` would leave the next plot to be drawn over this one."""
    pyplot.show = lambda *_, **__: displays.show_figures()  # not the method: pyplot sets attributes on it


def _ipython(displays: Displays, module: Any) -> None:
    vars(module).update({name: getattr(displays, name) for name in _IPYTHONS_FUNCTIONS})


def _pillow(displays: Displays, module: Any) -> None:
    def show(image: object, *_: object, **__: object) -> bool:
        displays.display(image)
        return True

    module.show = show


def _plotly(displays: Displays, module: Any) -> None:
    def show(fig: Any, renderer: str | None = None, validate: bool = True, **options: Any) -> None:
        figure = __import__("plotly.graph_objects").graph_objects.Figure(fig) if type(fig) is dict else fig
        if kind := _IMAGE_TYPES.get(renderer or ""):
            size = {name: options[name] for name in ("width", "height", "scale") if name in options}
            displays.display({kind: figure.to_image(renderer, **size)}, raw=True)
        else:
            displays.display(figure)

    module.show = show
    if "show" in vars(package := sys.modules["plotly.io"]):  # it was preloaded
        vars(package)["show"] = show


def _bokeh(displays: Displays, module: Any) -> None:
    def show(plot: Any, state: Any, *_: object, **__: object) -> None:
        if state.file:
            module.save(plot, state=state)
        displays.display(*(plot if isinstance(plot, list | tuple) else [plot]))

    module._show_with_state = show


def _altair(displays: Displays, altair: Any) -> None:
    """Its own `show` needs IPython."""
    if chart := getattr(altair, "TopLevelMixin", None):
        chart.show = lambda self: displays.display(self)


def _tqdm(_: Displays, notebook: Any) -> None:
    """A widget would stay at 0%, so these bars go to stderr too."""
    plain = sys.modules["tqdm.std"]
    notebook.tqdm = notebook.tqdm_notebook = plain.tqdm
    notebook.trange = notebook.tnrange = plain.trange


_HOOKS = {
    PYPLOT: _pyplot,
    "IPython.core.display_functions": _ipython,
    "IPython.display": _ipython,  # in case it was preloaded
    "PIL.ImageShow": _pillow,
    "plotly.io._renderers": _plotly,
    "bokeh.io.showing": _bokeh,
    "altair": _altair,
    "tqdm.notebook": _tqdm,
}
