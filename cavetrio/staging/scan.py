"""Reads one source file without running it: its code, its imports, and the order in which they happen."""

from __future__ import annotations

import ast
import marshal
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

# Calls and decorators that change nothing which a library reads on import. Each covers its attributes.
_HARMLESS = re.compile(
    r"""(cavetrio | typing | typing_extensions | dataclasses | enum | abc | functools | collections
    | itertools | contextlib\.(async)?contextmanager | contextvars\.ContextVar | re | string | textwrap
    | math | decimal | fractions | datetime | zoneinfo | struct | uuid | json\.(loads?|dumps)
    | random\.Random | time\.(time|monotonic) | threading\.(R?Lock|Event|local)
    | pathlib | os\.(path|getenv|getcwd|getpid|cpu_count|environ\.get)
    | logging\.(getLogger|basicConfig) | warnings\.(filterwarnings|simplefilter)
    | attrs? | msgspec | pydantic | annotated_types | matplotlib\.use | numpy\.random\.default_rng
    | builtins\.(bool|bytes|classmethod|dict|enumerate|float|frozenset|int|isinstance|len|list|max|min
        |object|property|range|set|sorted|staticmethod|str|sum|tuple|zip)
    )(\.|$)""",
    re.VERBOSE,
)
_PARSE_RETRIES = 10
_SILENCE: Any = ("ignore", None, Warning, re.compile("/"), 0)


class Import(NamedTuple):
    """One import in a source file."""

    module: str
    names: tuple[str, ...] = ()  # after `from module import`
    level: int = 0  # leading dots
    certain: bool = True  # False under a condition


class Scan(NamedTuple):
    """What was learnt from one source file: its compiled code and its imports."""

    code: bytes | None
    imports: list[Import]  # anywhere in the file
    opening: list[Import]  # at the top level, in order, until a statement that may affect a library
    interrupted: bool  # there is such a statement
    exported: tuple[str, ...]  # __all__


@contextmanager
def compiler_silenced() -> Iterator[None]:
    """Hide the compiler's warnings, which it reports under a file's path in place of a module's name.

    `catch_warnings` would swap the filters of every thread in the host.
    """
    filters: Any = warnings.filters
    filters.insert(0, _SILENCE)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_SILENCE)


def parse(source: bytes, path: str = "<unknown>") -> ast.Module:
    # CPython 3.11 keeps one depth count for all threads, and fails a parse that another has interrupted.
    for _ in range(_PARSE_RETRIES):
        with suppress(SystemError):
            return ast.parse(source, path)
    return ast.parse(source, path)


def scan(source: bytes, path: str) -> Scan:
    try:
        tree = parse(source, path)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Scan(None, [], [], True, ())  # importing it in the sandbox reports the fault
    try:
        code = marshal.dumps(compile(tree, path, "exec", dont_inherit=True, optimize=0))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        code = None
    imports = list(_statement_imports(tree.body))
    if b"import_module" in source or b"__import__" in source:
        imports += _literal_imports(tree)
    opening = _TopLevelScanner()
    interrupted = not opening.follow(tree.body, certain=True)
    return Scan(code, imports, opening.imports, interrupted, _exported(tree) if b"__all__" in source else ())


def _imports_of(node: ast.Import | ast.ImportFrom, certain: bool = True) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(alias.name, certain=certain) for alias in node.names]
    return [Import(node.module or "", tuple(alias.name for alias in node.names), node.level, certain)]


def _never_runs(node: ast.If) -> bool:
    match node.test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return True
        case ast.Compare(ast.Name(id="__name__"), [ast.Eq()], [ast.Constant(value="__main__")]):
            return True
    return False


def _statement_imports(body: list[ast.stmt]) -> Iterator[Import]:
    """Find the import statements at any depth. It skips expressions, which are most of a tree."""
    pending: list[Any] = list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from _imports_of(node)
        elif isinstance(node, ast.If) and _never_runs(node):
            pending += node.orelse
        elif hasattr(node, "body") or isinstance(node, ast.Match):
            for block in ("body", "orelse", "finalbody", "handlers", "cases"):
                pending += getattr(node, block, ())


