"""Run each tool call in a fresh, confined Linux worker.

Names load on first use, so that a tool's `import cavetrio` brings in nothing of the host's half.
"""

import sys

from .errors import (
    CallRefused,
    IsolationError,
    LimitExceeded,
    PolicyError,
    SandboxError,
    ToolError,
    ToolFailed,
    WorkerFailed,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.blocking import BlockingSandbox, open_sandbox_sync
    from .api.files import Files
    from .api.process import Process
    from .api.sandbox import Sandbox, open_sandbox
    from .api.session import Session
    from .api.stream import Events
    from .doctor import verify_conformance
    from .policy import Policy
    from .results import Denial, Event, FileInfo, Result, Tool, Usage
    from .worker.api import host, progress, tool

__all__ = [
    "BlockingSandbox",
    "CallRefused",
    "Denial",
    "Event",
    "Events",
    "FileInfo",
    "Files",
    "IsolationError",
    "LimitExceeded",
    "Policy",
    "PolicyError",
    "Process",
    "Result",
    "Sandbox",
    "SandboxError",
    "Session",
    "Tool",
    "ToolError",
    "ToolFailed",
    "Usage",
    "WorkerFailed",
    "host",
    "open_sandbox",
    "open_sandbox_sync",
    "progress",
    "tool",
    "verify_conformance",
]

_HOMES = {
    "policy": ("Policy",),
    "api.blocking": ("BlockingSandbox", "open_sandbox_sync"),
    "doctor": ("verify_conformance",),
    "results": ("Denial", "Event", "FileInfo", "Result", "Tool", "Usage"),
    "api.sandbox": ("Sandbox", "open_sandbox"),
    "api.files": ("Files",),
    "api.process": ("Process",),
    "api.session": ("Session",),
    "api.stream": ("Events",),
    "worker.api": ("host", "progress", "tool"),
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for an attribute

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                if sys.platform != "linux" and home.startswith("api."):
                    from .other_systems import stand_in

                    value = stand_in(name)
                else:
                    value = getattr(__import__(home, globals(), None, [name], 1), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'cavetrio' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
