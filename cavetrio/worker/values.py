"""Shapes: each checks and converts decoded JSON for one kind of type hint, and gives its JSON Schema."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import msgspec

from ..wire.codec import Malformed, Unsendable, decode, encode, place

Schema = dict[str, Any]
Tried = dict[tuple[int, int], Any]  # what each union made of each value, during one conversion

JSON_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
NO_DEFAULT: Any = object()


class InvalidParameters(ValueError):
    """Parameters that do not fit the hints. `path` holds the keys and indexes that lead to the fault."""

    def __init__(self, problem: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(f"{place(path)}: {problem}" if path else problem)
        self.problem = problem
        self.path = path

    def beneath(self, step: str | int) -> InvalidParameters:
        return InvalidParameters(self.problem, (step, *self.path))


def mismatch(expected: str, value: object) -> InvalidParameters:
    found = JSON_NAMES.get(type(value), type(value).__name__)
    if type(value) in (str, int, float, bool):
        text = repr(value[:61] if isinstance(value, str) else value)
        found += f" {text:.60}{'...' * (len(text) > 60)}"
    return InvalidParameters(f"expected {expected}, got {found}")


def as_strict_json(key: str, value: object) -> Schema:
    """`{key: value}` for a schema, or nothing if strict JSON cannot hold the value."""
    try:
        return {key: msgspec.json.decode(encode(value))}
    except (Unsendable, msgspec.DecodeError):
        return {}


class Definitions:
    """The `$defs` of one schema."""

    def __init__(self) -> None:
        self.names: dict[Shape, str] = {}
        self.schemas: dict[str, Schema] = {}

    def reserve(self, name: str) -> str:
        name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name)
        while name in self.schemas:
            name += "_"
        self.schemas[name] = {}
        return name


class Shape:
    """The base class of shapes, which accepts any value. The subclasses accept less."""

    expected = "anything"
    takes: frozenset[type] = frozenset(JSON_NAMES)  # the JSON types that may fit
    keeps: frozenset[type] = frozenset(JSON_NAMES)  # those that always fit, and need no converting

    def convert(self, value: Any, tried: Tried) -> Any:
        return value

    def keeps_all(self, values: Collection[Any]) -> bool:
        """Whether each fits as it is. For many values this is much quicker than converting them."""
        return self.keeps.issuperset(map(type, values))

    def schema(self, definitions: Definitions) -> Schema:
        return {}


class Scalar(Shape):
    """The shape of a value that JSON has a plain type for, such as a string or a number."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.expected = JSON_NAMES[kind]
        self.keeps = frozenset({kind})
        self.takes = frozenset({int, float}) if kind in (int, float) else self.keeps

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) is self.kind:
            return value
        # JSON has one kind of number: 3 and 3.0 stand for each other while no digit can have been lost.
        if type(value) in self.takes:
            limit = 2**53 if self.kind is int else 1e308
            if abs(value) < limit and self.kind(value) == value:
                return self.kind(value)
            if self.kind is float:
                raise mismatch("a number that a float holds exactly", value)
        raise mismatch(self.expected, value)

    def schema(self, definitions: Definitions) -> Schema:
        return {"type": self.expected}


class Parsed(Shape):
    """A value that `parse` makes from JSON, such as a date from text."""

    keeps = frozenset()

    def __init__(
        self, expected: str, parse: Callable[[Any], Any], schema: Schema, takes: Iterable[type] = (str,)
    ) -> None:
        self.expected = expected
        self.parse = parse
        self.fixed_schema = schema
        self.takes = frozenset(takes)

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) in self.takes:
            try:
                return self.parse(value)
            except (ValueError, ArithmeticError):
                pass
        raise mismatch(self.expected, value)

    def schema(self, definitions: Definitions) -> Schema:
        return dict(self.fixed_schema)


