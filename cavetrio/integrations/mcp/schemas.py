"""A tool's return hint as MCP's `outputSchema`, and whether a result keeps to it. No I/O."""

from __future__ import annotations

import json
import time
from copy import deepcopy
from typing import Any

from ...worker.schemas import subschemas

_TIME_LIMIT = 0.02  # seconds of CPU
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_CHECKED = {
    "$defs",
    "$ref",
    "type",
    "enum",
    "const",
    "anyOf",
    "prefixItems",
    "items",
    "minItems",
    "maxItems",
    "properties",
    "required",
    "additionalProperties",
}
_REMARKS = {"title", "description", "default", "examples", "readOnly", "deprecated", "contentEncoding"}


def only_checked(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema`, demanding only what `has_other_shape` checks. The rest is moved into descriptions.

    A client throws away a result that breaks any keyword. To the TypeScript one, a naive datetime is no
    `date-time` and -1.5 seconds no `duration`, and a pattern in Python's syntax fails the list of tools.
    """
    schema = deepcopy(schema)
    for part in subschemas(schema):
        if "oneOf" in part:
            part.setdefault("anyOf", part.pop("oneOf"))
        if "patternProperties" in part:
            part.pop("additionalProperties", None)
        if moved := {key: part.pop(key) for key in list(part) if key not in _CHECKED and key not in _REMARKS}:
            remark = ", ".join(
                f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in moved.items()
            )
            part["description"] = f"{part.get('description', '')} ({remark})".lstrip()
    return schema


def as_object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Wrap a schema in an object with one `result`, unless it is one. Most versions of MCP need that."""
    if schema.get("type") == "object":
        return schema
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"result": inner}, "required": ["result"], **definitions}


def as_object(value: Any, schema: dict[str, Any]) -> Any:
    """The value as `as_object_schema` describes it."""
    return value if schema.get("type") == "object" else {"result": value}


def has_other_shape(value: Any, root: dict[str, Any]) -> bool:
    """Whether a value is sure to break the schema's types, lengths, keys or choices.

    A client would throw such a value away. The schema comes from a worker, and could keep a full validator
    busy for ever.
    """
    deadline = time.thread_time() + _TIME_LIMIT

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
            if not schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value)):
                return True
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
