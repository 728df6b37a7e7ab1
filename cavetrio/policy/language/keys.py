"""Every key of the language, once: the reader, the writer and the JSON Schema all follow this table."""

from __future__ import annotations

import attrs


@attrs.frozen
class Key:
    """One key of the policy language."""

    field: str  # of `Rules`
    kind: str  # of its value, or of each entry of its list
    description: str

    @property
    def is_list(self) -> bool:
        return self.kind in ("path", "glob", "guard", "module", "destination", "syscall")

    @property
    def is_collection(self) -> bool:
        return self.is_list or self.kind in ("program", "toolchain", "credentials", "variables")


KEYS = {
    "sources.include": Key("include", "glob", "Files staged besides the import graph."),
    "sources.roots": Key("roots", "path", "Further folders that imports may resolve into."),
    "sources.preload": Key("preload", "module", "Modules imported once, ahead of calls and sessions."),
    "filesystem.read": Key("read", "path", "Files and folders that may be read."),
    "filesystem.write": Key("write", "path", "Files and folders that may be read and changed."),
    "filesystem.workspaces": Key("workspaces", "path", "Folders beneath which workspace= may point."),
    "filesystem.read_only": Key("read_only", "guard", "Globs that stay unchanged inside a write grant."),
    "filesystem.deny": Key("deny", "guard", "Globs that stay out of reach, whatever is granted."),
    "network.allow": Key("network", "destination", "Destinations that may be reached."),
    "credentials": Key("credentials", "credentials", "Secrets that the host supplies, by variable name."),
    "env": Key("env", "variables", "Environment variables, passed as written."),
    "subprocesses": Key("subprocesses", "program", "Whether programs may be started, or which ones."),
    "toolchains": Key("toolchains", "toolchain", "The host's toolchains that may be used, or auto."),
    "side_effects": Key("side_effects", "boolean", "False refuses tools with effects and all writing."),
    "syscalls.allow": Key("allow_syscalls", "syscall", "System calls added to the default allowlist."),
    "syscalls.deny": Key("deny_syscalls", "syscall", "System calls taken off the allowlist."),
    "limits.timeout": Key("limits", "duration", "Time on the clock."),
    "limits.cpu": Key("limits", "duration", "CPU time of all processes together."),
    "limits.memory": Key("limits", "size", "Memory of all processes together."),
    "limits.processes": Key("limits", "count", "Processes at one time."),
    "limits.threads": Key("limits", "count", "Threads at one time."),
    "limits.disk": Key("limits", "size", "Size of the temporary workspace."),
    "limits.output": Key("limits", "size", "How much of stdout and stderr is kept."),
    "limits.message": Key("limits", "size", "Size of a request or a result."),
    "isolation": Key("isolation", "isolation", "The isolation level; auto takes the first that works."),
}
RESTRICTIONS = ("filesystem.read_only", "filesystem.deny", "syscalls.deny")
TOP_LEVEL_ONLY = ("sources.include", "sources.roots", "isolation")
SECTION_KEYS = tuple(dict.fromkeys(key.partition(".")[0] for key in KEYS))
DOCUMENT_KEYS = ("extends", *SECTION_KEYS, "tools", "commands", "sessions")
