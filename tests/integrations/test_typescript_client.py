"""The official TypeScript clients, which scripts/test installs. They check results against `outputSchema`."""

import json
import subprocess

import pytest

from tests.sandbox.environments import CHECKOUT
from tests.support import CLI, write_files

CLIENT = (CHECKOUT / "tests/integrations/typescript/client.mjs").read_text()
INSTALLED = CHECKOUT / ".venv/typescript"
PRELUDE = """
from datetime import *
from typing import Annotated, Literal
from uuid import UUID
import msgspec, pydantic
from cavetrio import tool

class Visit(pydantic.BaseModel):
    kind: Literal["visit"] = "visit"
    at: datetime
    url: pydantic.AnyUrl
    format: tuple[int, str]

class Other(pydantic.BaseModel):
    kind: Literal["other"] = "other"

class Log(pydantic.BaseModel):
    last: Annotated[Visit | Other, pydantic.Field(discriminator="kind")]
"""
VISIT = {"kind": "visit", "at": "2030-01-02T00:00:00", "url": "http://a.example/a|b", "format": [1, "a"]}
# By tool: its return hint, what it returns, and what must arrive.
RESULTS = {
    "naive": ("datetime", "datetime(2030, 1, 2, 3)", "2030-01-02T03:00:00"),
    "aware": ("datetime", "datetime(2030, 1, 2, tzinfo=UTC)", "2030-01-02T00:00:00+00:00"),
    "clock": ("list[time | None]", "[time(9, 30)]", ["09:30:00"]),
    "lapse": ("timedelta", "timedelta(seconds=-1.5)", "-PT1.5S"),
    "subclass": ("date", "datetime(2030, 1, 2)", "2030-01-02T00:00:00"),
    "keys": ("list[dict[time, int]]", "[{time(9): 1}]", [{"09:00:00": 1}]),
    "mixed": ("tuple[int, str]", "1, 'a'", [1, "a"]),
    "python_pattern": ("Annotated[str, msgspec.Meta(pattern='(?P<word>a)')]", "'a'", "a"),
    "out_of_bounds": ("Annotated[int, msgspec.Meta(le=5)]", "6", 6),
    "model": (
        "list[Log]",
        "[Log(last=Visit(at=datetime(2030, 1, 2), url='http://a.example/a|b', format=(1, 'a')))]",
        [{"last": VISIT}],
    ),
}
TOO_SHORT = "@tool\ndef too_short() -> tuple[int, int]: return (1,)"


@pytest.mark.parametrize("version", ["1", "2"])
def test_no_result_is_thrown_away(tmp_path, version):
    tools = (f"@tool\ndef {name}() -> {hint}: return {value}" for name, (hint, value, _) in RESULTS.items())
    write_files(tmp_path, {"tools.py": "\n".join([PRELUDE, *tools, TOO_SHORT])})
    command = [
        "node",
        "--input-type=module",
        "--eval",
        CLIENT,
        "--",
        version,
        *CLI,
        "mcp",
        tmp_path / "tools.py",
    ]
    done = subprocess.run(command, cwd=INSTALLED, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert "not of the type that it declares. It was:\n[1]" in str(
        outcomes.pop("too_short")["content"][0]["text"]
    )
    arrived = {name: outcome.get("structuredContent", outcome) for name, outcome in outcomes.items()}
    assert arrived == {name: {"result": value} for name, (_, _, value) in RESULTS.items()}
