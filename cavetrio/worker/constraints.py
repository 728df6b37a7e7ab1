"""What `Annotated` adds to a hint: descriptions, bounds, lengths, patterns, and pydantic's own types."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import msgspec

from ..wire.codec import encode
from ..wire.objects import loaded_class
from .values import Definitions, InvalidParameters, Schema, Shape, Tried, as_strict_json, construct


def _is_multiple(value: Any, step: Any) -> bool:
    from fractions import Fraction

    return Fraction(str(value)) % Fraction(str(step)) == 0  # as written, so that 0.3 is a multiple of 0.1


# By the attribute that msgspec, pydantic and annotated-types all use: the test, its wording, its keyword.
_RULES: dict[str, tuple[Callable[[Any, Any], object], str, str]] = {
    "gt": (operator.gt, "be greater than", "exclusiveMinimum"),
    "ge": (operator.ge, "be at least", "minimum"),
    "lt": (operator.lt, "be less than", "exclusiveMaximum"),
    "le": (operator.le, "be at most", "maximum"),
    "multiple_of": (_is_multiple, "be a multiple of", "multipleOf"),
    "min_length": (lambda value, least: len(value) >= least, "have a length of at least", "min"),
    "max_length": (lambda value, most: len(value) <= most, "have a length of at most", "max"),
    "pattern": (lambda value, pattern: re.search(pattern, value), "match", "pattern"),
    "tz": (lambda value, aware: (value.tzinfo is not None) == aware, "have a time zone:", ""),
    "func": (lambda value, predicate: predicate(value), "satisfy", ""),
}
_LENGTH_KEYWORDS = {str: "Length", list: "Items", dict: "Properties"}


def flatten(metadata: Iterable[Any]) -> Iterator[Any]:
    for item in metadata:
        if isinstance(item, loaded_class("pydantic.fields", "FieldInfo")):
            yield from flatten(item.metadata)
            yield item
        elif getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from flatten(item)
        else:
            yield item


def needs_pydantic(item: Any) -> bool:
    """Whether this metadata does something that `Constrained` does not."""
    if hasattr(item, "__get_pydantic_core_schema__"):
        return True
    if type(item).__name__ not in ("_PydanticGeneralMetadata", "AllowInfNan"):
        return False
    return any(value is not None and name != "pattern" for name, value in vars(item).items())


class Constrained(Shape):
    """A shape with the description, bounds, lengths or pattern that `Annotated` adds to it."""

    def __init__(self, inner: Shape, metadata: list[Any], enforce: bool) -> None:
        self.inner = inner
        self.enforce = enforce
        self.limits: list[tuple[str, Any]] = []
        self.notes: Schema = {}
        for item in metadata:
            if isinstance(item, str):
                self.notes["description"] = item
            elif hasattr(item, "documentation"):
                self.notes["description"] = item.documentation
            elif type(item).__module__.startswith(("msgspec", "pydantic", "annotated_types")):
                self._read(item)
        self.expected = inner.expected
        self.takes = inner.takes
        self.keeps = inner.keeps & {type(None)} if self.limits and enforce else inner.keeps

    def _read(self, item: Any) -> None:
        for name in _RULES:
            limit = getattr(item, name, None)
            foreign = (name == "func" and needs_pydantic(item)) or (name == "tz" and type(limit) is not bool)
            if limit is not None and not foreign:
                self.limits.append((name, limit))
        for name in ("title", "description", "examples"):
            if note := getattr(item, name, None):
                self.notes |= as_strict_json(name, note)
        if isinstance(item, msgspec.Meta):
            self.notes |= item.extra_json_schema or {}

    def convert(self, value: Any, tried: Tried) -> Any:
        result = self.inner.convert(value, tried)
        if result is not None and self.enforce:
            for name, limit in self.limits:
                test, wording, _ = _RULES[name]
                try:
                    holds = test(result, limit)
                except (TypeError, ValueError, ArithmeticError, AttributeError):
                    holds = False
                if not holds:
                    raise InvalidParameters(f"must {wording} {getattr(limit, '__name__', limit)}")
        return result

    def schema(self, definitions: Definitions) -> Schema:
        schema = self.inner.schema(definitions)
        for name, limit in self.limits:
            keyword = _RULES[name][2]
            if keyword in ("min", "max"):
                if "contentEncoding" not in schema:  # the limit counts bytes, not base64 characters
                    kinds = [kind for kind in _LENGTH_KEYWORDS if kind in self.takes]
                    schema |= {keyword + _LENGTH_KEYWORDS[kind]: limit for kind in kinds}
            elif keyword == "pattern":
                schema[keyword] = getattr(limit, "pattern", limit)
            elif keyword and isinstance(limit, (int, float)):
                schema |= as_strict_json(keyword, limit)
        return schema | self.notes


class PydanticType(Shape):
    """A hint that only pydantic understands. Inside a model, the model does the checking."""

    keeps = frozenset()

    def __init__(self, hint: Any, mode: str, in_model: bool, checked: Shape | None = None) -> None:
        self.hint = hint
        self.mode = mode
        self.in_model = in_model
        self.checked = checked  # converts the value first, if pydantic has only to look at the result
        self.expected = checked.expected if checked else getattr(hint, "__name__", "value")

    @cached_property
    def adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self.hint)

    def convert(self, value: Any, tried: Tried) -> Any:
        if self.checked:
            return construct(self.adapter.validate_python, self.checked.convert(value, tried))
        if self.in_model:
            return value
        return construct(lambda text: self.adapter.validate_json(text, strict=True), encode(value))

    def schema(self, definitions: Definitions) -> Schema:
        if self.checked:
            return self.checked.schema(definitions)
        prefix = f"p{len(definitions.schemas)}_" if definitions.schemas else ""
        schema: Schema = self.adapter.json_schema(mode=self.mode, ref_template=f"#/$defs/{prefix}{{model}}")
        definitions.schemas |= {prefix + name: body for name, body in schema.pop("$defs", {}).items()}
        return schema
