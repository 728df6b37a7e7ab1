"""Reads a repository's objects through the host's `git`, confined, and believes only what matches its id."""

from __future__ import annotations

import hashlib
import os
import resource
import socket
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, Self

from ...linux import landlock, prctl
from ...policy.compiling import baseline
from ...policy.compiling.programs import interpreters_of
from .files import LARGEST, is_shortage

_TIMEOUT = 10.0  # seconds; a call may have put a FIFO among the objects
_MOST_MEMORY = 2 << 30
_LONGEST_HEADER = 200
_ENVIRONMENT = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",
}
FOLDER_MODE, LINK_MODE = b"40000", b"120000"


def object_id(kind: bytes, data: bytes, like: str) -> str:
    """Compute an object's id, with the same hash function as the id `like`."""
    digest = hashlib.sha1(usedforsecurity=False) if len(like) == 40 else hashlib.sha256()
    digest.update(b"%b %d\0%b" % (kind, len(data), data))
    return digest.hexdigest()


class ConfinedGit:
    """A `git` that can read one repository and nothing else of the user's, and can start no other program."""

    def __init__(self, program: str, repository: str, also_read: Iterable[str], *arguments: str) -> None:
        installation = os.path.dirname(os.path.dirname(program))
        readable = (repository, *also_read, *baseline.system_paths(), f"{installation}/lib")
        rules = [(path, landlock.READ) for path in readable]
        rules += [(path, landlock.READ | landlock.EXECUTE) for path in (program, *interpreters_of(program))]
        rules = [(path if path == repository else os.path.realpath(path), rights) for path, rights in rules]
        self._rules = [*rules, (os.devnull, landlock.DEVICE)]
        self._command = [program, f"--git-dir={repository}", *arguments]
        self._failure: OSError | None = None
        self._started, self._closed = threading.Event(), threading.Event()
        self.stdin, theirs = socket.socketpair()  # writing to a pipe could kill a host with SIGPIPE
        theirs.setblocking(True)
        self._thread = threading.Thread(target=self._run, args=[theirs], name="cavetrio git", daemon=True)
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(self.stdin)
            self._thread.start()
            self._started.wait()
            if self._failure:
                raise self._failure
            on_failure.pop_all()

    def _run(self, theirs: socket.socket) -> None:
        """Confine this thread, start Git from it, and kill Git on closing or after the timeout.

        Landlock holds for one thread and its children, so the rest of the host stays unconfined.
        """
        try:
            prctl.forbid_new_privileges()
            landlock.enforce(landlock.make_ruleset(landlock.kernel_abi(), self._rules))
            self.process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=_ENVIRONMENT,
                start_new_session=True,
            )
        except OSError as error:
            self._failure = error
            return
        finally:
            self._started.set()
        with suppress(OSError):
            resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
        self._closed.wait(_TIMEOUT)
        self.process.kill()

    @property
    def stdout(self) -> IO[bytes]:
        assert self.process.stdout
        return self.process.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        with self.process:  # reaps it
            self.stdin.close()


class Objects:
    """The objects of one repository. One that cannot be read, for whatever reason, counts as missing."""

    def __init__(self, git: ConfinedGit) -> None:
        """`git` runs `cat-file --batch`."""
        self._git = git
        self._trees: dict[str, dict[bytes, tuple[bytes, str]]] = {}
        self._commits: dict[str, tuple[str, list[str]]] = {}

    def read(self, name: str) -> tuple[bytes, bytes] | None:
        """Read an object's kind and contents."""
        answers = self._git.stdout
        try:
            self._git.stdin.send(name.encode() + b"\n", socket.MSG_NOSIGNAL)
            _, kind, size = answers.readline(_LONGEST_HEADER).split()
            if int(size) > LARGEST:
                self._git.process.kill()
                return None
            data = answers.read(int(size) + 1)[:-1]
        except ValueError:  # "NAME missing"
            return None
        except OSError as error:
            if is_shortage(error):
                raise
            return None
        return (kind, data) if object_id(kind, data, name) == name else None

    def commits(self, tips: Iterable[str], most: int) -> Iterator[str]:
        """The trees of these commits or tags, and then of their ancestors, the nearest first."""
        queue = list(tips)
        seen = set(queue)
        for name, _ in zip(queue, range(most), strict=False):
            tree, parents = self._commits.get(name) or self._commits.setdefault(name, self._commit(name))
            queue += [parent for parent in parents if parent not in seen]
            seen.update(parents)
            if tree:
                yield tree

    def _commit(self, name: str) -> tuple[str, list[str]]:
        kind, data = self.read(name) or (b"", b"")
        header = data.partition(b"\n\n")[0].decode("latin-1") if kind in (b"commit", b"tag") else ""
        fields = [line.partition(" ")[::2] for line in header.split("\n")]
        tree = next((value for key, value in fields if key == "tree"), "")
        return tree, [value for key, value in fields if key in ("parent", "object")]

    def find(self, tree: str, path: str) -> tuple[bytes, str] | None:
        """The mode and the id of what a tree has at a relative path."""
        found: tuple[bytes, str] | None = (FOLDER_MODE, tree)
        for name in os.fsencode(path).split(b"/"):
            if not found or found[0] != FOLDER_MODE:
                return None
            if found[1] not in self._trees:
                self._trees[found[1]] = dict(self._entries(found[1]))
            found = self._trees[found[1]].get(name)
        return found

    def _entries(self, tree: str) -> Iterator[tuple[bytes, tuple[bytes, str]]]:
        kind, data = self.read(tree) or (b"", b"")
        at, size = 0, len(tree) // 2
        while kind == b"tree" and (end := data.find(b"\0", at)) > 0:
            mode, _, name = data[at:end].partition(b" ")
            at = end + 1 + size
            yield name, (mode, data[end + 1 : at].hex())
