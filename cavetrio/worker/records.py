"""Objects with named fields: a function's parameters, dataclasses, TypedDicts and the model libraries."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    get_args,
    get_origin,
)

import msgspec

from ..wire.codec import decode, encode
from ..wire.objects import loaded_class
from .annotations import hints_of_class, lineage
from .docstrings import parameter_notes
from .values import (
    NO_DEFAULT,
    Definitions,
    InvalidParameters,
    Schema,
    Shape,
    Tried,
    as_strict_json,
    construct,
    mismatch,
)

QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class Field(NamedTuple):
    """One parameter or attribute of a record, before its hint is compiled."""

    key: str  # in JSON
    name: str  # for the constructor
    hint: Any
    required: bool
    default: Any = NO_DEFAULT
    declared_as: str = ""  # in the class's body, if the constructor takes it under an alias

    @property
    def attribute(self) -> str:
        return self.declared_as or self.name


class Layout(NamedTuple):
    """The fields that a class declares, before their hints are compiled."""

    fields: list[Field]
    build: Callable[[dict[str, Any]], Any]
    derived: tuple[tuple[str, str], ...] = ()  # key and attribute of fields that the class works out itself
    extra: Any = None  # the hint of unknown fields, if it takes any
    as_array: bool = False


class Record(Shape):
    """The shape of a JSON object with named fields."""

    expected = "object"
    takes = frozenset({dict})
    keeps = frozenset()

    def __init__(
        self,
        layout: Layout,
        shapes: list[Shape],
        extra: Shape | None,
        docstrings: Sequence[object],
        noun: str = "field",
    ) -> None:
        self.fields = {field.key: (field, shape) for field, shape in zip(layout.fields, shapes, strict=True)}
        self.required = [field.key for field in layout.fields if field.required]
        self.build = layout.build
        self.derived = dict(layout.derived)
        self.extra = extra
        self.docstrings = docstrings
        self.noun = noun

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) is not dict:
            raise mismatch(self.expected, value)
        arguments = {}
        for key, item in value.items():
            if key in self.fields:
                field, shape = self.fields[key]
                name = field.name
            elif key in self.derived:
                continue
            elif self.extra is not None:
                name, shape = key, self.extra
            else:
                raise self._unknown(key, value)
            try:
                arguments[name] = item if type(item) in shape.keeps else shape.convert(item, tried)
            except InvalidParameters as error:
                raise error.beneath(key) from None
        for key in self.required:
            if key not in value:
                raise InvalidParameters(f"missing required {self.noun}", (key,))
        result = construct(self.build, arguments)
        for key, attribute in self.derived.items():
            if key in value and encode(value[key]) != encode(decode(encode(getattr(result, attribute)))):
                raise InvalidParameters("is worked out by its class, and cannot be set", (key,))
        return result

    def _unknown(self, key: str, given: dict[str, Any]) -> InvalidParameters:
        from difflib import get_close_matches

        unused = [name for name in self.fields if name not in given]
        if nearest := get_close_matches(str(key)[:100].lower(), unused, n=1):
            advice = f"did you mean {nearest[0]!r}?"
        else:
            advice = f"expected {', '.join(self.fields) or 'none'}"
        return InvalidParameters(f"unknown {self.noun}; {advice}", (key,))

    def schema(self, definitions: Definitions) -> Schema:
        properties: Schema = {}
        notes = parameter_notes(self.docstrings)
        for key, (field, shape) in self.fields.items():
            properties[key] = shape.schema(definitions)
            if note := notes.get(field.attribute) or notes.get(key):
                properties[key].setdefault("description", note)
            if field.default is not NO_DEFAULT:
                properties[key] |= as_strict_json("default", field.default)
        properties |= {key: {"readOnly": True} for key in self.derived}
        extra = self.extra is not None and (self.extra.schema(definitions) or True)
        required = {"required": list(self.required)} if self.required else {}
        return {"type": "object", "properties": properties, **required, "additionalProperties": extra}


def is_pydantic_model(cls: type) -> bool:
    return issubclass(cls, loaded_class("pydantic.main", "BaseModel"))


def layout_of(cls: Any) -> Layout | None:
    """The fields of `cls`, or None if it is not a kind of class that declares any."""
    if is_pydantic_model(cls):
        return _pydantic(cls)
    if hasattr(cls, "__dataclass_fields__"):
        return _dataclass(cls)
    if hasattr(cls, "__attrs_attrs__"):
        return _attrs(cls)
    if issubclass(cls, msgspec.Struct):
        return _struct(cls)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return _typed_dict(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple(cls)
    return None


def declared(key: str, name: str, hint: Any, default: Any, has_factory: bool = False) -> Field:
    """A field whose default may be written as pydantic's `Field(...)`."""
    if isinstance(default, loaded_class("pydantic.fields", "FieldInfo")):
        shown = NO_DEFAULT if default.is_required() or default.default_factory else default.default
        return Field(key, name, Annotated[hint, default], default.is_required(), shown)
    return Field(key, name, hint, default is NO_DEFAULT and not has_factory, default)


