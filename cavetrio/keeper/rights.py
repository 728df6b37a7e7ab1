"""The two Landlock layers: the template's, and within it each worker's own."""

from __future__ import annotations

from ..linux import landlock
from ..linux.landlock import DEVICE, EXECUTE, READ, READ_FOLDER, WRITE
from . import scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.blueprint import Blueprint, View

_RIGHTS = {"read": READ, "staged": READ, "write": WRITE, "device": DEVICE}


def template_ruleset(blueprint: Blueprint) -> int:
    """Workers inherit this layer, and only a rule on the root can cover the mounts of cells yet to be made.

    So the template's mounts decide which files it reaches, and this layer adds what it may start,
    signal and inspect.
    """
    interpreter = [(path, EXECUTE) for path in blueprint["interpreter"]]
    return _ruleset(blueprint, [("/", WRITE | DEVICE)], interpreter)


def worker_ruleset(blueprint: Blueprint, view: View) -> int:
    binds = [*blueprint["binds"], *filter(None, [view["workspace"]])]
    rules = [(path, _RIGHTS[mode]) for path, mode in binds]
    rules += [(path, READ) for path in (*blueprint["readable"], "/proc")]
    rules += [(path, WRITE) for path in scratch.FOLDERS]
    # Test runners and bundlers list their folder's ancestors, which hold only what the view shows.
    return _ruleset(blueprint, rules, [("/", READ_FOLDER), ("/dev/pts", DEVICE)])


def _ruleset(blueprint: Blueprint, rules: list[tuple[str, int]], more: list[tuple[str, int]]) -> int:
    executable = blueprint["executable"]
    if executable is None:
        rules = [(path, rights | EXECUTE) for path, rights in rules]
    else:
        rules = rules + [(path, EXECUTE) for path in executable]
    return landlock.make_ruleset(blueprint["landlock_abi"], rules + more)
