"""Pickles a step's function or class with its code, so that it lives in the other process's `__main__`."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any, NoReturn

CACHED = type(functools.cache(len))
DEFINITIONS = (FunctionType, type, CACHED)


def main_names() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_definition(value: Any) -> bool:
    """Whether this is a function or a class of a step's."""
    return issubclass(type(value), DEFINITIONS) and getattr(value, "__module__", None) == "__main__"


def reduce_by_value(definition: Any) -> tuple[Any, ...]:
    """Each global variable that it uses is pickled apart, so that one which fails spoils no other."""
    names, needed, used = main_names(), list[str](), {}
    pickled = _dumps(definition, needed)
    for name in needed:  # which grows meanwhile
        if name not in used:
            value = names[name]
            try:
                used[name] = issubclass(type(value), (*DEFINITIONS, ModuleType)), _dumps(value, needed)
            except Exception as error:
                used[name] = False, pickle.dumps(Unsent(name, repr(error)))
    return _load, (definition.__qualname__, pickled, used)


def _dumps(value: object, needed: list[str]) -> bytes:
    pickler = _pickler_class()(file := io.BytesIO())
    pickler.needed = needed
    pickler.dump(value)
    return file.getvalue()


@functools.cache
def _pickler_class() -> Any:
    import cloudpickle

    class MainPickler(cloudpickle.Pickler):  # type: ignore[misc]
        """A pickler that lists a function's globals in `needed`. cloudpickle would give each its own copy."""

        needed: list[str]

        def reducer_override(self, value: Any) -> Any:
            if is_definition(value) and isinstance(value, type):
                name = value.__qualname__.partition(".")[0]  # by which its instances are sent back
                self.needed += [name] if name in main_names() else []
            elif is_definition(value) and type(value) is CACHED:
                return _cached, (value.__wrapped__, value.cache_parameters())
            reduced = super().reducer_override(value)
            if type(value) is not FunctionType or value.__globals__ is not main_names():
                return reduced
            make, (code, _, *arguments), (attributes, slots), *rest = reduced
            self.needed += slots["__globals__"]
            return make, (code, _MainNames(), *arguments), (attributes, slots | {"__globals__": {}}), *rest

    return MainPickler


class _MainNames:
    """What is unpickled as the variables of `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return main_names, ()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _load(name: str, pickled: bytes, used: dict[str, tuple[bool, bytes]]) -> Any:
    """As after a fork, a process keeps the data that it has, which its initializer may have set."""
    names = main_names()
    for each, (is_code, value) in reversed(used.items()):
        if is_code or each not in names or type(names[each]) is Unsent:
            names[each] = _load_or_excuse(each, value)
    return _load_or_excuse(name, pickled)


def _load_or_excuse(name: str, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:  # a pool would lose the task, and wait for ever
        return Unsent(name, repr(error))


class Unsent:
    """What a process has in place of a value that could not be sent. Using it raises."""

    def __init__(self, name: str, cause: str) -> None:
        self._name, self._cause = name, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsent, (self._name, self._cause)

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise pickle.PicklingError(
            f"{self._name!r} could not be sent to this process: {self._cause}. "
            "Make it in the function, or in the pool's initializer."
        )

    __call__ = __getattr__ = __getitem__ = __iter__ = __bool__ = __enter__ = __exit__ = __str__ = _fail
