"""An agent's everyday commands, in a Git repository with one `.env` that is ignored and hidden.

The repository holds the interpreter's standard library, which is real code that every machine has.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..contenders.floors import floor, spawning
from ..contenders.ours import cavetrio
from ..contenders.peers import SANDLOCK, sandlock_in
from ..contenders.task import command
from ..model import US, Work
from ..targets import faster, within

_OUTSIDE = "no sandbox"
_LANDLOCK = f"{US} at the landlock level"
_SET_UP = """
git init -q -b main; git config user.name a; git config user.email a@example.invalid
printf '.env\\n*.tar\\n' > .gitignore; echo KEY=1 > .env
printf '#include <stdio.h>\\nint main(void) { return puts("done") < 0; }\\n' > main.c
git add -A; git commit -qm First
git switch -qc other; find src -name '[a-e]*.py' -exec sed -i 1i# {} +; git commit -qam Other
git switch -q main; git gc -q; tar cf src.tar src; sleep 1; git status -s
"""
_LINES = {
    "`git status`": "git status -s",
    "`grep -r`": "test $(grep -rl 'def main' src | wc -l) -gt 0",
    "`git switch`, there and back": "git switch -q other; git switch -q main",
    "`tar -x` and `rm -r`": "mkdir out; tar xf src.tar -C out; rm -r out",
    "`gcc`": "gcc -O2 main.c -o main; ./main >/dev/null; rm main",
    "`import pandas`": f"{sys.executable} -c 'import pandas'",
}


def _make_repository(top: Path) -> None:
    left_out = shutil.ignore_patterns("site-packages", "__pycache__", "lib-dynload", "config-*")
    shutil.copytree(sysconfig.get_path("stdlib"), top / "src", ignore=left_out, ignore_dangling_symlinks=True)
    subprocess.run(["sh", "-ec", _SET_UP], cwd=top, check=True)


def everyday(folder: Path) -> Iterator[Work]:
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    for name in ("auto", "landlock", "sandlock", "outside"):
        _make_repository(folder / name)
    for title, line in _LINES.items():
        task = command("sh", "-ec", f"{line}; echo done")
        contenders = []
        for name, level in ((US, "auto"), (_LANDLOCK, "landlock")):
            policy = {"extends": "coding", "isolation": level, "filesystem": {"workspaces": [str(folder)]}}
            contenders.append(
                cavetrio(replace(task, policy=policy, arguments={"workspace": folder / level}), name)
            )
        contenders.append(sandlock_in(folder / "sandlock", task, denied=".env"))
        contenders.append(floor(_OUTSIDE, spawning, task, (), str(folder / "outside")))
        targets = [
            within(1.2, _OUTSIDE),
            within(3, _OUTSIDE, who=_LANDLOCK),
            faster(1, SANDLOCK, who=_LANDLOCK),
        ]
        yield Work(title, b"done\n", contenders, targets)
