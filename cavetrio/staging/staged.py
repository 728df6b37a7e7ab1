"""Stages an entry: copies into memory all of the user's files that workers may see."""

from __future__ import annotations

import os

from ..errors import PolicyError
from ..linux.pathnames import is_beneath
from ..policy.compiling.plan import Staged
from ..policy.language.model import Rule
from .editables import find_editables
from .entry import default_root, entry_file, is_package, outermost_package, place_entry
from .files import StagedFiles
from .grants import source_read_grant
from .graph import ImportGraph
from .includes import included_files
from .interpreter import find_interpreter
from .resolver import Folder, Module, Resolver
from .scan import compiler_silenced


def stage(
    entry: str | os.PathLike[str] | None,
    root: str | os.PathLike[str] | None = None,
    include: tuple[Rule, ...] = (),
    roots: tuple[Rule, ...] = (),
    preload: tuple[Rule, ...] = (),
) -> Staged:
    """Read the entry's import graph and the included files. Nothing is run, and nothing is written."""
    entry = None if entry is None else os.path.abspath(entry)
    file = None if entry is None else entry_file(entry)
    if root is None:
        root = os.curdir if entry is None else default_root(entry)
    own = [_folder(os.fspath(root), "the root", "cave_sandbox_source_staging_root_required")]
    own += (
        _folder(rule.value, f"{rule.origin}: sources.roots", "cave_sandbox_profile_invalid") for rule in roots
    )
    graph = _empty_graph(list(dict.fromkeys(own)))
    with compiler_silenced():
        entry_path = None if file is None else place_entry(file, graph.files)
        entry_modules = [] if entry_path is None else _name_entry(entry_path, graph)
        graph.add(entry_modules, "the entry")
        preloaded = [module for rule in preload for module in _preloaded(rule, graph.resolver)]
        graph.add(preloaded, "named in sources.preload")
        for rule in include:
            _include(rule, graph)
        libraries = graph.early_libraries(preloaded + entry_modules)
    _leave_installed_files(graph)
    shadowed = tuple(
        name
        for name, module in graph.resolver.modules.items()
        if "." not in name and module and module.base in graph.bases and graph.resolver.library(name)
    )
    return Staged(
        root=own[0],
        entry_module=entry_modules[-1].name if entry_modules else None,
        entry_path=entry_path,
        files=graph.files.contents,
        code={path: found.code for path, found in graph.scans.items() if found.code is not None},
        import_paths=_import_paths(graph, shadowed),
        read_grants=_read_grants(graph),
        libraries=libraries,
        shadowed=shadowed,
        has_coroutines=any(b"async def" in graph.files.contents[path] for path in graph.scans),
    )


def _folder(path: str, what: str, code: str) -> str:
    if not os.path.isdir(path):
        raise PolicyError(code, f"{what} {path!r} is not a folder", "Name a folder that exists.")
    return os.path.realpath(path)


def _empty_graph(roots: list[str]) -> ImportGraph:
    library_paths = find_interpreter().library_paths
    editables = find_editables(library_paths)
    hooked = [path if os.path.isdir(path) else f"{path}.py" for path in editables.modules.values()]
    files = StagedFiles(roots, [*editables.folders, *hooked, *editables.projects])
    installed = {os.path.realpath(path) for path in library_paths}
    search = [
        *(Folder(path, "source", path) for path in roots if path not in installed and not is_package(path)),
        *(Folder(path, "library", path) for path in library_paths),
        *(Folder(path, "editable", path) for path in editables.folders),
        # A package's own types.py must not hide the standard one, but script-style imports still work.
        *(Folder(path, "source", path) for path in roots if is_package(path)),
    ]
    return ImportGraph(files, Resolver(files, search, editables))


def _name_entry(path: str, graph: ImportGraph) -> list[Module]:
    """Make the entry importable. Returns its packages, outermost first, and then the entry itself."""
    files, resolver = graph.files, graph.resolver
    found = graph.scan(path, "the entry")
    folder, filename = os.path.split(path)
    top = outermost_package(path, max((one.level for one in found.imports), default=0), files.roots)
    parts: list[str] = []
    base = folder
    if top is None:
        resolver.search.insert(0, Folder(folder, "source", folder))
    else:
        base, name = os.path.split(top)
        if "." in name or name == "cavetrio" or (resolver.library(name) and not _can_shadow(top, resolver)):
            name = _free_name(name, base, resolver)
            files.aliases[os.path.join(base, name)] = top
        parts = [name, *filter(None, folder[len(top) :].split("/"))]
        resolver.search.insert(0, Folder(base, "source", base, only=name))
        resolver.search += [Folder(folder, "source", folder), Folder(base, "source", base)]
    packages = resolver.chain(".".join(parts)) if parts else []
    if filename == "__init__.py":
        return packages
    stem = filename.removesuffix(".py")
    hidden = is_package(os.path.join(folder, stem)) or (top is None and resolver.library(stem))
    if hidden or "." in stem or stem == filename:
        if top is None and (library := resolver.library(stem)):
            resolver.modules[stem] = library  # `import calendar` in calendar.py means the standard one
        stem = _free_name(stem, folder, resolver)
    shown = os.path.join(base, *parts, f"{stem}.py")
    files.contents[shown] = files.contents[path]
    graph.scans[shown] = found  # its code keeps the real file name, for tracebacks
    name = ".".join([*parts, stem])
    module = resolver.modules[name] = Module(name, "source", shown, (), base)
    return [*packages, module]


