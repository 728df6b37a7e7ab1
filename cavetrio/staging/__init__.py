"""Finds the sources and the interpreter that workers may read, without running them. Runs in the host."""

from ..policy.compiling.plan import Interpreter, Staged
from .grants import source_read_grant
from .interpreter import find_interpreter
from .staged import stage

__all__ = ["Interpreter", "Staged", "find_interpreter", "source_read_grant", "stage"]
