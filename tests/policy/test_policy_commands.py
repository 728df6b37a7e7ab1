import json
import os
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from cavetrio.cli import main
from cavetrio.policy import load_policy

POLICY = """\
filesystem:
  read: [data]
  write: [out]
  deny: ["**/*.pem"]
env: {"null": "true", NOTE: "a\\e[2J: #b \\U0001F600"}
syscalls: {deny: [{name: fchmod, args: {1: 0o777}}]}
credentials: {KEY: {host: a.org}}
tools:
  fetch: {network: {allow: [a.org]}, filesystem: {read: [], write: []}}
  plain: {credentials: {KEY: false}}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for name in ("data/a.csv", "data/a.pem", "tools.py"):
        Path(name).touch()
    Path("p.yaml").write_text(POLICY)


def run(line):
    return CliRunner().invoke(main, ["policy", *line.split()], catch_exceptions=False)


def test_check_passes_a_good_policy_and_makes_nothing():
    assert (run("check p.yaml").exit_code, run("check --policy p.yaml").stdout) == (
        0,
        "p.yaml: no problems\n",
    )
    assert json.loads(run("check coding --json").stdout) == {"ok": True, "problems": [], "warnings": []}
    assert not os.path.exists("out")


def test_check_lists_mistakes_of_every_kind_at_once():
    lines = [
        "filesystem:",
        "  raed: [./data]",
        "  read: [gone, data, /proc, lost]",
        "sources: {roots: [nowhere]}",
        "commands: {subprocesses: [sh, no-such-program], syscalls: {allow: [bpf, mkdri]}}",
    ]
    Path("bad.yaml").write_text("\n".join(lines))
    result = run("check bad.yaml")
    assert result.exit_code == 1
    assert result.stdout.startswith(
        "bad.yaml:2:3: unknown key 'raed'\n      raed: [./data]\n      ^\n  did you"
    )
    assert result.stdout.endswith("\n8 problems\n")
    found = json.loads(run("check bad.yaml --json").stdout)["problems"]
    assert all(each["suggestion"] for each in found)
    starts = [each["text"][each["column"] - 1 :][:3] for each in found]
    assert starts == ["rae", "gon", "/pr", "los", "now", "no-", "bpf", "mkd"]


def test_show_prints_a_policy_that_loads_with_each_origin():
    shown = run("show p.yaml").stdout
    assert "\x1b" not in shown
    origins = {line.split()[0]: line.rpartition("# ")[2] for line in shown.splitlines()}
    assert (origins["timeout:"], origins["NOTE:"]) == ("default", "p.yaml:5:23")
    Path("shown.yaml").write_text(shown)
    assert load_policy("shown.yaml") == load_policy("p.yaml")
    data = json.loads(run("show p.yaml --json").stdout)
    origin = {"file": "p.yaml", "line": 4, "column": 10}
    assert {"key": "filesystem.deny", "value": "/**/*.pem", "origin": origin} in data["rules"]
    assert load_policy(data["policy"]) == load_policy("p.yaml")


@pytest.mark.parametrize(
    ("allowed", "refused", "said"),
    [
        ("read data/a.csv", "read data/a.pem", "p.yaml:4:10"),
        ("read data/a.csv", "read data/a.csv --tool fetch", "filesystem: {read:"),
        ("read tools.py --entry tools.py", "read tools.py", "outside"),
        ("write out/new", "write data/a.csv", "p.yaml:2:10"),
        ("connect A.org --tool fetch", "connect a.org:80 --tool fetch", "a.org:80"),
        ("exec sh --commands", "exec sh --sessions", "subprocesses"),
        ("syscall fchmod --arg 3 --arg 0o644", "syscall fchmod --arg 3 --arg 0o777", "p.yaml:6:19"),
        ("syscall mkdirat", "syscall bpf", "No policy can allow"),
    ],
)
def test_explain(allowed, refused, said):
    yes, no = run(f"explain {allowed} --policy p.yaml --json"), run(f"explain {refused} p.yaml")
    assert (yes.exit_code, json.loads(yes.stdout)["allowed"]) == (0, True)
    assert no.exit_code == 1
    assert no.stdout.startswith("refused: ")
    assert said in no.stdout


def test_diff_fails_only_for_a_wider_policy():
    assert run("diff p.yaml p.yaml").exit_code == run("diff data --policy strict").exit_code == 0
    Path("new.yaml").write_text(POLICY.replace("[a.org]", "[a.org, b.org]"))
    result = run("diff p.yaml new.yaml")
    assert (result.exit_code, result.stdout) == (1, "new.yaml:9:36: tools.fetch.network.allow allows b.org\n")
    assert json.loads(run("diff p.yaml new.yaml --json").stdout)["widenings"][0]["section"] == "tools.fetch"


def test_the_schema_is_valid():
    schema = json.loads(run("schema --json").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(load_policy("p.yaml").to_mapping(), schema)


@pytest.mark.parametrize(
    "line",
    [
        "show gone.yaml",
        "show p.yaml --policy data",
        "diff p.yaml",
        "explain connect https://a.org/x",
        "explain read x --commands --sessions",
        "explain read x --arg 1",
        "explain syscall kill --arg 010",
    ],
)
def test_bad_use_is_not_mistaken_for_an_answer(line):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr


def test_an_error_is_json_too():
    assert json.loads(run("show gone.yaml --json").stdout)["error"]["code"] == "cave_sandbox_profile_missing"
