"""`policy check` and `policy explain` on rules that do not do what they seem to."""

import json

import pytest

from cavetrio import PolicyError
from cavetrio.supervisor.setup import Options, prepare
from tests.support import cli_here, write_files


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(tmp_path, text):
    write_files(tmp_path, {"p.yaml": text})
    return json.loads(cli_here("policy", "check", "p.yaml", "--json").stdout)


@pytest.mark.parametrize(
    ("entries", "count"),
    [
        ("a.com, {host: a.com, methods: [GET]}", 1),
        ("{host: x.a.com, paths: ['/v1/*']}, '*.a.com'", 1),
        ("{host: a.com, methods: [GET]}, {host: a.com, methods: [GET], paths: [/v1]}", 1),
        ("a.com:80, {host: a.com, methods: [GET]}", 0),
        ("x.a.com, {host: '*.a.com', methods: [GET]}", 0),
        ("{host: a.com, methods: [GET]}, {host: a.com, methods: [POST], paths: [/v1]}", 0),
    ],
)
def test_check_warns_of_a_limit_that_another_entry_lifts(tmp_path, entries, count):
    warnings = check(tmp_path, f"network: {{allow: [{entries}]}}")["warnings"]
    assert ["narrows nothing" in each["message"] for each in warnings] == [True] * count


def test_a_limit_that_one_section_lifts_still_does_something(tmp_path):
    text = "network: {allow: [{host: a.com, methods: [GET]}]}\ntools: {post: {network: {allow: [a.com]}}}"
    assert check(tmp_path, text)["warnings"] == []


@pytest.mark.parametrize(("entries", "count"), [("a.com:80", 1), ("a.com:80, a.com", 0), ("a.com:8443", 0)])
def test_check_warns_of_a_credential_that_only_plain_http_could_carry(tmp_path, entries, count):
    warnings = check(tmp_path, f"network: {{allow: [{entries}]}}\ncredentials: {{K: {{host: a.com}}}}")
    assert ["plain HTTP" in each["message"] for each in warnings["warnings"]] == [True] * count


@pytest.mark.parametrize("name", [".env", ".env.local", ".netrc", ".kube/config", "out/data.csv", "A.XLSX"])
def test_no_folder_is_made_in_place_of_a_missing_file(tmp_path, name):
    [problem] = check(tmp_path, f"filesystem: {{write: [./first, ./{name}]}}")["problems"]
    assert "looks like a file" in problem["message"]
    with pytest.raises(PolicyError, match="looks like a file"):
        prepare(Options(policy="p.yaml"))
    assert [each.name for each in tmp_path.iterdir()] == ["p.yaml"]
    write_files(tmp_path, {name: ""})
    prepare(Options(policy="p.yaml"))


@pytest.mark.parametrize("name", ["out", ".cache", ".ssh", "v1.2", "site.com", "t.parquet", "a.env/logs"])
def test_a_missing_folder_is_made(tmp_path, name):
    assert check(tmp_path, f"filesystem: {{write: [./{name}]}}")["ok"]
    prepare(Options(policy="p.yaml"))
    assert (tmp_path / name).is_dir()


def test_explain_answers_for_a_workspace(tmp_path):
    write_files(tmp_path, {"repo/.env": "KEY=1", "repo/README.md": ""})

    def explain(kind, target, workspace="repo"):
        return cli_here("policy", "explain", kind, target, "coding", "--workspace", workspace)

    assert explain("write", "README.md").exit_code == explain("read", tmp_path / "repo").exit_code == 0
    hidden = explain("read", ".env")
    assert (hidden.exit_code, "deny matches it" in hidden.stdout) == (1, True)
    assert explain("read", "../other").exit_code == 1
    outside = explain("read", "README.md", tmp_path.parent)
    assert (outside.exit_code, "filesystem.workspaces" in outside.stderr) == (2, True)
    for mistaken in (explain("read", "a", "missing"), explain("read", "a", ""), explain("exec", "sh")):
        assert (mistaken.exit_code, "--workspace" in mistaken.stderr) == (2, True)
