"""A function's parameters as JSON: their schema, and the check that turns them into arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from ..wire.objects import loaded_class
from .annotations import names_for_function, read_signature
from .docstrings import as_description
from .hints import Compiler
from .records import Layout, Record, declared
from .schemas import schema_of
from .values import NO_DEFAULT, InvalidParameters

__all__ = ["InvalidParameters", "Signature"]


class Signature:
    """A function's parameters, which it describes and binds as JSON.

    Hints are read on first use, so they may name classes that the module defines further down.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, got {type(function).__name__}")
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{self._name}() is a generator: return a list instead of yielding")
        self._record: Record | None = None

    def describe(self) -> dict[str, Any]:
        record = self._record or self._compile()
        try:
            input_schema = schema_of(record)
        except Exception as error:  # pydantic raises its own kinds
            raise TypeError(f"the parameters of {self._name}() have no JSON Schema: {error}") from None
        output_schema = None
        if self._returns is not inspect.Signature.empty:
            with suppress(Exception):  # a result is sent by what it is, so its hint may be anything
                output_schema = (
                    schema_of(Compiler(self._namespace, output=True).compile(self._returns)) or None
                )
        return {
            "description": as_description(self._docstring),
            "input_schema": input_schema,
            "output_schema": output_schema,
        }

    def prepare(self) -> None:
        """Do ahead of the call what `bind` would do first. Any fault is left for `bind` to report."""
        with suppress(Exception):
            if self._record is None:
                self._compile()

    def bind(self, params: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check and convert decoded JSON into arguments, or raise `InvalidParameters`."""
        record = self._record or self._compile()
        try:
            keywords = record.convert(params, {})
        except RecursionError:
            raise InvalidParameters("the parameters are nested too deeply") from None
        for name, make in self._defaults:
            if name not in keywords:
                keywords[name] = make()
        return tuple(map(keywords.pop, self._positional)), keywords

    def by_name(self, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """The parameters for `bind`, of a call that passed some by position."""
        if self._record is None:
            self._compile()
        names = [each.name for each in self._declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if len(arguments) > len(names):
            raise InvalidParameters(f"it takes {len(names)} positional arguments, and got {len(arguments)}")
        named = dict(zip(names, arguments, strict=False))
        if twice := named.keys() & keywords.keys():
            raise InvalidParameters(f"it got two values for {min(twice)!r}")
        return named | keywords

    def _compile(self) -> Record:
        try:
            signature = read_signature(self._function)
        except (ValueError, NameError) as error:
            raise TypeError(f"the signature of {self._name}() cannot be read: {error}") from None
        inner = inspect.unwrap(self._function)
        while isinstance(inner, partial):
            inner = inspect.unwrap(inner.func)
        self._docstring = inner.__doc__ if isinstance(self._function, partial) else self._function.__doc__
        self._namespace = names_for_function(inner)
        self._declared = list(signature.parameters.values())
        self._returns = signature.return_annotation
        self._positional: list[str] = []
        self._defaults: list[tuple[str, Callable[[], Any]]] = []  # those that Python would not fill in
        self._record = self._parameters(self._declared)
        return self._record

    def _parameters(self, parameters: list[inspect.Parameter]) -> Record:
        compiler = Compiler(self._namespace)
        fields, shapes, extra = [], [], None
        docstrings = [self._docstring]
        for parameter in parameters:
            name = parameter.name
            hint = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = NO_DEFAULT if parameter.default is parameter.empty else parameter.default
            try:
                if parameter.kind is parameter.VAR_POSITIONAL:
                    # `*args, **kwargs` is how a decorator passes everything on, and names are enough for it.
                    if parameters[-1].kind is not parameter.VAR_KEYWORD:
                        raise TypeError(f"parameters are passed by name, so take a list instead of *{name}")
                elif parameter.kind is not parameter.VAR_KEYWORD:
                    fields.append(declared(name, name, hint, default))
                    shapes.append(compiler.field(fields[-1]))
                elif unpacked := self._unpacked(hint):
                    record = compiler.unpacked(unpacked)
                    fields += (field for field, _ in record.fields.values())
                    shapes += (shape for _, shape in record.fields.values())
                    extra = record.extra
                    docstrings += record.docstrings
                else:
                    extra = compiler.compile(hint)
            except Exception as error:  # evaluating a class's annotations may raise anything
                raise TypeError(f"parameter {name!r} of {self._name}(): {error}") from None
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            if isinstance(default, loaded_class("pydantic.fields", "FieldInfo")):
                self._defaults.append((name, partial(default.get_default, call_default_factory=True)))
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                self._defaults.append((name, partial(getattr, parameter, "default")))
        return Record(Layout(fields, dict), shapes, extra, docstrings, "parameter")

    def _unpacked(self, hint: Any) -> Any:
        """The `Options` of `**options: Unpack[Options]`."""
        if isinstance(hint, str) and "Unpack[" in hint:
            hint = eval(hint, self._namespace)
        return get_args(hint)[0] if getattr(hint, "__name__", "") == "Unpack" else None
