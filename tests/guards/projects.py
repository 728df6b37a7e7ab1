"""A user's Git project, and a sandbox under `coding` beside it."""

import os
import subprocess
import time

from tests.support import write_files

SECRET = "hunter2-of-the-user"
# Commits made inside and outside get the same ids.
GIT_ENVIRONMENT = {
    **{f"GIT_{who}_{what}": value for who in ("AUTHOR", "COMMITTER") for what, value in
       (("NAME", "test"), ("EMAIL", "test@example.invalid"), ("DATE", "2030-01-01T00:00:00Z"))},
    "GIT_EDITOR": "true",
}  # fmt: skip


def on_host(top, line, *, check=True):
    """A shell line of the user's, outside any sandbox."""
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(
        ["sh", "-ec", line], cwd=top, env=environment | GIT_ENVIRONMENT, capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stderr
    return done


def make_project(top):
    """On `main`. The branch `other` changes one start-up file, adds one and removes one."""
    files = {
        ".gitignore": ".env\n.env.local\n.env.*.local\nnode_modules\n",
        ".env": SECRET,
        "app.txt": "one\n",
        "tests/.env.test": "MODE=test\n",
        ".vscode/tasks.json": "main's tasks\n",
        ".envrc": "main's envrc\n",
    }
    on_host(
        write_files(top, files),
        """
        git init -q -b main; git add -A; git commit -qm First; git switch -qc other
        echo "other's tasks" > .vscode/tasks.json; echo "other's servers" > .mcp.json; git rm -q .envrc
        echo MODE=other > tests/.env.test; git add -A; git commit -qm Other; git switch -q main
        """,
    )
    return top


class Project:
    def __init__(self, box, top):
        self.box, self.top = box, top

    def host(self, line, **options):
        return on_host(self.top, line, **options)

    def call(self, line):
        return self.box.run(["sh", "-ec", line], workspace=self.top, env=GIT_ENVIRONMENT)

    def works(self, line):
        """Its output. It must succeed, with nothing refused."""
        done = self.call(line)
        assert (done.exit_code, done.denials) == (0, ()), done.stderr
        return done.stdout.decode()

    def refused(self, result):
        return [os.path.relpath(each.target, self.top) for each in result.denials]

    def text(self, name):
        return (self.top / name).read_text()

    def has(self, name):
        return os.path.lexists(self.top / name)


def wait_for(events, word):
    """Read a stream's output up to `word`, and return it."""
    seen = b""
    while word.encode() not in seen:
        event = next(events)
        assert event.kind != "result", event.data
        seen += event.data if event.kind == "stdout" else b""
    return seen.decode()


def until(path):
    """A shell line that waits for the user's side, and writes nothing meanwhile."""
    return f"until [ -e {path} ]; do sleep 0.01; done"


def let_writes_end():
    """A call counts as writing for a moment after its last write."""
    time.sleep(0.5)
