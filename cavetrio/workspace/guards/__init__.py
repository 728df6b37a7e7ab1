"""Enforces `filesystem.deny`, `filesystem.read_only` and their defaults in the host's live folders.

`policy.compiling.guards` says which names are guarded. This package finds those names on disk, follows them
while calls run, and tells the user's files from a call's. `Guard` is its interface to the supervisor.
"""

from .ceiling import with_linked_guards
from .explaining import explain_on_disk, explain_refusal, repository_refusal
from .guard import Guard, hold_guard
from .link import GuardedCell
from .repository import reachable_repository

__all__ = [
    "Guard",
    "GuardedCell",
    "explain_on_disk",
    "explain_refusal",
    "hold_guard",
    "reachable_repository",
    "repository_refusal",
    "with_linked_guards",
]
