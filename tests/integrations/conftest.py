import os

import pytest

from tests.support import write_files

# Read as the frameworks are imported. Nothing here may talk to a tracing service.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OTEL_SDK_DISABLED="true",
)

TOOLS = """
import ctypes, dataclasses, pathlib, time
from cavetrio import ToolError, progress, tool

@dataclasses.dataclass
class Point:
    x: int

@tool
def word_count(text: str, top: int = 3) -> dict[str, int]:
    '''Count the words of a text.

    Letter case matters.

    Args:
        top: How many to look at.
    '''
    if not text:
        raise ToolError("empty_text", "nothing to count")
    return {word: text.split().count(word) for word in text.split()[:top]}

@tool(effect="write")
def points(count: int) -> list[Point]:
    return [Point(x) for x in range(count)]

@tool(effect="external")
def echo(config: str, name: str = "", self: str = "", run_manager: str = ""):
    return config + name + self + run_manager

@tool
def evaluate(code: str) -> dict:
    return eval(code)

@tool
def number(code: str) -> int:
    return eval(code)

@tool
def draw():
    pathlib.Path("chart.png").write_bytes(b"\\x89PNG\\r\\n\\x1a\\npixels")
    return "drawn"

@tool
def hang(marker: str):
    ctypes.CDLL(None).prctl(15, marker.encode(), 0, 0, 0)  # the process's name
    time.sleep(60)

@tool
def report():
    progress(1, 2, "half")
    progress("only words")
    progress(float("nan"), 10**400, "odd \\ud800")
    progress(2, 2)
    progress(1e17), progress(1e17)
"""


@pytest.fixture(scope="session")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("entry"), {"tools.py": TOOLS}) / "tools.py"
