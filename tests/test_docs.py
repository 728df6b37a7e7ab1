import re
import subprocess
import sys
from pathlib import Path

import pytest

import cavetrio
from tests.sandbox.pages import run_examples

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (TOP / "README.md").read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_errors_page_has_every_code_and_no_other():
    source = "".join(path.read_text() for path in TOP.glob("cavetrio/**/*.py"))
    raised = set(re.findall(r'"(cave_(?:tool_)?sandbox_[a-z_]*[a-z])"', source))
    listed = re.findall(r"^\| `([a-z_]+)`", (TOP / "docs/errors.md").read_text(), re.MULTILINE)
    assert raised == set(listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), (target, anchor)


def test_the_readmes_example_prints_what_it_says(tmp_path):
    tools, host = blocks("python")
    (tmp_path / "tools.py").write_text(tools)
    done = subprocess.run([sys.executable, "-c", host], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == re.findall(r"\)  # (.*)", host), done.stderr


def test_the_example_of_steps_runs(tmp_path):
    run_examples("steps.md", tmp_path)


def test_the_readmes_policy_loads(tmp_path):
    (tmp_path / "policy.yaml").write_text(*blocks("yaml"))
    assert cavetrio.Policy.load(tmp_path / "policy.yaml").base.limits.timeout == 10