class Choice(Shape):
    """A Literal or an enum."""

    keeps = frozenset()

    def __init__(self, members: Iterable[object]) -> None:
        self.members = [(decode(encode(member)), member) for member in members]
        self.takes = frozenset(type(sent) for sent, _ in self.members)
        self.by_text = {sent: member for sent, member in self.members if type(sent) is str}
        self.expected = "one of " + ", ".join(encode(sent).decode() for sent, _ in self.members[:30])
        self.expected += ", ..." * (len(self.members) > 30)
        if self.takes & {int, float}:
            self.takes |= {int, float}

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) is str and value in self.by_text:
            return self.by_text[value]
        for sent, member in self.members:
            if sent == value and (type(sent) is bool) == (type(value) is bool):
                return member
        raise mismatch(self.expected, value)

    def schema(self, definitions: Definitions) -> Schema:
        kinds = {JSON_NAMES[type(sent)] for sent, _ in self.members}
        choices = as_strict_json("enum", [sent for sent, _ in self.members])
        return {"type": kinds.pop(), **choices} if len(kinds) == 1 else choices


class Array(Shape):
    """A list, set or tuple: of any length with one shape for its items, or with a shape for each place."""

    expected = "array"
    takes = frozenset({list})
    keeps = frozenset()

    def __init__(self, build: Callable[[list[Any]], Any], items: Shape | list[Shape], least: int = 0) -> None:
        self.build = build
        self.items = items
        self.least = least

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) is not list:
            raise mismatch(self.expected, value)
        items = self.items
        if isinstance(items, list) and not self.least <= len(value) <= len(items):
            count = len(items) if self.least == len(items) else f"{self.least} to {len(items)}"
            raise InvalidParameters(f"expected {count} items, got {len(value)}")
        if isinstance(items, list) or not items.keeps_all(value):
            given, value = value, []
            try:
                for index, item in enumerate(given):
                    value.append((items[index] if isinstance(items, list) else items).convert(item, tried))
            except InvalidParameters as error:
                raise error.beneath(len(value)) from None
        if self.build is list:
            return value
        result = construct(self.build, value)
        if self.build in (set, frozenset) and len(result) != len(value):
            raise InvalidParameters("expected items that all differ")
        return result

    def keeps_all(self, values: Collection[Any]) -> bool:
        if self.build is not list or isinstance(self.items, list) or not _are_all(list, values):
            return False
        return self.items.keeps_all(list(chain.from_iterable(values)))

    def schema(self, definitions: Definitions) -> Schema:
        schema: Schema = {"type": "array"}
        if isinstance(self.items, list):
            places = [item.schema(definitions) for item in self.items]
            schema |= {"prefixItems": places} if places else {}
            return schema | {"minItems": self.least, "maxItems": len(places)}
        schema["items"] = self.items.schema(definitions)
        return schema | {"uniqueItems": True} if self.build in (set, frozenset) else schema


class Dictionary(Shape):
    """The shape of a mapping, with one shape for its keys and one for its values."""

    expected = "object"
    takes = frozenset({dict})
    keeps = frozenset()

    def __init__(self, build: Callable[[dict[Any, Any]], Any], keys: Shape, values: Shape) -> None:
        self.build = build
        self.keys = keys
        self.values = values

    def convert(self, value: Any, tried: Tried) -> Any:
        if type(value) is not dict:
            raise mismatch(self.expected, value)
        if str in self.keys.keeps and self.values.keeps_all(value.values()):
            return self.build(value)
        result = {}
        for text, item in value.items():
            try:
                key = self._key(text, tried)
                if key in result:
                    raise InvalidParameters("repeats another key")
                result[key] = self.values.convert(item, tried)
            except InvalidParameters as error:
                raise error.beneath(text) from None
        return self.build(result)

    def keeps_all(self, values: Collection[Any]) -> bool:
        if self.build is not dict or str not in self.keys.keeps or not _are_all(dict, values):
            return False
        return self.values.keeps_all(list(chain.from_iterable(map(dict.values, values))))

    def _key(self, text: str, tried: Tried) -> Any:
        try:
            return self.keys.convert(text, tried)
        except InvalidParameters as error:
            # JSON keys are always text, so a number, a boolean or null arrives spelt out.
            try:
                spelt = decode(text.encode(errors="replace"))
                if not isinstance(spelt, (str, list, dict)):
                    return self.keys.convert(spelt, tried)
            except (Malformed, InvalidParameters):
                pass
            raise InvalidParameters(f"bad key: {error.problem}") from None

    def schema(self, definitions: Definitions) -> Schema:
        schema: Schema = {"type": "object", "additionalProperties": self.values.schema(definitions) or True}
        keys = self.keys.schema(definitions)
        if keys == {"type": "integer"}:
            schema["propertyNames"] = {"pattern": "^-?(0|[1-9][0-9]*)$"}
        elif self.keys.takes == {str} and keys != {"type": "string"}:
            schema["propertyNames"] = keys
        return schema


