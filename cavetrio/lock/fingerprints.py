"""SHA-256 digests of a policy and of sources, that are the same in any folder on any machine."""

from __future__ import annotations

import glob
import hashlib
import json
import os
from typing import Any

import attrs

from ..errors import PolicyError
from ..linux.pathnames import is_beneath
from ..policy import Policy
from ..policy.language.keys import KEYS
from ..policy.language.model import Rule, Rules
from ..policy.language.writer import section_data
from ..staging import Staged

Digests = dict[str, str]


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def of_settings(policy: Policy, root: str) -> Digests:
    """By dotted key. A section has only those in which it differs from the top level."""
    digests = {}
    base = _portable(policy.base, root)
    for section, rules in policy.sections().items():
        data = section_data(_portable(rules, root), base if section else None, lambda value, _: value)
        for key in KEYS:
            group, _, name = key.rpartition(".")
            if name in (holder := data.get(group, {}) if group else data):
                digests[f"{section}.{key}" if section else key] = digest(holder[name])
    return digests


def _portable(rules: Rules, root: str) -> Rules:
    """With each path that was written as relative, or from `~`, spelt from the root or from `~`."""
    changes: dict[str, Any] = {}
    for key in KEYS.values():
        entries = getattr(rules, key.field)
        if isinstance(entries, tuple) and entries and isinstance(entries[0], Rule):
            spell = glob.escape if key.kind in ("glob", "guard") else str
            starts = {"folder": (".", spell(root)), "home": ("~", spell(os.path.expanduser("~")))}
            changes[key.field] = tuple(_respelt(rule, starts) for rule in entries)
    return attrs.evolve(rules, **changes)


def _respelt(rule: Rule, starts: dict[str, tuple[str, str]]) -> Rule:
    if rule.anchor not in starts:
        return rule
    mark, start = starts[rule.anchor]
    return Rule(f"{mark}/{os.path.relpath(rule.value, start)}")


def entry_name(staged: Staged) -> str | None:
    return staged.entry_path and os.path.relpath(staged.entry_path, staged.root)


def of_sources(staged: Staged, policy: Policy, *, but: str) -> Digests:
    """The staged files beneath the roots. An editable install elsewhere is a library like any other."""
    if staged.entry_path and staged.entry_path not in staged.files:
        message = f"{staged.entry_path!r} is part of an installed library, whose files a lock cannot hold"
        raise PolicyError("cave_sandbox_lock_invalid", message, "Write an entry that imports its tools.")
    roots = [staged.root, *(os.path.realpath(rule.value) for rule in policy.base.roots)]
    digests = {}
    for shown, content in staged.files.items():
        path = shown if os.path.lexists(shown) else _behind_alias(shown, staged)
        if path and path != but and any(is_beneath(path, root) for root in roots):
            digests[os.path.relpath(path, staged.root)] = hashlib.sha256(content).hexdigest()
    return digests


def _behind_alias(shown: str, staged: Staged) -> str | None:
    """The real path of a file in an entry's package that had to be staged under another name.

    None for the entry's own second name. Both depend on the checkout's folder or on what is installed.
    """
    assert staged.entry_path
    base = os.path.commonpath([shown, staged.entry_path])
    package, *inside = os.path.relpath(staged.entry_path, base).split("/")
    _, *rest = os.path.relpath(shown, base).split("/")
    path = os.path.join(base, package, *rest)
    return path if inside and rest and os.path.lexists(path) else None
