"""Whole JSON Schemas, in a form that models' providers and MCP clients take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .values import Definitions, Schema, Shape

_BY_NAME = ("properties", "patternProperties", "$defs")
_ONE_OR_A_LIST = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf")


def schema_of(shape: Shape) -> Schema:
    definitions = Definitions()
    schema = shape.schema(definitions)
    if list(schema) == ["$ref"]:  # clients look for "type" at the top
        name = schema["$ref"].rpartition("/")[2]
        recursive = repr(schema["$ref"]) in repr(definitions.schemas)
        schema = dict(definitions.schemas[name]) if recursive else definitions.schemas.pop(name)
    if definitions.schemas:
        schema = schema | {"$defs": definitions.schemas}
    for part in list(subschemas(schema)):
        _give_items(part)
    return schema


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema`, then every schema inside it. One may be changed before the next is taken."""
    if isinstance(schema, dict):
        yield schema
        for keyword in (*_BY_NAME, *_ONE_OR_A_LIST):
            inner = schema.get(keyword)
            if keyword in _BY_NAME and isinstance(inner, dict):
                inner = list(inner.values())
            for each in inner if isinstance(inner, list) else [inner]:
                yield from subschemas(each)


def _give_items(schema: Schema) -> None:
    """Give an array's schema `items`, without which VS Code and OpenAI refuse it.

    Draft 7 has no `prefixItems` and holds every place of a tuple to `items`, so that must allow them all.
    """
    kinds = schema.get("type")
    if "items" in schema or "array" not in (kinds if isinstance(kinds, list) else [kinds]):
        return
    places = schema.get("prefixItems", [])
    different = [place for number, place in enumerate(places) if place not in places[:number]]
    if not places or schema.get("maxItems") != len(places):
        schema["items"] = {}
    elif len(different) == 1:
        schema["items"] = schema.pop("prefixItems")[0]
    else:
        schema["items"] = {"anyOf": different}