class Either(Shape):
    """A union. A member that takes the value as it is wins; otherwise the first that fits."""

    def __init__(self, members: list[Shape]) -> None:
        self.members = members
        self.expected = " or ".join(dict.fromkeys(member.expected for member in members))
        self.takes = frozenset().union(*(member.takes for member in members))
        self.keeps = frozenset().union(*(member.keeps for member in members))

    def convert(self, value: Any, tried: Tried) -> Any:
        kind = type(value)
        if kind in self.keeps:
            return value
        candidates = [member for member in self.members if kind in member.takes]
        if len(candidates) == 1:
            return candidates[0].convert(value, tried)
        if kind is not list and kind is not dict:
            outcome = self._first_fit(candidates, value, tried)
        elif (key := (id(self), id(value))) in tried:  # or recursive unions would take exponential time
            outcome = tried[key]
        else:
            outcome = tried[key] = self._first_fit(candidates, value, tried)
        if isinstance(outcome, InvalidParameters):
            raise outcome
        return outcome

    def _first_fit(self, candidates: list[Shape], value: Any, tried: Tried) -> Any:
        errors = []
        for member in candidates:
            try:
                return member.convert(value, tried)
            except InvalidParameters as error:
                errors.append(error)
        if not errors or not isinstance(value, (list, dict)):
            return mismatch(self.expected, value)
        deepest = max(errors, key=lambda error: len(error.path))
        if len(deepest.path) > 1 or all(str(error) == str(deepest) for error in errors):
            return deepest
        reasons = (
            f"as {one.expected}, {error!s:.200}" for one, error in zip(candidates, errors, strict=True)
        )
        return InvalidParameters("fits no member of the union: " + "; ".join(reasons))

    def schema(self, definitions: Definitions) -> Schema:
        return {"anyOf": [member.schema(definitions) for member in self.members]}


class Named(Shape):
    """A class or alias. It goes into `$defs`, so it may refer to itself before `define` is called."""

    keeps = frozenset()
    target: Shape

    def __init__(self, name: str, description: str = "") -> None:
        self.name = self.expected = name
        self.description = description

    def define(self, target: Shape) -> None:
        self.target = target
        self.takes = target.takes
        self.keeps = target.keeps

    def convert(self, value: Any, tried: Tried) -> Any:
        return self.target.convert(value, tried)

    def schema(self, definitions: Definitions) -> Schema:
        if self not in definitions.names:
            name = definitions.names[self] = definitions.reserve(self.name)
            described = {"description": self.description} if self.description else {}
            definitions.schemas[name] = described | self.target.schema(definitions)
        return {"$ref": f"#/$defs/{definitions.names[self]}"}


def _are_all(kind: type, values: Collection[Any]) -> bool:
    return {kind}.issuperset(map(type, values))


def construct(build: Callable[[Any], Any], argument: Any) -> Any:
    """Call a constructor, whose own validators may refuse the value."""
    try:
        return build(argument)
    except InvalidParameters:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
            first = error.errors()[0]
            raise InvalidParameters(first["msg"], tuple(first["loc"])) from None
        raise InvalidParameters(f"{error.args[0] if error.args else type(error).__name__!s:.500}") from None
