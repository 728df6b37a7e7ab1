"""Finds the annotations of functions and classes, and the names that they may use."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # Annotations are evaluated as they are read, and a name from `if TYPE_CHECKING` would raise.
    read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _own_annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    read_signature = inspect.signature
    _own_annotations = inspect.get_annotations


def type_parameters(*owners: Any) -> dict[str, Any]:
    """The `T` of `def first[T]` or `class Page[T]`, by name. A later owner's hides an earlier one's."""
    declared = (getattr(owner, "__type_params__", ()) for owner in owners)
    # On the class of functions, the attribute is a descriptor.
    return {each.__name__: each for found in declared if isinstance(found, tuple) for each in found}


def has_default(variable: Any) -> bool:
    return isinstance(variable, TypeVar) and hasattr(variable, "has_default") and variable.has_default()


def written_arguments(generic: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without the defaults that Python filled in. They may name earlier variables, as in `V = list[K]`."""
    pairs = list(zip(getattr(generic, "__parameters__", ()), arguments, strict=False))
    while pairs and has_default(pairs[-1][0]) and pairs[-1][0].__default__ is pairs[-1][1]:
        pairs.pop()
    return arguments[: len(pairs)]


def names_for_function(function: Any) -> dict[str, Any]:
    """Its module's names and its type parameters. A method or a callable object also sees its class's."""
    names: dict[str, Any] = getattr(function, "__globals__", None) or getattr(
        inspect.getmodule(function), "__dict__", {}
    )
    owners = [function]
    if not inspect.isfunction(function):
        cls = type(getattr(function, "__self__", function))
        owners[:0] = *reversed(cls.__mro__), cls.__call__
    variables = type_parameters(*owners)
    return names | variables if variables else names


def hints_of_class(cls: type) -> dict[str, Any]:
    try:
        return get_type_hints(cls, include_extras=True)
    except NameError:
        # A class made inside a function may still name itself, and a TypedDict its bases' type parameters.
        names = type_parameters(*lineage(cls)) | {cls.__name__: cls}
        return get_type_hints(cls, localns=names, include_extras=True)


def bases_of(cls: type) -> list[tuple[type, tuple[Any, ...]]]:
    """Each base as it was written, with its type arguments. A TypedDict's are not among its `__bases__`."""
    written = vars(cls).get("__orig_bases__", cls.__bases__)
    bases = ((get_origin(base) or base, get_args(base)) for base in written)
    return [(base, arguments) for base, arguments in bases if isinstance(base, type)]


def lineage(cls: type) -> Iterator[type]:
    """The ancestors of `cls`, the farthest first, and then `cls`."""
    for base, _ in bases_of(cls):
        yield from lineage(base)
    yield cls


def declarer(cls: type, attribute: str) -> type:
    """The class in whose body a field was annotated, and whose type variables its hint speaks of."""
    # A TypedDict copies its bases' annotations, so there the farthest class that has it wrote it.
    candidates = lineage(cls) if issubclass(cls, dict) else cls.__mro__
    return next((each for each in candidates if attribute in _own_annotations(each)), cls)
