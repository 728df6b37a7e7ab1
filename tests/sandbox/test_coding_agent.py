"""The manual's coding agent does a whole job in one session, and the host is left with just its commit."""

import asyncio
import os
import subprocess
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tests.sandbox.pages import DOCS

EXAMPLE = DOCS / "examples/coding_agent"


def git(repository, *words):
    return subprocess.check_output(["git", "-C", repository, *words], text=True).splitlines()


def working_in(folder):
    """The processes whose current folder it is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if os.path.samefile(link, folder):
                found.append(link.parent.name)
    return found


def test_it_fixes_the_project_and_leaves_nothing_running(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    agent, repository = import_module("agent"), tmp_path / "shop"
    script, answers, still_running = agent.scripted_model(), [], []

    def watched_model():
        with suppress(StopIteration):
            action = next(script)
            while True:
                answers.append((yield action))
                action = script.send(answers[-1])
        still_running.extend(working_in(repository))

    monkeypatch.setattr(agent, "scripted_model", watched_model)
    agent.make_repository(repository)
    with agent.package_index() as index:
        asyncio.run(agent.main(repository, index))

    listing, source, _, installed, failing, stuck, _, page, _, preview, passing = answers
    assert "test_shop.py" in listing and source == (EXAMPLE / "project/shop.py").read_text()
    assert installed == "[exit 0]" and list(repository.glob(".venv/lib/*/site-packages/tinyhtml.py"))
    assert failing.endswith("FAILED (failures=1)\n[exit 1]")
    assert stuck.startswith("cave_sandbox_timeout")
    assert (page, preview) == ("<h1>Total: 7</h1>\n[exit 0]", "<h1>Total: 10</h1>")
    assert passing.endswith("OK\n[exit 0]")

    assert (repository / "shop.py").read_text() == source.replace("sum(price", "sum(price * quantity")
    assert git(repository, "log", "--format=%an: %s") == [
        "Agent: Count quantities in the total",
        "Owner: Add the shop",
    ]
    assert git(repository, "diff", "--name-only", "HEAD~") == ["shop.py"]
    assert git(repository, "status", "--porcelain") == []
    assert still_running and working_in(repository) == []
