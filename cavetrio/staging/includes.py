"""Finds the files that are staged besides the import graph: `sources.include` and package data."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..errors import PolicyError
from ..policy.compiling.guards import is_default_secret
from ..policy.language.globs import GlobNode, literal_name
from ..policy.language.model import Rule
from .files import StagedFiles, escape

MAX_PACKAGE_DATA_BYTES = 16 << 20

_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages"})


def included_files(rule: Rule, files: StagedFiles) -> list[tuple[str, bool]]:
    """Each file that `rule` matches, and whether the rule names it exactly."""
    parts = rule.value.split("/")
    names = [literal_name(part) for part in parts]
    fixed = names.index(None) if None in names else len(parts)
    spelt = "/".join(name or "" for name in names[:fixed]) or "/"
    start = files.beneath_roots(spelt)
    if start is None:
        raise escape(f"{rule.origin}: sources.include {rule.value!r}", os.path.realpath(spelt), files.roots)
    if fixed == len(parts) and not os.path.isdir(start) and os.path.lexists(start):
        return [(start, True)]
    found = sorted(path for path in set(_match(start, parts[fixed:] or ["**"])) if not _is_secret(path))
    if not found:
        raise PolicyError(
            "cave_sandbox_profile_invalid",
            f"{rule.origin}: sources.include {rule.value!r} matches no file",
            "Paths start at the policy's folder. Wildcards leave out hidden and well-known secret files.",
        )
    return [(path, False) for path in found]


def package_data(package: str) -> Iterator[str]:
    """The files that are not code in a package's folder and its plain subfolders, relative to it."""
    pending = [package]
    while pending:
        for entry in _entries(pending.pop()):
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                if _is_walked(entry) and not os.path.exists(f"{entry.path}/__init__.py"):
                    pending.append(entry.path)
            elif (
                entry.is_file()
                and not entry.name.endswith((".py", ".pyc", ".pyi"))
                and entry.stat().st_size <= MAX_PACKAGE_DATA_BYTES
                and not _is_secret(entry.path)
            ):
                yield entry.path[len(package) + 1 :]


def _is_secret(path: str) -> bool:
    return is_default_secret(path) or (os.path.islink(path) and is_default_secret(os.path.realpath(path)))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:  # as a shell's glob does
        return []


def _is_walked(folder: os.DirEntry[str]) -> bool:
    """Whether a wildcard enters this folder. Environments and caches are nobody's sources."""
    marks = (os.path.join(folder.path, mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return folder.name not in (*_SKIPPED_FOLDERS, ".git") and not any(map(os.path.exists, marks))


def _match(start: str, parts: list[str]) -> Iterator[str]:
    """Yield the files beneath `start` that the globs match.

    As in a shell, a wildcard does not match a leading dot, and `**` does not follow links to folders.
    """
    trie: GlobNode[bool] = GlobNode()
    trie.add((), [*parts, "*"] if parts[-1] == "**" else parts, True)
    pending, seen = [(start, trie)], set()
    while pending:
        folder, node = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        if node.anywhere:
            pending.append((folder, node.anywhere))
            continue
        entries = {entry.name: entry for entry in _entries(folder)}
        for name, entry in entries.items() if node.repeats else ():
            if not name.startswith(".") and entry.is_dir(follow_symlinks=False) and _is_walked(entry):
                pending.append((entry.path, node))
        for name, reached in node.follow(entries, or_spelt=False):
            entry = entries[name]
            if name.startswith(".") and not reached.part.startswith("."):
                continue
            if reached.values:
                if os.path.isfile(entry.path):
                    yield entry.path
            elif os.path.isdir(entry.path) and (not node.has_wildcards or _is_walked(entry)):
                pending.append((entry.path, reached))
