"""The magics that exist, and what connects them to a session's steps."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Callable
from typing import Any

from ..displays import Displays
from ..installs import Installs
from . import notebook, processes, syntax, timing
from .autoreload import Autoreload
from .call import MagicCall

Evaluate = Callable[[ast.Module, str, dict[str, Any]], Any]

_MARKUP = {
    "%%html": "text/html",
    "%%markdown": "text/markdown",
    "%%latex": "text/latex",
    "%%svg": "image/svg+xml",
}
_STATELESS: dict[str, Callable[[MagicCall], Any]] = {
    "! %ls %cat %cp %mv %rm %mkdir": processes.system,
    "!! %sx": processes.output_of,
    "%pip %uv": processes.install,
    "%%bash %%sh %%python %%script": processes.script,
    "%time %%time": timing.time_once,
    "%timeit %%timeit": timing.time_often,
    "%prun %%prun": timing.profile,
    "%cd": notebook.change_folder,
    "%pwd": lambda _: os.getcwd(),
    "%env %set_env": notebook.environment,
    "%%writefile %%file": notebook.write_file,
    "%run": notebook.run_file,
    "%%capture": notebook.capture,
    "%who %whos": notebook.list_variables,
    "%reset": notebook.reset,
    "%pinfo": notebook.describe,
    "%matplotlib": notebook.choose_backend,
    "%config": notebook.configure,
}


class Magics:
    """Parses the steps that are not plain Python, and carries out their magics."""

    def __init__(self, evaluate: Evaluate, displays: Displays, installs: Installs) -> None:
        self.autoreload = Autoreload()
        self._evaluate = evaluate
        self._installs = installs
        groups: dict[str, Callable[[MagicCall], Any]] = _STATELESS | {
            "%load_ext %reload_ext": self.autoreload.load_extension,
            "%autoreload": self.autoreload.set_mode,
            " ".join(_MARKUP): lambda call: displays.display({_MARKUP[call.name]: call.body}, raw=True),
        }
        self._by_name = {name: magic for names, magic in groups.items() for name in names.split()}
        setattr(builtins, syntax.CALL, self._call)

    def parse(self, source: str, file: str) -> ast.Module:
        """`file` names the step that `source` is, or is a part of."""
        written = syntax.split_lines("".join(linecache.getlines(file)))
        try:
            lines = syntax.translate(source, self._by_name)
        except syntax.UnknownMagic as error:
            raise SyntaxError(str(error), (file, error.line, None, written[error.line - 1])) from None
        tree = compile("\n".join(lines), file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        syntax.cover_whole_lines(tree, lines, written)
        return tree

    def _call(self, name: str, arguments: str, body: str | None = None) -> Any:
        frame = sys._getframe(1)
        file, line, names = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        if frame.f_locals is not names:
            names = {**names, **frame.f_locals}

        def prepare(source: str, lines_down: int) -> Callable[[], Any]:
            tree = self.parse("\n" * (line + lines_down - 1) + source, file)
            return lambda: self._evaluate(tree, file, names)

        try:
            return self._by_name[name](MagicCall(name, arguments, body, names, prepare))
        finally:
            self._installs.refresh()  # so that the next line imports what this one has upgraded