def _dataclass(cls: Any) -> Layout:
    dataclasses = sys.modules["dataclasses"]
    hints, stored = hints_of_class(cls), dataclasses.fields(cls)
    fields = []
    for name, field in cls.__dataclass_fields__.items():
        hint = hints[name]
        if field.init and (field in stored or isinstance(hint, dataclasses.InitVar)):
            default = NO_DEFAULT if field.default is dataclasses.MISSING else field.default
            has_factory = field.default_factory is not dataclasses.MISSING
            fields.append(declared(name, name, hint if field in stored else hint.type, default, has_factory))
    derived = tuple((field.name, field.name) for field in stored if not field.init)
    return Layout(fields, lambda arguments: cls(**arguments), derived)


def _attrs(cls: Any) -> Layout:
    attr, hints = sys.modules["attr"], hints_of_class(cls)
    fields = []
    for field in cls.__attrs_attrs__:
        if field.init:
            has_factory = isinstance(field.default, attr.Factory)
            default = NO_DEFAULT if has_factory or field.default is attr.NOTHING else field.default
            hint = hints.get(field.name, field.type or Any)
            aliased = declared(field.alias, field.alias, hint, default, has_factory)
            fields.append(aliased._replace(declared_as=field.name))
    derived = tuple((field.alias, field.name) for field in cls.__attrs_attrs__ if not field.init)
    return Layout(fields, lambda arguments: cls(**arguments), derived)


def _struct(cls: Any) -> Layout:
    config = cls.__struct_config__
    fields = [] if config.tag is None else [Field(config.tag_field, "", Literal[config.tag], True)]
    for field in msgspec.structs.fields(cls):
        default = NO_DEFAULT if field.default is msgspec.NODEFAULT else field.default
        fields.append(Field(field.encode_name, field.name, field.type, field.required, default))

    def build(arguments: dict[str, Any]) -> Any:
        arguments.pop("", None)  # the tag
        return cls(**arguments)

    return Layout(fields, build, as_array=config.array_like)


def _typed_dict(cls: Any) -> Layout:
    fields = []
    for name, hint in hints_of_class(cls).items():
        # `__required_keys__` cannot see these two markers inside string annotations.
        markers = set(_qualifiers(hint))
        required = "Required" in markers or ("NotRequired" not in markers and name in cls.__required_keys__)
        fields.append(Field(name, name, hint, required))
    for base in reversed(list(lineage(cls))):
        if getattr(base, "__closed__", None):
            break
        extra = getattr(base, "__extra_items__", None)
        if extra is not None and not repr(extra).endswith(("NoExtraItems", "Never")):
            return Layout(fields, dict, extra=extra)
    return Layout(fields, dict)


def _qualifiers(hint: Any) -> Iterator[str]:
    """The names of a hint's qualifiers, which nest in any order, also with `Annotated`."""
    while (origin := get_origin(hint)) is Annotated or getattr(origin, "_name", None) in QUALIFIERS:
        yield getattr(origin, "_name", "")
        hint = get_args(hint)[0]


def _named_tuple(cls: Any) -> Layout:
    hints = hints_of_class(cls)
    fields = [
        Field(name, name, hints.get(name, Any), name not in cls._field_defaults) for name in cls._fields
    ]
    return Layout(fields, lambda arguments: cls(**arguments), as_array=True)


class ReadByPydantic:
    """A marker for a field whose validator wants the value as it was sent."""


def _pydantic(cls: Any) -> Layout:
    cls.model_rebuild()
    decorators = cls.__pydantic_decorators__
    raw = {
        name
        for validator in decorators.field_validators.values()
        if validator.info.mode != "after"
        for name in validator.info.fields
    }
    if any(validator.info.mode != "after" for validator in decorators.model_validators.values()):
        raw.add("*")
    fields = []
    for name, info in cls.model_fields.items():
        key = info.validation_alias if isinstance(info.validation_alias, str) else info.alias or name
        if choices := getattr(info.validation_alias, "choices", None):
            key = next((choice for choice in choices if isinstance(choice, str)), key)
        field = declared(key, key, info.annotation, info)._replace(declared_as=name)
        if raw & {name, "*"}:
            field = field._replace(hint=Annotated[field.hint, ReadByPydantic])
        fields.append(field)
    derived = tuple((info.alias or name, name) for name, info in cls.model_computed_fields.items())
    # Every value has been checked and converted by then, or is text that only pydantic can read.
    return Layout(
        fields,
        lambda arguments: cls.model_validate(arguments, strict=False),
        derived,
        extra=Any if cls.model_config.get("extra") == "allow" else None,
    )
