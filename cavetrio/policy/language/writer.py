"""Writes rules back as the plain data of a policy."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from . import hosts, values
from .keys import KEYS
from .model import Credential, Destination, Origin, Rule, Rules, SyscallRule

Annotate = Callable[[Any, Origin], Any]


def entry_data(entry: Rule | Destination | SyscallRule | Credential) -> Any:
    """An entry in its shortest form."""
    match entry:
        case Rule():
            return entry.value
        case SyscallRule():
            args = {str(test.index): values.format_condition(test) for test in entry.conditions}
            return {"name": entry.name, "args": args} if args else entry.name
        case Credential(expose=True):
            return {"expose": True}
        case Credential():
            return {"host": entry.host, "header": entry.header, "format": entry.format}
    data: dict[str, Any] = {"host": entry.host, "port": entry.port}
    if entry.private:
        data["private"] = True
    if entry.methods is not None:
        data["methods"] = list(entry.methods)
    if entry.paths is not None:
        data["paths"] = list(entry.paths)
    return data if len(data) > 2 else hosts.format_authority(entry.host, entry.port).removesuffix(":443")


def entry_text(entry: Destination | Credential) -> str:
    """Write an entry as text, for a message."""
    data = entry_data(entry)
    return data if isinstance(data, str) else json.dumps(data)


def section_data(rules: Rules, inherited: Rules | None, annotate: Annotate) -> dict[str, Any]:
    """Write the section that turns `inherited` into `rules`.

    With None, it writes the top level, which states every single value.
    """
    data: dict[str, Any] = {}
    before = inherited or Rules()
    for key, spec in KEYS.items():
        group, _, name = key.rpartition(".")
        new, old = getattr(rules, spec.field), getattr(before, spec.field)
        if group == "limits":
            new, old = (values.format_limit(name, getattr(limits, name)) for limits in (new, old))
        if new == old and (inherited or new == ()):
            continue
        if key == "env":
            adds = dict(old).keys() <= dict(new).keys()
            changed = sorted(set(new) - set(old if adds else ()))
            value: Any = {n: annotate(text, rules.origins.get(f"env.{n}", Origin())) for n, text in changed}
            value = value if adds else {"only": value}
        elif key == "credentials":
            same = set(old) & set(new)
            value = {gone.name: False for gone in old if gone not in same}
            value |= {c.name: annotate(entry_data(c), c.origin) for c in new if c not in same}
        elif isinstance(new, tuple):
            kept = old if isinstance(old, tuple) else ()
            adds = new[: len(kept)] == kept
            listed = [annotate(entry_data(entry), entry.origin) for entry in new[len(kept) if adds else 0 :]]
            value = listed if adds else {"only": listed}
        else:
            value = annotate(new, rules.origins.get(key, Origin()))
        (data.setdefault(group, {}) if group else data)[name] = value
    return data
