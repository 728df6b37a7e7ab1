"""The magics that start programs. A policy that allows none refuses them as it does `subprocess`."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from ..shutdown import flush_output
from .call import MagicCall, UsageError


class Lines(list[str]):
    """A command's output, with the attributes of IPython's `SList`."""

    @property
    def s(self) -> str:
        return " ".join(self)

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def l(self) -> list[str]:  # noqa: E743
        return list(self)


def system(call: MagicCall) -> None:
    """`!command`, and aliases such as `%ls`. As in a shell, a failure stops nothing."""
    command = f"{call.name.lstrip('%!')} {call.expanded()}".strip()
    if status := _note(call, _run(_in_shell(command))):
        print(f"[exit code {status}]", file=sys.stderr)


def output_of(call: MagicCall) -> Lines:
    """`lines = !command`, which takes both streams."""
    done = subprocess.run(_in_shell(call.expanded()), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    _note(call, done.returncode)
    return Lines(done.stdout.decode(errors="replace").splitlines())


def install(call: MagicCall) -> None:
    """`%pip` and `%uv`, for the steps' own interpreter whatever PATH says."""
    python = shlex.quote(sys.executable)
    program = f"{python} -m pip" if call.name == "%pip" else f"UV_PYTHON={python} uv"
    _check(call, _run(_in_shell(f"{program} {call.expanded()}")))


def script(call: MagicCall) -> None:
    """`%%bash` and its like, whose program reads the body from stdin."""
    words = shlex.split(call.expanded())
    raises = "--no-raise-error" not in words
    program = {"%%script": [], "%%python": [sys.executable]}.get(call.name, [call.name.lstrip("%")])
    if not (argv := [*program, *(word for word in words if word != "--no-raise-error")]):
        raise call.misused("PROGRAM [ARGUMENT...]")
    if unknown := {"--bg", "--out", "--err", "--proc"}.intersection(argv):
        raise UsageError(f"{call.name} has no option {min(unknown)}. Use `subprocess` for that.")
    status = _run(argv, input=f"{call.body}\n".encode())
    _check(call, status) if raises else _note(call, status)


def _in_shell(command: str) -> list[str]:
    return [shutil.which("bash") or "/bin/sh", "-c", command]


def _run(argv: list[str], **options: Any) -> int:
    flush_output()
    if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
        return subprocess.run(argv, **options).returncode
    # The step has redirected them. Files, as pipes would wait for what the command leaves running.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        status = subprocess.run(argv, stdout=stdout, stderr=stderr, **options).returncode
        for file, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
            file.seek(0)
            stream.write(file.read().decode(errors="replace"))
    return status


def _note(call: MagicCall, status: int) -> int:
    call.names["_exit_code"] = status
    return status


def _check(call: MagicCall, status: int) -> None:
    if _note(call, status):
        raise subprocess.CalledProcessError(status, f"{call.name} {call.arguments}".strip())
