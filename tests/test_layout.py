"""Conventions that hold for every class in the package."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import cavetrio

pytestmark = pytest.mark.host_only

PACKAGE = Path(cavetrio.__file__).parent


@pytest.fixture(scope="module")
def classes() -> list[tuple[str, ast.ClassDef]]:
    """Each class definition, with its file and line."""
    return [
        (f"{path.relative_to(PACKAGE)}:{node.lineno}", node)
        for path in sorted(PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    ]


def test_every_class_has_a_docstring(classes: list[tuple[str, ast.ClassDef]]) -> None:
    assert [f"{place} {node.name}" for place, node in classes if not ast.get_docstring(node)] == []


def test_no_name_is_given_to_two_classes(classes: list[tuple[str, ast.ClassDef]]) -> None:
    places = defaultdict(list)
    for place, node in classes:
        places[node.name.lstrip("_")].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
