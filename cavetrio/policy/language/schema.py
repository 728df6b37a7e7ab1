"""The JSON Schema of a policy, for editors. It checks shapes; `policy check` also checks meaning."""

from __future__ import annotations

from typing import Any

from ..installed.toolchains import TOOLCHAINS
from .keys import KEYS, TOP_LEVEL_ONLY, Key
from .loader import PRESETS
from .values import BYTES, ISOLATION_LEVELS, MAX_COUNT, SECONDS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string", "minLength": 1}
_BOOLEAN: Schema = {"type": "boolean"}
_NAMES: Schema = {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}


def _table(properties: dict[str, Schema], *required: str) -> Schema:
    # A key with nothing under it reads as null, and says nothing.
    shape: Schema = (
        {"type": "object", "required": list(required)} if required else {"type": ["object", "null"]}
    )
    return shape | {"properties": properties, "additionalProperties": False}


def _named(value: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": value}


def _list(item: Schema) -> Schema:
    return {"type": ["array", "null"], "items": item}


def _any(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _quantity(units: list[str], example: str) -> Schema:
    any_case = ("".join(f"[{letter.lower()}{letter.upper()}]" for letter in unit) for unit in units)
    return {
        "type": "string",
        "pattern": rf"^[0-9]+(\.[0-9]+)? ?({'|'.join(any_case)})$",
        "examples": [example],
    }


_PORT: Schema = {"type": "integer", "minimum": 1, "maximum": 65535}
_DESTINATION = {
    "host": _TEXT,
    "port": _PORT,
    "private": _BOOLEAN,
    "methods": _list(_TEXT),
    "paths": _list(_TEXT),
}
_ARGUMENTS = _named({"type": ["integer", "string"]}) | {"propertyNames": {"pattern": "^[0-5]$"}}
_CREDENTIAL = _any(
    _table({"host": _TEXT, "header": _TEXT, "format": _TEXT, "expose": {"const": False}}, "host"),
    _table({"expose": {"const": True}}, "expose"),
    {"const": False},
)
_VARIABLES = _named({"type": ["string", "number", "boolean"]}) | {"propertyNames": _NAMES}
_TOOLCHAINS = _list({"enum": list(TOOLCHAINS)})
_KINDS: dict[str, Schema] = {
    "destination": _any(_TEXT, _table(_DESTINATION, "host")),
    "syscall": _any(_TEXT, _table({"name": _TEXT, "args": _ARGUMENTS}, "name")),
    "credentials": _named(_CREDENTIAL) | {"propertyNames": _NAMES},
    "variables": _any(_VARIABLES, _table({"only": _VARIABLES}, "only")),
    "program": _any(_BOOLEAN, {"type": "array", "items": _TEXT}, _table({"only": _list(_TEXT)}, "only")),
    "toolchain": _any({"const": "auto"}, _TOOLCHAINS, _table({"only": _TOOLCHAINS}, "only")),
    "boolean": _BOOLEAN,
    "duration": _any(_quantity(list(SECONDS), "30s"), {"type": "number", "exclusiveMinimum": 0}),
    "size": _quantity(list(BYTES), "512MiB"),
    "count": {"type": "integer", "minimum": 1, "maximum": MAX_COUNT},
    "isolation": {"enum": list(ISOLATION_LEVELS)},
}


def _setting(name: str, key: Key) -> Schema:
    shape = _KINDS.get(key.kind, _TEXT)
    if key.is_list:
        shape = _list(shape)
        if not name.endswith(".deny"):
            shape = _any(shape, _table({"only": shape}, "only"))
    return {"description": key.description} | shape


def _settings(top_level: bool) -> dict[str, Schema]:
    settings: dict[str, Schema] = {}
    for dotted, key in KEYS.items():
        if top_level or dotted not in TOP_LEVEL_ONLY:
            group, _, name = dotted.rpartition(".")
            within = settings.setdefault(group, _table({}))["properties"] if group else settings
            within[name] = _setting(dotted, key)
    settings["network"] = _any({"const": False}, settings["network"] | {"type": "object"})
    return settings


def json_schema() -> Schema:
    parent = _TEXT | {"examples": list(PRESETS)}
    section = {"$ref": "#/$defs/section"}
    keys = {
        "extends": {"description": "Presets or files to start from."}
        | _any(parent, _list(parent) | {"type": "array"}),
        **_settings(top_level=True),
        "tools": {"description": "Settings for single tools, by name."} | _named(section),
        "commands": {"description": "Settings for commands."} | section,
        "sessions": {"description": "Settings for sessions."} | section,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "cavetrio policy",
        **_table(keys),
        "type": "object",
        "$defs": {"section": _table(_settings(top_level=False))},
    }
