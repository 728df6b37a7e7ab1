"""A tool's return hint as MCP's `outputSchema`, and whether a result keeps to it. No I/O."""

from __future__ import annotations

import time
from typing import Any

_PATIENCE = 0.02  # seconds of CPU
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def as_object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Most versions of the protocol want an object."""
    if schema.get("type") == "object":
        return schema
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"result": inner}, "required": ["result"], **definitions}


def as_object(value: Any, schema: dict[str, Any]) -> Any:
    """The value as `as_object_schema` describes it."""
    return value if schema.get("type") == "object" else {"result": value}


def has_other_shape(value: Any, root: dict[str, Any]) -> bool:
    """Whether its types, keys or choices are sure to differ. A client would then throw the result away.

    The schema is a worker's word, and with one a full validator could be kept busy for ever.
    """
    deadline = time.thread_time() + _PATIENCE

    def differs(value: Any, schema: Any) -> bool:
        if time.thread_time() > deadline:
            raise TimeoutError
        if isinstance(schema, bool):
            return not schema
        if "$ref" in schema and differs(value, root["$defs"][schema["$ref"].removeprefix("#/$defs/")]):
            return True
        if "type" in schema and _types_of(value).isdisjoint(_as_list(schema["type"])):
            return True
        if value not in schema.get("enum", [value]) or value != schema.get("const", value):
            return True
        if all(differs(value, option) for option in schema.get("anyOf") or schema.get("oneOf") or [True]):
            return True
        if isinstance(value, list):
            first, rest = schema.get("prefixItems", []), schema.get("items", True)
            return any(differs(each, first[n] if n < len(first) else rest) for n, each in enumerate(value))
        if isinstance(value, dict):
            named = schema.get("properties", {})
            rest = "patternProperties" in schema or schema.get("additionalProperties", True)
            is_lacking = any(key not in value for key in schema.get("required", ()))
            return is_lacking or any(differs(each, named.get(key, rest)) for key, each in value.items())
        return False

    try:
        return differs(value, root)
    except Exception:  # the time ran out, or it is no schema
        return False


def _types_of(value: Any) -> set[str]:
    return _TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]


def _as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
