"""Finds a folder's Git repository, and follows its configuration to what Git would run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ...linux.pathnames import is_beneath, lineage
from ...policy.compiling.plan import Plan
from ...policy.explaining.access import explain_workspace
from . import git_config
from .files import read_text
from .git_config import Setting
from .walk import Use, is_git_folder, lstat

_MOST_FILES = 64  # of one repository's configuration
# A hook that mentions the first runs the commands in the others.
_HOOK_MANAGERS = {
    "pre-commit": (".pre-commit-config.yaml",),
    "lefthook": ("lefthook.yml", "lefthook.yaml", ".lefthook.yml", "lefthook-local.yml"),
}
_INSTALLED_BY = re.compile(r"(pre-commit)-config|(lefthook)")

Named = tuple[str, Use]


class Repository(NamedTuple):
    """The real paths of a repository: its work tree, its Git folder, and the one that worktrees share."""

    top: str
    folder: str
    common: str


def pointed_to(text: str, start: str) -> str:
    """Where a `.git` file or `commondir` with this text leads from the folder `start`. It is not resolved."""
    return os.path.join(start, text.removeprefix("gitdir: ").rstrip("\r\n").partition("\0")[0])


def repository_at(top: str) -> Repository | None:
    if os.path.isdir(folder := f"{top}/.git"):
        return bare_repository(os.path.realpath(folder))._replace(top=top)
    if (text := read_text(folder)).startswith("gitdir: "):
        return bare_repository(os.path.realpath(pointed_to(text, top)))._replace(top=top)
    return None


def bare_repository(folder: str) -> Repository:
    shared = read_text(f"{folder}/commondir") if os.path.lexists(f"{folder}/commondir") else ""
    return Repository(folder, folder, os.path.realpath(pointed_to(shared, folder)) if shared else folder)


def repositories_above(path: str) -> Iterator[Repository]:
    """Those whose work tree is or holds the folder, the nearest first."""
    tops = (top for top in lineage(path) if os.path.lexists(f"{top}/.git"))
    return filter(None, map(repository_at, tops))


def reachable_repository(plan: Plan, workspace: str) -> str | None:
    """The repository that a call gets with its workspace: its own, if that could be a workspace too."""
    found = own_repository(workspace)
    return found if found and explain_workspace(plan, found).allowed else None


def own_repository(workspace: str) -> str | None:
    """The repository outside a linked worktree or a submodule, if that repository names it in turn.

    A call can write any `.git` file, but not the record in a repository that it has never reached.
    """
    if not os.path.isfile(f"{workspace}/.git") or not (found := repository_at(workspace)):
        return None
    _, folder, common = found
    if is_beneath(folder, workspace) or is_beneath(workspace, common) or not is_git_folder(common):
        return None
    if folder == common:
        named = [
            os.path.join(folder, top, ".git")
            for top in _values(_settings(f"{folder}/config"), "core.worktree")
        ]
    elif os.path.dirname(folder) == f"{common}/worktrees":
        named = [pointed_to(read_text(f"{folder}/gitdir"), folder)]
    else:
        return None
    return common if f"{workspace}/.git" in map(os.path.realpath, named) else None


def _settings(path: str) -> list[Setting]:
    with suppress(ValueError):  # Git then refuses to run at all, or reads it as we would without the oddity
        return git_config.parse(re.sub(r"[\0\v\f]|\r(?!\n)", " ", read_text(path)))
    return []


def _values(settings: list[Setting], wanted: str) -> list[str]:
    return [value for key, value in settings if key == wanted and value]


def users_files() -> list[str]:
    """The configuration that the user's Git reads for every repository."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    chosen = filter(None, map(os.environ.get, ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")))
    return [
        "/etc/gitconfig",
        f"{folder}/git/config",
        os.path.expanduser("~/.gitconfig"),
        *map(os.path.abspath, chosen),
    ]


class Configuration:
    """A cache of Git's configuration files. Each is read again when it has changed."""

    def __init__(self) -> None:
        self._cache: dict[str, tuple[object, list[Setting]]] = {}

    def _read(self, path: str) -> list[Setting]:
        if (found := lstat(path)) is None:
            return []
        if os.path.islink(path):
            return _settings(path)
        version = found.st_ino, found.st_size, found.st_ctime_ns
        if self._cache.get(path, (None,))[0] != version:
            self._cache[path] = version, _settings(path)
        return self._cache[path][1]

    def gather(self, first: Iterable[str]) -> tuple[list[Setting], list[str]]:
        """The settings in these files and in all that they include, and the included files."""
        files, settings, included = list(first), [], []
        for path in files:
            settings += (own := self._read(path))
            more = (
                os.path.join(os.path.dirname(path), os.path.expanduser(each))
                for each in git_config.included(own)
            )
            for each in more:
                if each not in files and len(files) < _MOST_FILES:
                    files.append(each)
                    included.append(each)
        return settings, included

    def of(self, repository: Repository) -> tuple[list[Setting], list[str]]:
        return self.gather([f"{repository.common}/config", f"{repository.folder}/config.worktree"])

    def named_by(self, repository: Repository, users: list[Setting]) -> Iterator[Named]:
        """The paths that Git would run or obey in a repository, besides those with the usual names."""
        own, included = self.of(repository)
        settings = [*users, *own]
        yield from ((path, "file") for path in included)
        if repository.folder not in (repository.top, f"{repository.top}/.git"):
            yield pointed_to(read_text(f"{repository.top}/.git"), repository.top), "way"
        elsewhere = [os.path.join(repository.folder, each) for each in _values(own, "core.worktree")]
        yield from ((path, "way") for path in elsewhere)
        scripts = [os.path.expanduser(path) for path in git_config.scripts(settings)]
        for top in (repository.top, *elsewhere):
            chosen = [
                os.path.join(top, os.path.expanduser(each)) for each in _values(settings, "core.hookspath")
            ]
            for folder in chosen:
                yield from _hooks_in(folder.rstrip("/"))
            for hooks in (f"{repository.common}/hooks", *chosen):
                yield from ((f"{top}/{name}", "file") for name in _run_by_hooks(hooks))
            yield from ((os.path.join(top, script), "file") for script in scripts)


_HOOKS = (  # noqa: SIM905
    "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg "
    "post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive "
    "post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate "
    "fsmonitor-watchman post-index-change"
).split()


def _hooks_in(folder: str) -> Iterator[Named]:
    """The paths of the hooks in a folder, one by one, since it may also hold the project's own code."""
    yield from ((f"{folder}/{hook}", "file") for hook in _HOOKS)
    if folder.endswith("/_"):  # husky's stubs, which run their helper and their namesakes in the folder above
        yield folder, "folder"
        yield from _hooks_in(os.path.dirname(folder))


def _run_by_hooks(folder: str) -> set[str]:
    names: set[str] = set()
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for hook in set(os.listdir(folder)).intersection(_HOOKS):
            for found in _INSTALLED_BY.finditer(read_text(f"{folder}/{hook}")):
                names.update(_HOOK_MANAGERS[found[1] or found[2]])
    return names
