"""Tools that move bytes and events, and do nothing with them."""

import sys
from pathlib import Path

from cavetrio import progress, tool


@tool
def take_text(text: str) -> int:
    return len(text)


@tool
def give_text(size: int) -> str:
    return "x" * size


@tool
def echo_records(records: list[dict[str, int | str]]) -> list[dict[str, int | str]]:
    return records


@tool
def give_stdout(size: int) -> None:
    sys.stdout.buffer.write(b"x" * size)


@tool
def take_file() -> int:
    return len(Path("data").read_bytes())


@tool
def give_file(size: int) -> None:
    Path("data").write_bytes(b"x" * size)


@tool
def report(times: int) -> None:
    for done in range(1, times + 1):
        progress(done, times)


@tool
def read_each(paths: list[str]) -> list[str]:
    def read(path: str) -> str:
        try:
            return Path(path).read_text()
        except OSError:
            return "refused"

    return [read(path) for path in paths]
