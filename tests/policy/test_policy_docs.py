import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from cavetrio.cli.policy_checks import check_policy
from cavetrio.policy import load_policy
from cavetrio.policy.explaining.ceiling import widenings
from cavetrio.policy.language.keys import DOCUMENT_KEYS, KEYS
from cavetrio.policy.language.schema import json_schema

PROJECT = Path(__file__).parents[2]
PAGE = (PROJECT / "docs/policy.md").read_text()
EXAMPLES = PROJECT / "docs/examples/policies"
FILES = sorted([*EXAMPLES.glob("*.yaml"), *PROJECT.glob("policies/*.yaml")])
BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("text", BLOCKS + [file.read_text() for file in FILES], ids=lambda text: text[:30])
def test_every_example_passes_the_check_and_the_schema(tmp_path, text):
    for folder in ("common", "app/data", "app/repos", "app/prompts", "app/bin"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "app/prompts/a.txt").touch()
    (tmp_path / "app/bin/lint").touch(0o755)
    shutil.copy(EXAMPLES / "base.yaml", tmp_path / "app")
    (tmp_path / "app/policy.yaml").write_text(text)
    assert check_policy(tmp_path / "app/policy.yaml")[0] == []
    jsonschema.validate(YAML(typ="safe").load(re.sub(r"\{(\d):", r'{"\1":', text)), json_schema())


@pytest.mark.parametrize(
    "text", ["raed: []", "network: true", "filesystem: {deny: {only: []}}", "commands: {isolation: auto}"]
)
def test_the_schema_refuses(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(text), json_schema())


def test_the_page_covers_every_key():
    assert [key for key in (*KEYS, *DOCUMENT_KEYS) if f"`{key}`" not in PAGE] == []


def test_the_limits_on_the_page_are_the_defaults(tmp_path):
    (tmp_path / "p.yaml").write_text(next(block for block in BLOCKS if block.startswith("limits:\n")))
    assert load_policy(tmp_path / "p.yaml") == load_policy(None)


def test_the_example_ceiling_admits_one_example_and_not_the_other():
    ceiling = load_policy(EXAMPLES / "ceiling.yaml")
    assert widenings(load_policy(EXAMPLES / "research.yaml"), ceiling) == []
    assert widenings(load_policy(EXAMPLES / "coding-agent.yaml"), ceiling)
