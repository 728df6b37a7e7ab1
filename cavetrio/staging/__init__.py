"""Finds the sources and the interpreter that workers may read, without running them. Runs in the host."""

from .grants import source_read_grant
from .interpreter import Interpreter, find_interpreter
from .staged import Staged, stage

__all__ = ["Interpreter", "Staged", "find_interpreter", "source_read_grant", "stage"]
