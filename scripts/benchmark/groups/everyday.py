"""An agent's everyday commands, in a Git repository that the guards watch."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..contenders.floors import floor, spawning
from ..contenders.ours import cavetrio
from ..contenders.task import command
from ..model import US, Work
from ..targets import within

_OUTSIDE = "no sandbox"
_FILES = 1500
_SET_UP = """
git init -q -b main; git config user.name a; git config user.email a@example.invalid
printf '.env\\n*.tar\\n' > .gitignore; echo KEY=1 > .env; git add -A; git commit -qm First
git switch -qc other; sed -i s/x/y/ src/1*/*; git commit -qam Other; git switch -q main
tar cf src.tar src; sleep 1; git status -s
"""
_LINES = {
    "`git status`": "git status -s",
    "`git switch`, there and back": "git switch -q other; git switch -q main",
    "`tar -x` and `rm -r`": "mkdir out; tar xf src.tar -C out; rm -r out",
}


def _make_repository(top: Path) -> None:
    for number in range(_FILES):
        (folder := top / f"src/{number // 30}").mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_text(f"{'x' * 2000}{number}")
    subprocess.run(["sh", "-ec", _SET_UP], cwd=top, check=True)


def everyday(folder: Path) -> Iterator[Work]:
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    landlock = f"{US} at the landlock level"
    for name in ("auto", "landlock", "outside"):
        _make_repository(folder / name)
    for title, line in _LINES.items():
        task = command("sh", "-ec", f"{line}; echo done")
        contenders = []
        for name, level in ((US, "auto"), (landlock, "landlock")):
            policy = {"extends": "coding", "isolation": level, "filesystem": {"workspaces": [str(folder)]}}
            contenders.append(
                cavetrio(replace(task, policy=policy, arguments={"workspace": folder / level}), name)
            )
        contenders.append(floor(_OUTSIDE, spawning, task, (), str(folder / "outside")))
        yield Work(title, b"done\n", contenders, [within(1.2, _OUTSIDE), within(3, _OUTSIDE, who=landlock)])
