"""`%autoreload`: loads the session's own modules again when their files change."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from .call import MagicCall, UsageError

_LIBRARIES = (os.path.dirname(os.__file__) + "/", "/site-packages/", "/dist-packages/", "/cavetrio/worker/")
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__doc__")
_MODES = {"0": False, "off": False, "2": True, "all": True, "3": True, "complete": True}


class Autoreload:
    """The state of `%autoreload`. Functions and classes that steps already hold are updated in place."""

    def __init__(self) -> None:
        self._is_on = False
        self._since = time.time_ns()
        self._times: dict[str, int] = {}  # by path, as of the last look
        self._earlier: dict[tuple[str, str], list[Any]] = {}  # each version of what a module has defined

    def load_extension(self, call: MagicCall) -> None:
        if call.words()[1] != ["autoreload"]:
            raise UsageError("the only extension is autoreload. Import the library, and call it from Python.")

    def set_mode(self, call: MagicCall) -> None:
        mode = " ".join(call.words()[1])
        if mode not in (*_MODES, "", "now"):
            raise call.misused("2 to reload before each step, 0 to stop, or nothing to reload now")
        self._is_on = _MODES.get(mode, self._is_on)
        if _MODES.get(mode, True):
            self._reload_changed()

    def before_step(self) -> None:
        if self._is_on:
            self._reload_changed()

    def _reload_changed(self) -> None:
        for module in [each for each in list(sys.modules.values()) if type(each) is ModuleType]:
            path = str(vars(module).get("__file__"))
            if path.endswith(".py") and not any(each in path for each in _LIBRARIES) and self._is_new(path):
                try:
                    self._reload(module)
                except Exception as error:
                    print(f"{module.__name__} was not reloaded: {error!r}", file=sys.stderr)

    def _is_new(self, path: str) -> bool:
        """A file that is first seen now counts if it has changed since the first magic."""
        try:
            changed_at = os.stat(path).st_mtime_ns
        except OSError:
            return False
        before, self._times[path] = self._times.get(path), changed_at
        return changed_at > self._since if before is None else changed_at != before

    def _reload(self, module: ModuleType) -> None:
        before = dict(vars(module))
        with suppress(OSError):  # bytecode passes for current after an edit in the same second
            os.unlink(importlib.util.cache_from_source(before["__file__"]))
        importlib.reload(module)
        for name, old in before.items():
            new = vars(module).get(name)
            if isinstance(old, FunctionType | type) and old.__module__ == module.__name__ and old is not new:
                versions = self._earlier.setdefault((module.__name__, name), [])
                versions.append(old)
                for each in versions:
                    _update(each, new)


def _update(old: Any, new: Any) -> bool:
    """Make a function or a class behave as its new version does, and say whether that could be done."""
    if isinstance(old, FunctionType) and isinstance(new, FunctionType):
        if old.__code__.co_freevars != new.__code__.co_freevars:
            return False
        for part in _FUNCTION_PARTS:
            setattr(old, part, getattr(new, part))
        _update(getattr(old, "__wrapped__", None), getattr(new, "__wrapped__", None))
        return True
    if isinstance(old, type) and isinstance(new, type):
        for name, value in vars(new).items():
            # A method is updated rather than replaced, as its `super()` belongs to the old class.
            if not (_update(vars(old).get(name), value) or hasattr(value, "__objclass__")):
                with suppress(AttributeError, TypeError):  # some are read-only, such as an enum's members
                    setattr(old, name, value)
        return True
    return False