def _can_shadow(package: str, resolver: Resolver) -> bool:
    """Whether a package comes before the library of its name: a regular one does, unless that is built in."""
    library = resolver.library(os.path.basename(package))
    return is_package(package) and library is not None and library.file is not None


def _free_name(name: str, folder: str, resolver: Resolver) -> str:
    name = name.replace(".", "_") + "_"
    while resolver.library(name) or any(os.path.lexists(f"{folder}/{name}{end}") for end in ("", ".py")):
        name += "_"
    return name


def _preloaded(rule: Rule, resolver: Resolver) -> list[Module]:
    modules = resolver.chain(rule.value)
    if not modules or (modules[-1].kind != "library" and modules[-1].name != rule.value):
        raise PolicyError(
            "cave_sandbox_profile_invalid",
            f"{rule.origin}: sources.preload names {rule.value!r}, which is neither installed nor in a root",
            "Use the name that you would import. Install it, or add its folder to sources.roots.",
        )
    return modules


def _include(rule: Rule, graph: ImportGraph) -> None:
    reason = f"included at {rule.origin}"
    folders = [folder for folder in graph.resolver.search if folder.kind != "library"]
    for path, exact in included_files(rule, graph.files):
        graph.files.add(path, reason, secret_allowed=exact)
        for shown, actual in graph.files.aliases.items():
            if is_beneath(path, actual):
                graph.files.add(shown + path[len(actual) :], reason, secret_allowed=exact)
        if path.endswith(".py"):
            graph.add(_modules_for(path, folders, graph.resolver), reason)


def _modules_for(path: str, folders: list[Folder], resolver: Resolver) -> list[Module]:
    """What importing an included file loads. One that no import reaches may still be run by its path."""
    for folder in folders:
        if is_beneath(path, folder.path):
            name = path[len(folder.path) :].strip("/").removesuffix(".py").removesuffix("/__init__")
            if name.partition("/")[0] not in resolver.modules and resolver.library(name.partition("/")[0]):
                continue  # a wide glob must not make a stray random.py replace the standard one
            modules = resolver.chain(name.replace("/", "."))
            if modules and modules[-1].file == path:
                return modules
    return [Module("", "source", path)]


def _leave_installed_files(graph: ImportGraph) -> None:
    """Unstage the files of an installed entry, which is readable where it is, with all its package's data."""
    for library in map(os.path.realpath, find_interpreter().library_paths):
        if library in graph.bases:
            del graph.bases[library]
            for path in [path for path in graph.files.contents if is_beneath(path, library)]:
                if os.path.exists(path):
                    del graph.files.contents[path]
                    graph.scans.pop(path, None)


def _import_paths(graph: ImportGraph, shadowed: tuple[str, ...]) -> tuple[str, ...]:
    order = dict.fromkeys([*(folder.path for folder in graph.resolver.search), *graph.bases])
    paths: list[str] = []
    for base in filter(graph.bases.__contains__, order):
        # A staged file that shares a library's name, and was not meant to replace it, must come after it.
        inside = (path[len(base) :].lstrip("/") for path in graph.files.contents if is_beneath(path, base))
        names = {
            path.partition("/")[0].removesuffix(".py")
            for path in inside
            if path.endswith(".py") and path.partition("/")[2] in ("", "__init__.py")
        }
        for name in sorted(names.difference(shadowed)):
            if (library := graph.resolver.library(name)) and library.base:
                libraries = find_interpreter().library_paths
                paths += libraries[: libraries.index(library.base) + 1]
        paths.append(base)
    return tuple(dict.fromkeys(paths))


def _read_grants(graph: ImportGraph) -> tuple[str, ...]:
    files = graph.files
    candidates = [*files.roots, *files.aliases, *files.editable_roots]
    roots = [os.path.dirname(root) if root in files.contents else root for root in candidates]
    groups: dict[str | None, list[str]] = {}
    for path in files.contents:
        groups.setdefault(next((root for root in roots if is_beneath(path, root)), None), []).append(path)
    return tuple(dict.fromkeys(source_read_grant(paths, root) for root, paths in groups.items()))
