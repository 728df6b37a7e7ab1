"""Sections of a policy share a template wherever that gives its code nothing new."""

import socket

import pytest

from cavetrio import LimitExceeded, open_sandbox_sync
from tests.support import descendants, write_files

TOOL = """
@tool
def {name}(code: str = ""):
    exec(code, names := {{}})
    return [preloaded.IDENTITY, names.get("result")]
"""
PRELOADED = """
import os
IDENTITY = os.urandom(8).hex()
try:
    SEEN = open({path!r}).read()
except OSError:
    SEEN = None
"""


@pytest.fixture
def opening(tmp_path):
    """Opens a sandbox with a tool for each section. A tool returns its template's identity, and `result`."""
    write_files(tmp_path / "data", {"file": "granted"})

    def open_with(sections):
        tools = "import preloaded\nfrom cavetrio import tool\n" + "".join(
            TOOL.format(name=n) for n in sections
        )
        files = {"tools.py": tools, "preloaded.py": PRELOADED.format(path=str(tmp_path / "data/file"))}
        policy = {"sources": {"preload": ["preloaded"]}, "tools": sections}
        return open_sandbox_sync(write_files(tmp_path / "project", files) / "tools.py", policy=policy)

    return open_with


def run(box, tool, code=""):
    return box.call(tool, {"code": code})


@pytest.mark.parametrize("limit", ["timeout", "memory"])
def test_thirty_tools_with_a_limit_each_need_under_forty_processes(opening, limit):
    values = [f"{100 + number}{'s' if limit == 'timeout' else 'MiB'}" for number in range(30)]
    before = len(descendants())
    with opening({f"tool{number}": {"limits": {limit: value}} for number, value in enumerate(values)}) as box:
        templates = {run(box, tool).value[0] for tool in [*box.tools] * 2}
        assert (len(box.tools), len(templates)) == (30, 1)
        assert len(descendants()) - before < 40


def test_p7_each_tool_of_a_shared_template_has_its_own_limits(opening):
    narrow = {"timeout": "2s", "memory": "64MiB", "disk": "1MiB", "output": "1KiB"}
    with opening({"narrow": {"limits": narrow}, "wide": {}}) as box:
        assert run(box, "narrow").value[0] == run(box, "wide").value[0]
        for name, code in {
            "timeout": "import time; time.sleep(2.5)",
            "memory_limit": "import time; held = b'x' * (128 << 20); time.sleep(0.3)",
            "disk_limit": "open('made', 'wb').write(b'x' * (4 << 20))",
        }.items():
            run(box, "wide", code)
            with pytest.raises(LimitExceeded, match=f"cave_sandbox_{name}"):
                run(box, "narrow", code)
        assert [run(box, tool, "print('x' * 5000)").truncated for tool in box.tools] == [("stdout",), ()]


def test_p4_each_tool_of_a_shared_template_has_its_own_destinations(opening):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"first": first.getsockname()[1], "second": second.getsockname()[1]}
        addresses = [server.getsockname() for server in (first, second)]
        code = f"import socket; result = [socket.socket().connect_ex(each) == 0 for each in {addresses}]"
        with opening(
            {name: {"network": {"allow": [f"127.0.0.1:{port}"]}} for name, port in ports.items()}
        ) as box:
            (one, reached), (other, reached_by_other) = (run(box, tool, code).value for tool in ports)
    assert (one, reached, reached_by_other) == (other, [True, False], [False, True])


def test_p2_preloaded_code_never_runs_with_another_sections_grants(opening, tmp_path):
    code = "import preloaded; result = preloaded.SEEN"
    with opening({"reader": {"filesystem": {"read": [str(tmp_path / "data")]}}, "other": {}}) as box:
        (one, seen), (other, seen_by_other) = (run(box, tool, code).value for tool in box.tools)
    assert one != other
    assert (seen, seen_by_other) == ("granted", None)


@pytest.mark.parametrize(
    "section", [{"env": {"A": "b"}}, {"subprocesses": True}, {"syscalls": {"deny": ["mknodat"]}}]
)
def test_what_a_template_holds_itself_takes_another_template(opening, section):
    with opening({"own": section, "other": {}}) as box:
        assert run(box, "own").value[0] != run(box, "other").value[0]
