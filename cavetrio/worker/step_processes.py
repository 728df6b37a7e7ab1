"""Lets the processes of `multiprocessing` run what steps define. It is imported along with that package.

Pickle sends a function's name, and a step has no file in which another process could look that up. So a
process that was spawned, or was forked before the definition, is sent the code.
"""

from __future__ import annotations

import weakref
from typing import Any

from .by_value import DEFINITIONS, is_definition, main_names, reduce_by_value

# By process, the definitions that it was forked with, by id.
_inherited: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def adapt_multiprocessing(context: Any) -> None:
    # As before Python 3.14: a fork starts at once, and shares the variables without copying them.
    context._default_context._default_context = context._concrete_contexts["fork"]
    launch = context.ForkProcess._Popen

    def fork(process: Any) -> Any:
        defined = [each for each in list(main_names().values()) if issubclass(type(each), DEFINITIONS)]
        _inherited[process] = {id(each): each for each in defined}
        return launch(process)

    def reduce(_: object, value: Any) -> Any:
        is_lacking = is_definition(value) and not _can_be_named(value, context)
        return reduce_by_value(value) if is_lacking else NotImplemented

    context.ForkProcess._Popen = staticmethod(fork)
    context.reduction.ForkingPickler.reducer_override = reduce


def _can_be_named(definition: Any, context: Any) -> bool:
    """Whether each process that may get this pickle would find the definition by its name."""
    name, _, inner = definition.__qualname__.partition(".")
    outermost = main_names().get(name)
    if "<" in inner or not (inner or outermost is definition) or context.get_spawning_popen():
        return False
    living = (each for each in list(context.process._children) if each._popen.returncode is None)
    return all(id(outermost) in _inherited.get(each, ()) for each in living)
