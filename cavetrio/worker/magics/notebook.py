"""The magics that work on a step's own folder, variables and output."""

from __future__ import annotations

import io
import os
import re
import reprlib
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

from .call import MagicCall, UsageError


class Captured(NamedTuple):
    """What `%%capture NAME` has kept."""

    stdout: str
    stderr: str

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)


def change_folder(call: MagicCall) -> None:
    options, words = call.words("q")
    folder, before = " ".join(words) or "~", os.path.abspath(os.curdir)
    os.chdir(os.environ.get("OLDPWD", before) if folder == "-" else os.path.expanduser(folder))
    os.environ.update(OLDPWD=before, PWD=os.getcwd())
    if "-q" not in options:
        print(os.getcwd())


def environment(call: MagicCall) -> dict[str, str] | str | None:
    """`%env` lists the variables, `%env NAME` gives one, and `%env NAME=VALUE` sets it."""
    name, *value = re.split(r"\s*=\s*|\s+", call.expanded(), maxsplit=1)
    if value:
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None
    if name and name not in os.environ:
        raise UsageError(f"{name} is not set. To set it: %env {name}=VALUE")
    return os.environ[name] if name else dict(os.environ)


def write_file(call: MagicCall) -> None:
    options, words = call.words("a", "append")
    if len(words) != 1:
        raise call.misused("[-a] FILE")
    path, body = os.path.expanduser(words[0]), call.body or ""
    verb = "Writing" if not os.path.exists(path) else "Appending to" if options else "Overwriting"
    with open(path, "a" if options else "w", encoding="utf-8") as file:
        file.write(body if body.endswith("\n") or not body else body + "\n")
    print(verb, path)


def run_file(call: MagicCall) -> None:
    """`%run` runs a script as the main module, and keeps its variables. With `-i` it sees the step's."""
    import runpy

    options, words = call.words("i")
    if not words:
        raise call.misused("[-i] FILE [ARGUMENT...]")
    argv, sys.argv, folder = sys.argv, words, os.path.dirname(os.path.abspath(words[0]))
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(words[0], _variables(call) if options else None, "__main__")
        call.names.update({name: each for name, each in names.items() if not name.startswith("__")})
    except SystemExit as leaving:
        if leaving.code:
            raise
    finally:
        sys.argv = argv
        sys.path.remove(folder)


def capture(call: MagicCall) -> None:
    options, words = call.words("", "no-stdout", "no-stderr")
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(sys.stdout if "--no-stdout" in options else stdout),
        redirect_stderr(sys.stderr if "--no-stderr" in options else stderr),
    ):
        call.prepare(call.body or "", 1)()
    call.names.update(dict.fromkeys(words, Captured(stdout.getvalue(), stderr.getvalue())))


def list_variables(call: MagicCall) -> None:
    for name, value in sorted(_variables(call).items()):
        print(
            *([name] if call.name == "%who" else [name, type(value).__name__, reprlib.repr(value)]), sep="\t"
        )


def reset(call: MagicCall) -> None:
    if call.words("fs")[1]:
        raise call.misused("-f")
    for name in _variables(call):
        del call.names[name]


def describe(call: MagicCall) -> None:
    """`name?`"""
    import pydoc

    print(pydoc.plain(pydoc.render_doc(call.prepare(call.arguments, 0)())))


def choose_backend(call: MagicCall) -> None:
    """`%matplotlib`. Whichever backend it names, figures come back as images, as with `inline`."""
    if call.words()[1] not in ([], ["inline"], ["agg"]):
        print("There is no screen, so figures are shown as with `%matplotlib inline`.", file=sys.stderr)


def configure(call: MagicCall) -> None:
    """`%config`. Notebooks open with settings for how things look, which must not stop the step."""
    print(f"%config has no effect in a step: {call.arguments}", file=sys.stderr)


def _variables(call: MagicCall) -> dict[str, Any]:
    return {name: value for name, value in call.names.items() if not name.startswith("_")}