def _literal_imports(tree: ast.Module) -> Iterator[Import]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        if getattr(node.func, "attr", getattr(node.func, "id", "")) not in ("import_module", "__import__"):
            continue
        arguments: dict[str | None, ast.expr] = dict(zip(("name", "package"), node.args, strict=False))
        arguments |= {keyword.arg: keyword.value for keyword in node.keywords}
        match arguments.get("name"), arguments.get("package"):
            case ast.Constant(value=str(name)), package:
                module = name.lstrip(".")
                level = len(name) - len(module)
                if level and isinstance(package, ast.Constant) and isinstance(package.value, str):
                    base = package.value.rsplit(".", level - 1)[0]
                    yield Import(f"{base}.{module}".rstrip("."))
                else:
                    yield Import(module, level=level)


def _exported(tree: ast.Module) -> tuple[str, ...]:
    names: list[str] = []
    for node in tree.body:
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if getattr(target, "id", "") == "__all__":
                constants = (item.value for item in ast.walk(node) if isinstance(item, ast.Constant))
                names += (value for value in constants if isinstance(value, str))
    return tuple(names)


class _TopLevelScanner:
    """A scanner of a module's top level, which runs while that only imports, defines and names things."""

    def __init__(self) -> None:
        self.imports: list[Import] = []
        self.bound: dict[str, str] = {}  # a name, and the dotted name that it was imported as

    def follow(self, body: list[ast.stmt], certain: bool, depth: int = 0) -> bool:
        return depth < 20 and all(self._statement(node, certain, depth + 1) for node in body)

    def _statement(self, node: ast.stmt, certain: bool, depth: int) -> bool:
        match node:
            case ast.Import() | ast.ImportFrom():
                self.imports += _imports_of(node, certain)
                self._bind(node)
                return True
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.bound[node.name] = "?"
                defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
                return all(map(self._harmless, node.decorator_list)) and self._inert(defaults)
            case ast.ClassDef():
                self.bound[node.name] = "?"
                return (
                    all(map(self._harmless, node.decorator_list))
                    and self._inert(node.bases)
                    and self.follow(node.body, certain, depth)
                )
            case ast.If() if _never_runs(node):
                return self.follow(node.orelse, certain, depth)
            case ast.If():
                return self._inert([node.test]) and self.follow(node.body + node.orelse, False, depth)
            case ast.Try():
                return (
                    self.follow(node.body, certain, depth)
                    and all(self.follow(handler.body, False, depth) for handler in node.handlers)
                    and self.follow(node.orelse, False, depth)
                    and self.follow(node.finalbody, certain, depth)
                )
            case ast.Assign() | ast.AnnAssign() | ast.Expr() | ast.Pass() | ast.Assert() | ast.Raise():
                return self._inert([node])
        return type(node).__name__ == "TypeAlias"

    def _bind(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.bound[alias.asname or alias.name] = f"{'.' * node.level}{node.module}.{alias.name}"
            elif alias.asname:
                self.bound[alias.asname] = alias.name
            else:
                top = alias.name.partition(".")[0]
                self.bound[top] = top

    def _harmless(self, callee: ast.expr) -> bool:
        """Whether calling this is harmless. A method of a harmless call's result, or of a literal, is too."""
        attributes: list[str] = []
        while isinstance(callee, ast.Attribute):
            attributes.insert(0, callee.attr)
            callee = callee.value
        if isinstance(callee, ast.Name):
            dotted = ".".join([self.bound.get(callee.id, f"builtins.{callee.id}"), *attributes])
            return bool(_HARMLESS.match(dotted)) or attributes[-1:] == ["setter"]
        return isinstance(callee, (ast.Call, ast.Constant)) and self._inert([callee])

    def _inert(self, nodes: list[Any]) -> bool:
        """Whether evaluating these stores only into plain names, and makes only harmless calls."""
        for root in nodes:
            for node in ast.walk(root):
                if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
                    return False
                if isinstance(node, ast.Call):
                    callee = node.func
                    while isinstance(callee, ast.Attribute):
                        callee = callee.value
                    # The walk reaches an inner call by itself.
                    if not isinstance(callee, ast.Call) and not self._harmless(node.func):
                        return False
        return True
