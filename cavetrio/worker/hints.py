"""Compiles type hints to shapes."""

from __future__ import annotations

import builtins
import collections
import sys
from collections import abc
from enum import Enum, Flag
from functools import partial
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from ..wire.objects import loaded_class
from .annotations import bases_of, declarer, has_default, lineage, type_parameters, written_arguments
from .constraints import Constrained, PydanticType, flatten, needs_pydantic
from .docstrings import as_description, docstrings_of, own_docstring
from .records import QUALIFIERS, Field, Layout, ReadByPydantic, Record, is_pydantic_model, layout_of
from .values import Array, Choice, Dictionary, Either, Named, Parsed, Scalar, Shape

ANYTHING = Shape()
_SIMPLE: dict[Any, Shape] = {kind: Scalar(kind) for kind in (str, int, float, bool, NoneType)}
_SIMPLE |= {None: _SIMPLE[NoneType], Any: ANYTHING, object: ANYTHING}
_ARRAYS: dict[Any, Any] = {
    **{kind: kind for kind in (list, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_DICTIONARIES: dict[Any, Any] = {
    **{kind: kind for kind in (dict, collections.OrderedDict, collections.Counter)},
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
    collections.defaultdict: partial(collections.defaultdict, None),
}
if sys.version_info >= (3, 15):
    _DICTIONARIES[builtins.frozendict] = builtins.frozendict
_FORMATS = (
    ("datetime", "datetime", "date-time", "a date and time such as 2030-01-31T09:30:00Z"),
    ("datetime", "date", "date", "a date such as 2030-01-31"),
    ("datetime", "time", "time", "a time such as 09:30:00"),
    ("datetime", "timedelta", "duration", "a duration such as PT90S"),
    ("uuid", "UUID", "uuid", "a UUID"),
)


class Compiler:
    """The compiler of one signature's hints to shapes. It raises TypeError for one that JSON cannot fill."""

    def __init__(self, namespace: dict[str, Any], output: bool = False) -> None:
        self.namespace = namespace
        self.output = output
        self.in_model = False
        self.variables: dict[Any, Shape] = {}
        self.named: dict[object, Named] = {}
        self.open_names: dict[str, Named | None] = {}

    def field(self, field: Field) -> Shape:
        shape = self.compile(field.hint)
        if field.default is None and NoneType not in shape.keeps:  # `limit: int = None`
            return Either([shape, _SIMPLE[None]])
        return shape

    def compile(self, hint: Any) -> Shape:
        if (hint is None or isinstance(hint, type)) and hint in _SIMPLE:
            return _SIMPLE[hint]
        if isinstance(hint, (str, ForwardRef)):
            return self._text(hint if isinstance(hint, str) else hint.__forward_arg__)
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if getattr(hint, "__unpacked__", False):  # it would pass for a tuple inside the tuple
            raise TypeError(f"{hint!r} has no JSON Schema that clients take; use a list or a plain tuple")
        if origin is Annotated:
            return self._annotated(hint, arguments[0], list(flatten(arguments[1:])))
        if origin is Union or origin is UnionType:
            return Either([self.compile(one) for one in arguments if one is not msgspec.UnsetType])
        if origin is Literal:
            return Choice(arguments)
        if isinstance(hint, TypeVar):
            if hint in self.variables:
                return self.variables[hint]
            if self.in_model and has_default(hint):  # inherited from a model that was given no arguments
                return self.compile(hint.__default__)  # type: ignore[attr-defined]
            return Either([self.compile(one) for one in hint.__constraints__ or [hint.__bound__ or Any]])
        if isinstance(origin, type):
            return self._class(origin, arguments, hint)
        if hasattr(hint, "__supertype__"):
            return self.compile(hint.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._named(origin, arguments, lambda: self.compile(origin.__value__))
        if getattr(origin, "_name", None) in QUALIFIERS:
            return self.compile(arguments[0] if arguments else Any)
        if getattr(origin, "_name", None) == "LiteralString":
            return _SIMPLE[str]
        raise TypeError(f"{hint!r} is not a type that JSON can fill")

    def _text(self, text: str) -> Shape:
        if text in self.open_names:  # an alias that refers to itself
            named = self.open_names[text] = self.open_names[text] or Named(text)
            return named
        try:
            hint = eval(text, self.namespace)  # the annotation is the function's own code
        except Exception as error:
            raise TypeError(
                f"the annotation {text!r} cannot be evaluated ({error}); "
                "define or import its names at the top of the module, outside `if TYPE_CHECKING`"
            ) from None
        self.open_names[text] = None
        shape = self.compile(hint)
        if recursive := self.open_names.pop(text):
            recursive.define(shape)
        return recursive or shape

    def _annotated(self, hint: Any, base: Any, metadata: list[Any]) -> Shape:
        foreign = [item for item in metadata if needs_pydantic(item)]
        wants_raw = any(item is ReadByPydantic for item in metadata) or any(
            hasattr(item, "__get_pydantic_core_schema__") and type(item).__name__ != "AfterValidator"
            for item in foreign
        )
        if wants_raw:
            return Constrained(self._pydantic_type(hint), metadata, enforce=False)
        shape = Constrained(self.compile(base), metadata, enforce=not self.in_model and not foreign)
        return self._pydantic_type(hint, shape) if foreign and not self.in_model else shape

    def _pydantic_type(self, hint: Any, checked: Shape | None = None) -> Shape:
        return PydanticType(hint, "serialization" if self.output else "validation", self.in_model, checked)

    def _class(self, cls: Any, arguments: tuple[Any, ...], hint: Any) -> Shape:
        if cls in _ARRAYS:
            return Array(_ARRAYS[cls], self.compile(arguments[0] if arguments else Any))
        if cls in _DICTIONARIES:
            keys, values = (*arguments, int)[:2] if arguments else (Any, Any)  # a Counter names only its keys
            return Dictionary(_DICTIONARIES[cls], self.compile(keys), self.compile(values))
        if cls is tuple:
            if arguments[-1:] == (...,) or not hasattr(hint, "__args__"):
                return Array(tuple, self.compile(arguments[0] if arguments else Any))
            return Array(tuple, [self.compile(one) for one in arguments], len(arguments))
        if issubclass(cls, Flag):
            return Parsed(f"{cls.__name__} flags", cls, {"type": "integer"}, [int])
        if issubclass(cls, Enum):
            return self._enum(cls)
        if shape := _from_text(cls):
            return shape
        if is_pydantic_model(cls):
            if self.output:
                return self._pydantic_type(cls)
            if cls.__pydantic_root_model__:
                return self._named(cls, (), lambda: self._root_model(cls))
        if layout := layout_of(cls):
            return self._named(cls, arguments, lambda: self._record(cls, layout))
        if self.in_model or hasattr(cls, "__get_pydantic_core_schema__"):
            return self._pydantic_type(hint)
        raise TypeError(
            f"{cls.__qualname__} is not a type that JSON can fill; "
            "use JSON types, a dataclass, a TypedDict, or an attrs, msgspec or pydantic model"
        )

    def _named(self, owner: Any, arguments: tuple[Any, ...], make: abc.Callable[[], Shape]) -> Named:
        """Compile a class or alias once, in its own module and with its own type variables."""
        shapes = [self.compile(one) for one in written_arguments(owner, arguments)]
        key = (owner, *shapes)
        if key not in self.named:
            named = self.named[key] = Named(owner.__name__, as_description(own_docstring(owner)))
            outer = self.namespace, self.variables, self.in_model, self.open_names
            self._enter(owner, shapes)
            self.open_names = {}
            if isinstance(owner, type):
                self.in_model = is_pydantic_model(owner) or hasattr(owner, "__pydantic_validator__")
            named.define(make())
            self.namespace, self.variables, self.in_model, self.open_names = outer
        return self.named[key]

    def _enter(self, owner: Any, shapes: list[Shape]) -> None:
        """Read hints as in the body of `owner[shapes]`. A variable that is left out takes its default."""
        self.namespace = getattr(sys.modules.get(owner.__module__), "__dict__", self.namespace)
        if own := type_parameters(owner):
            self.namespace = self.namespace | own
        variables = getattr(owner, "__parameters__", ())
        self.variables = dict(zip(variables, shapes, strict=False))
        for variable in variables[len(shapes) :]:
            if has_default(variable):
                self.variables[variable] = self.compile(variable.__default__)

    def _enter_ancestor(self, cls: type, ancestor: type) -> None:
        """Read hints as in an ancestor's body: in `class Counts(Page[int])`, Page's `T` is `int`."""
        while cls is not ancestor:
            cls, arguments = next(each for each in bases_of(cls) if ancestor in lineage(each[0]))
            self._enter(cls, [self.compile(one) for one in written_arguments(cls, arguments)])

    def _enum(self, cls: type[Enum]) -> Shape:
        if not own_docstring(cls):
            return Choice(cls)
        named = self._named(cls, (), lambda: Choice(cls))  # so that a parameter can have a description too
        named.expected = named.target.expected
        return named

    def _root_model(self, cls: Any) -> Shape:
        return PydanticType(cls, "validation", False, self.compile(cls.model_fields["root"].annotation))

    def unpacked(self, hint: Any) -> Record:
        """The fields of `**options: Unpack[hint]`."""
        shape = self.compile(hint)
        if not isinstance(record := getattr(shape, "target", None), Record):
            raise TypeError(f"Unpack takes a TypedDict, not {hint!r}")
        return record

    def _record(self, cls: Any, layout: Layout) -> Shape:
        shapes = []
        own = self.namespace, self.variables
        for field in layout.fields:
            try:
                if not is_pydantic_model(cls):  # which has put its bases' type arguments into its fields
                    self._enter_ancestor(cls, declarer(cls, field.attribute))
                shapes.append(self.field(field))
            except TypeError as error:
                raise TypeError(f"{cls.__name__}.{field.key}: {error}") from None
            self.namespace, self.variables = own
        if not layout.as_array:
            # A result may be a subclass with more fields, so only parameters are closed.
            hint = Any if self.output and layout.extra is None else layout.extra
            return Record(layout, shapes, None if hint is None else self.compile(hint), docstrings_of(cls))
        names = [field.name for field in layout.fields]
        least = sum(field.required for field in layout.fields)
        return Array(lambda items: layout.build(dict(zip(names, items, strict=False))), shapes, least)


def _from_text(cls: Any) -> Shape | None:
    """The shape of a class whose values travel as strings."""
    parse = partial(msgspec.convert, type=cls)
    if cls is bytes or cls is bytearray:
        return Parsed("base64 text", parse, {"type": "string", "contentEncoding": "base64"})
    for module, name, format_name, expected in _FORMATS:
        if cls is loaded_class(module, name):
            return Parsed(expected, parse, {"type": "string", "format": format_name})
    if cls is loaded_class("decimal", "Decimal"):
        schema = {"type": ["string", "number"]}
        return Parsed("a decimal number", lambda value: cls(str(value)), schema, [str, int, float])
    if issubclass(cls, PathLike):
        from pathlib import Path

        return Parsed("a path", Path if cls is PathLike else cls, {"type": "string"})
    if cls.__module__ == "ipaddress":
        return Parsed(f"an {cls.__name__}", cls, {"type": "string"})
    return None
