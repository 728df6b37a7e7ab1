"""Finds the host's toolchains by its variables, its PATH and their usual places. It starts no process."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...linux.pathnames import is_beneath, nearest, read_link, resolve
from .parts import Parts, expand, find_parts, read_start
from .program_files import find_program_files
from .toolchains import TOOLCHAINS, Location

_MOST_ALIASES = 4  # nvm's default may be `lts/*`, which names `lts/iron`, which names a version
_LONGEST_VERSION = 100


class Installation(NamedTuple):
    """One folder of a toolchain, as the host has it. Paths are real."""

    name: str
    location: Location
    folder: str
    parts: Parts  # with the symlinks that lead to the folder
    programs: tuple[str, ...]
    changeable_by: str | None  # the write grant or the folder of workspaces that keeps it from being trusted

    def holds(self, real: str) -> bool:
        return nearest(real, self.parts.paths) is not None


class HostSoftware:
    """What the host has installed, looked up once for all the plans of a policy."""

    def __init__(self, writable: Iterable[str] = ()) -> None:
        """`writable` are the paths beneath which some call may write."""
        self._resolve = functools.partial(resolve, read_link=functools.cache(read_link))
        self._writable = {self._resolve(path)[0] for path in writable}
        self._variables = dict(os.environ)
        self._found: dict[str, list[Installation]] = {}

    @functools.cached_property
    def program_files(self) -> list[Parts]:
        return find_program_files()

    @functools.cached_property
    def host_path(self) -> list[str]:
        """The real folders of the host's own PATH."""
        folders = filter(os.path.isabs, self._variables.get("PATH", "").split(":"))
        return list(dict.fromkeys(self._resolve(folder)[0] for folder in folders))

    def installations(self, name: str) -> list[Installation]:
        """A toolchain's folders, also those that calls can change."""
        if name not in self._found:
            self._found[name] = [each for location in TOOLCHAINS[name] for each in self._find(name, location)]
        return self._found[name]

    def _find(self, name: str, location: Location) -> Iterator[Installation]:
        for path in (path for place in location.places for path in self._paths_for(place)):
            if not os.access(path, os.X_OK):
                continue
            folder, links = self._resolve(path)
            if not any(expand(folder, location.marker)):
                continue
            if "" in location.public and is_beneath(self._resolve(os.path.expanduser("~"))[0], folder):
                continue  # it was unpacked among the user's own files
            parts = find_parts(folder, location.public, location.private)
            parts = Parts(parts.paths, (*links.items(), *parts.links))
            writer = self._writer_of(folder, parts)
            programs = [
                each for pattern in location.programs for each in self._programs(folder, pattern, location)
            ]
            yield Installation(name, location, folder, parts, tuple(programs), writer)
            if not (writer or location.takes_all):
                return

    def _paths_for(self, place: str) -> Iterator[str]:
        """The paths that a location's place stands for."""
        start, _, rest = place.partition("/")
        if start.startswith("which:"):
            starts = self._which(start.removeprefix("which:"))
        elif start.startswith("$"):
            starts = iter([self._variables.get(start[1:], "")])
        else:
            starts = iter([os.path.expanduser(start) or "/"])
        for path in filter(os.path.isabs, starts):
            path = os.path.normpath(os.path.join(path, rest))
            yield from expand(path.removesuffix("/*"), "*") if rest.endswith("*") else [path]

    def _which(self, program: str) -> Iterator[str]:
        """Each real file of that name on the host's PATH, unless a call could have made the way to it."""
        for folder in filter(os.path.isabs, self._variables.get("PATH", "").split(":")):
            if os.access(path := f"{folder}/{program}", os.X_OK):
                real, links = self._resolve(path)
                if not any(nearest(link, self._writable) for link in links):
                    yield real

    def _writer_of(self, folder: str, parts: Parts) -> str | None:
        """The writable path by which a call could change the parts, or where their folder's path leads."""
        above = (nearest(path, self._writable) for path in (folder, *dict(parts.links)))
        inside = (path for path in sorted(self._writable) if nearest(path, parts.paths))
        return next(filter(None, above), None) or next(inside, None)

    def _programs(self, folder: str, pattern: str, location: Location) -> Iterator[str]:
        versions_in, _, inside = pattern.partition("/{version}/")
        if not inside:
            yield from expand(folder, pattern) if pattern else [folder]
            return
        for tool in expand(folder, versions_in):
            found = {path[len(tool) + 1 :].partition("/")[0]: path for path in expand(tool, f"*/{inside}")}
            if in_use := [path for path in self.host_path if path in found.values()]:
                yield in_use[0]
            elif found:
                wanted = _default_version(
                    f"{folder}/{location.default}" if location.default else f"{tool}/current"
                )
                fitting = [each for each in found if f"{each.lstrip('v')}.".startswith(f"{wanted}.")]
                if wanted != "system":
                    yield found[max(fitting or found, key=_version_order)]


def _default_version(path: str) -> str:
    """The version, or the start of one, that a file names or a symlink leads to."""
    version = ""
    if (target := read_link(path)) is not None and not os.path.isfile(path):
        return os.path.basename(target.rstrip("/").removesuffix("/installation")).lstrip("v")
    folder = os.path.dirname(path)
    for _ in range(_MOST_ALIASES):
        if not (words := (read_start(path, _LONGEST_VERSION) or b"").replace(b"\0", b" ").split()):
            break
        version = os.fsdecode(words[0])
        path = f"{folder}/{version}"
    return version.lstrip("v")


def _version_order(version: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", version)]
