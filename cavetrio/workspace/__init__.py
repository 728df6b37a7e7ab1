"""The files that an environment works in, and the guards of those that are the host's own."""

from .collecting import is_empty
from .folders import CellGuard, GuardTime, HostFolders, Placement, place
from .kinds import LiveWorkspace, TemporaryWorkspace, Workspace

__all__ = [
    "CellGuard",
    "GuardTime",
    "HostFolders",
    "LiveWorkspace",
    "Placement",
    "TemporaryWorkspace",
    "Workspace",
    "is_empty",
    "place",
]
