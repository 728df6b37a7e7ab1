"""Writes a lock, and holds a sandbox to one."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from ..errors import PolicyError
from ..policy import Policy
from ..policy.language.model import BY_AN_OLD_LOCK
from ..results import Tool
from ..staging import Staged
from ..supervisor.arguments import PathLike
from . import fingerprints
from .fingerprints import Digests

VERSION = 2
_LARGEST = 64 << 20
_MOST_CHANGES = 20
_REBUILD = "Restore it from version control, or write it again with `cavetrio build`."


class _PolicyDigests(msgspec.Struct, forbid_unknown_fields=True):
    """The digest of each of a policy's settings, and of them all."""

    sha256: str  # of `settings`, and the same as in audit records
    settings: Digests


class _Declaration(msgspec.Struct, forbid_unknown_fields=True):
    """What `@tool` was told. Descriptions and schemas are left out, as they change with cavetrio itself."""

    effect: str
    timeout: float | None


_Pinned = TypeVar("_Pinned", _Declaration, str)


class _Contents(msgspec.Struct, Generic[_Pinned], forbid_unknown_fields=True):
    """All that a lock file holds."""

    version: int
    entry: str | None
    sources: Digests
    policy: _PolicyDigests
    tools: dict[str, _Pinned]  # in version 1, one digest of each tool, with its description and schemas


class Lock:
    """A lock file that has been read, to compare a sandbox with."""

    def __init__(self, path: PathLike) -> None:
        self._path = os.fspath(path)
        self._contents = _read(self._path)

    def check_inputs(self, policy: Policy, staged: Staged) -> Policy:
        """Compare all that can be before any of the user's code has run. Returns the policy to enforce."""
        compared = policy
        if self._contents.version == 1:  # then no preset had toolchains, and `[]` kept what it inherited
            policy, compared = (
                each.with_preset_toolchains_of(Policy.load(), BY_AN_OLD_LOCK)
                for each in (policy, policy.ignoring_empty_lists())
            )
        locked, found = self._contents, _describe(self._path, compared, staged, {})
        moved = [f"the entry is {found.entry!r}, not {locked.entry!r}"] if found.entry != locked.entry else []
        self._refuse(
            moved
            + _changes("the source", locked.sources, found.sources)
            + _changes("the policy's", locked.policy.settings, found.policy.settings)
        )
        return policy

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        """With the same sources, a declaration can still change with a library or a file that they read."""
        locked, found = self._contents.tools, _declarations(tools)
        changes = _changes("the tool", dict.fromkeys(locked, ""), dict.fromkeys(found, ""))
        for name in sorted(locked.keys() & found.keys()):
            if isinstance(pinned := locked[name], _Declaration):
                changes += [
                    f"the {field} of the tool {name!r} is {now!r}, not {then!r}"
                    for field in _Declaration.__struct_fields__
                    if (now := getattr(found[name], field)) != (then := getattr(pinned, field))
                ]
        self._refuse(changes)

    def _refuse(self, changes: list[str]) -> None:
        if len(changes) > _MOST_CHANGES:
            changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES:,} more"]
        if changes:
            message = "\n  ".join([f"this differs from the lock {self._path!r}:", *changes])
            hint = "Review the changes, then run `cavetrio build` with the same entry, policy and root."
            raise PolicyError("cave_sandbox_definition_mismatch", message, hint)


def _changes(what: str, locked: Digests, found: Digests) -> list[str]:
    return [
        f"{what} {name!r} {'is new' if name not in locked else 'has changed' if name in found else 'is gone'}"
        for name in sorted(locked.keys() | found.keys())
        if locked.get(name) != found.get(name)
    ]


def _declarations(tools: Mapping[str, Tool]) -> dict[str, _Declaration]:
    return {name: _Declaration(tool.effect, tool.timeout) for name, tool in tools.items()}


def _describe(
    path: str, policy: Policy, staged: Staged, tools: Mapping[str, Tool]
) -> _Contents[_Declaration]:
    settings = fingerprints.of_settings(policy, staged.root)
    return _Contents(
        VERSION,
        fingerprints.entry_name(staged),
        fingerprints.of_sources(staged, policy, but=os.path.realpath(path)),  # an include may match the lock
        _PolicyDigests(fingerprints.digest(settings), settings),
        _declarations(tools),
    )


def _invalid(path: str, fault: str, hint: str = _REBUILD) -> PolicyError:
    return PolicyError("cave_sandbox_lock_invalid", f"the lock {path!r} {fault}", hint)


def _read(path: str) -> _Contents[Any]:
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode) or status.st_size > _LARGEST:
            raise _invalid(path, f"is not a file of at most {_LARGEST >> 20} MiB", "Name the lock's file.")
        with open(path, "rb") as file:
            data = json.load(file)
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > VERSION:
            fault = f"has format version {version}, and this cavetrio reads up to {VERSION}"
            raise _invalid(path, fault, "Upgrade cavetrio, or write it again with `cavetrio build`.")
        contents: _Contents[Any] = msgspec.convert(
            data, _Contents[str] if version == 1 else _Contents[_Declaration]
        )
    except OSError as error:
        raise _invalid(path, f"cannot be read: {error.strerror}", "Write it with `cavetrio build`.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _invalid(path, f"is damaged: {error!s:.300}") from None
    if contents.version < 1:
        raise _invalid(path, f"is damaged: there is no format version {contents.version}")
    if contents.policy.sha256 != fingerprints.digest(contents.policy.settings):
        raise _invalid(path, "is damaged: the policy's digest is not that of its settings")
    return contents


def write_lock(path: str, policy: Policy, staged: Staged, tools: Mapping[str, Tool]) -> None:
    """A reader finds the old lock or the new one, whenever the machine stops."""
    contents = msgspec.to_builtins(_describe(path, policy, staged, tools))
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise _invalid(path, "would replace something that is not a file", "Choose another --output.")
        with open(temporary, "xb") as file:
            file.write(json.dumps(contents, indent=2, sort_keys=True).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise _invalid(path, f"cannot be written: {error.strerror}", "Choose another --output.") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
