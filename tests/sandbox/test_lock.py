import json
import shutil
from pathlib import Path

import pytest

import cavetrio
from cavetrio import PolicyError
from cavetrio.doctor import Report, probes, rig
from tests.sandbox.pages import run_examples
from tests.support import cli_here, write_files

pytestmark = pytest.mark.host_only
VERSION_1 = Path(__file__).with_name("version1")
FILES = {
    "app/tools.py": """
        import helper, shared
        from cavetrio import tool

        @tool
        def add(a: int) -> int:
            return a + helper.N + shared.N
    """,
    "app/helper.py": "N = 1",
    "app/words.lst": "",  # its glob matches the lock too
    "app/prompts/a.txt": "a",
    "app/policy.yaml": """
        sources: {include: ["prompts/*", "*.[l]*"], roots: [../common]}
        filesystem: {read: [../common, /usr/share, "~/notes"], write: [../out], deny: ["keys/*", "**/*.pem"]}
        subprocesses: [sh]
    """,
    "common/shared.py": "N = 2",
    "home/notes/a": "",
}


@pytest.fixture
def build(monkeypatch):
    """The real command, with the gate held open. The page's example goes through the real one."""
    monkeypatch.setattr(
        "cavetrio.cli.build.verify_conformance", lambda isolation: Report(isolation, (), None)
    )

    def build(folder, *arguments):
        monkeypatch.chdir(folder)
        return cli_here("build", *arguments)

    return build


@pytest.fixture
def check_out(tmp_path, monkeypatch, build):
    def check_out(name):
        folder = write_files(tmp_path / name, FILES)
        monkeypatch.setenv("HOME", str(folder / "home"))
        built = build(folder / "app", "tools.py", "--policy", "policy.yaml")
        assert built.exit_code == 0, built.output
        return folder / "app"

    return check_out


def open_locked(folder, lock="cavetrio.lock"):
    return cavetrio.open_sandbox_sync(folder / "tools.py", policy=folder / "policy.yaml", lock=folder / lock)


def test_the_pages_examples_run(tmp_path):
    run_examples("lock.md", tmp_path)


def test_the_same_bytes_in_any_folder_and_a_lock_of_version_1_still_opens(check_out, build, tmp_path):
    first, second = check_out("one"), check_out("deeper/[x] é")
    lock = (first / "cavetrio.lock").read_bytes()
    assert lock == (second / "cavetrio.lock").read_bytes()
    assert list(json.loads(lock)["sources"]) == [
        "../common/shared.py",
        "helper.py",
        "prompts/a.txt",
        "tools.py",
        "words.lst",
    ]
    with open_locked(second) as box:
        assert box.call("add", {"a": 1}).value == 4
    with open_locked(VERSION_1) as box:
        assert box.call("count", {"text": "a b"}).value == 2


def test_the_name_of_a_packages_folder_is_no_part_of_its_lock(build, tmp_path):
    locks = set()
    for name in ("project", "project-1.0"):
        files = {"__init__.py": "", "calendar.py": "from . import helper", "helper.py": "N = 1"}
        assert build(write_files(tmp_path / name, files), "calendar.py", "--root", ".").exit_code == 0
        locks.add((tmp_path / name / "cavetrio.lock").read_text())
    (lock,) = locks
    assert list(json.loads(lock)["sources"]) == sorted(files)


def test_drift_is_named_and_refused_before_any_code_runs(check_out):
    app = check_out("one")
    mark = app.parent / "out" / "ran"
    write_files(app, {"helper.py": f"N = open({str(mark)!r}, 'w').close()", "prompts/b.txt": "b"})
    (app / "prompts/a.txt").unlink()
    policy = app / "policy.yaml"
    policy.write_text(policy.read_text() + "tools: {add: {network: {allow: [example.com]}}}\nenv: {A: b}\n")
    with pytest.raises(PolicyError) as caught:
        open_locked(app)
    assert caught.value.code == "cave_sandbox_definition_mismatch"
    assert [line.strip() for line in caught.value.message.splitlines()[1:]] == [
        "the source 'helper.py' has changed",
        "the source 'prompts/a.txt' is gone",
        "the source 'prompts/b.txt' is new",
        "the policy's 'env' is new",
        "the policy's 'tools.add.network.allow' is new",
    ]
    refused = cli_here("tools", "tools.py", "--policy", "policy.yaml", "--lock", "cavetrio.lock")
    assert (refused.exit_code, "helper.py" in refused.stderr, mark.exists()) == (2, True, False)
    cavetrio.open_sandbox_sync(app / "tools.py", policy=policy).close()
    assert mark.exists()


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def drift(folder):
    with pytest.raises(PolicyError) as caught:
        open_locked(folder)
    assert caught.value.code == "cave_sandbox_definition_mismatch"
    return [line.strip() for line in caught.value.message.splitlines()[1:]]


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_lock_of_version_1_outlasts_descriptions_and_schemas_but_not_a_change_of_source_or_tools(copy):
    folder = copy / "described"
    with open_locked(folder) as box:
        assert "What lies outside is lost." in box.tools["crop"].description
        assert box.call("crop", {"region": {"corner": [1, 2]}, "size": [3, 4]}).value == [4, 6]
    replace_in(folder / "cavetrio.lock", '"crop"', '"trim"')
    assert drift(folder) == ["the tool 'crop' is new", "the tool 'trim' is gone"]
    replace_in(folder / "tools.py", "timeout=5", "timeout=6")
    assert drift(folder) == ["the source 'tools.py' has changed"]


def test_a_lock_of_version_1_matches_a_policy_whose_empty_lists_now_allow_nothing(copy, build):
    folder = copy / "emptied"
    with open_locked(folder) as box:
        box.call("writer", {"path": str(folder / "drafts/a")})
        with pytest.raises(cavetrio.ToolFailed):
            box.call("reader", {"path": str(folder / "out/a")})
    replace_in(folder / "policy.yaml", "write: [drafts]", "write: []")
    assert drift(folder) == ["the policy's 'tools.writer.filesystem.write' is gone"]
    assert build(folder, "tools.py", "--policy", "policy.yaml").exit_code == 0
    replace_in(folder / "policy.yaml", "write: [], deny: []", "deny: []")
    assert drift(folder) == ["the policy's 'tools.reader.filesystem.write' is gone"]


def test_a_lock_pins_what_a_tool_declares_and_not_how_it_is_described(build, tmp_path):
    source = """
        import json, pathlib
        from cavetrio import tool

        for name, (words, options) in json.loads(pathlib.Path({!r}).read_text()).items():
            def function(): ...
            function.__doc__ = words
            globals()[name] = tool(**options)(function)
            del function
    """
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"a": ["One.", {"timeout": 5}], "b": ["", {}]}))
    write_files(tmp_path, {"tools.py": source.format(str(table)), "policy.yaml": "filesystem: {read: [.]}"})
    assert build(tmp_path, "tools.py", "--policy", "policy.yaml").exit_code == 0
    table.write_text(json.dumps({"a": ["Another.", {"timeout": 5.0}], "b": ["", {}]}))
    with open_locked(tmp_path) as box:
        assert box.tools["a"].description == "Another."
    table.write_text(json.dumps({"a": ["One.", {"effect": "write"}], "c": ["", {}]}))
    assert drift(tmp_path) == [
        "the tool 'b' is gone",
        "the tool 'c' is new",
        "the effect of the tool 'a' is 'write', not 'read'",
        "the timeout of the tool 'a' is None, not 5.0",
    ]


def test_comments_in_the_policy_and_the_locks_line_endings_are_no_drift(copy):
    (copy / "policy.yaml").write_text("# reviewed\n" + (copy / "policy.yaml").read_text())
    (copy / "cavetrio.lock").write_text((copy / "cavetrio.lock").read_text(), "utf-8-sig", newline="\r\n")
    records = []
    options = {"policy": copy / "policy.yaml", "lock": copy / "cavetrio.lock", "audit": records.append}
    with cavetrio.open_sandbox_sync(copy / "tools.py", **options) as box:
        box.run(["true"])
    assert records[0]["policy"] == json.loads((VERSION_1 / "cavetrio.lock").read_text())["policy"]["sha256"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[:200], "is damaged"),
        (lambda text: "<<<<<<< HEAD\n" + text, "line 1"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: '{"version": 1}', "missing required field"),
        (lambda text: text.replace('"isolation": "', '"isolation": "0'), "not that of its settings"),
        (lambda text: '{"version": 3, "new": true}', "Upgrade cavetrio"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "is damaged"),
    ],
)
def test_a_damaged_or_newer_lock_is_refused(copy, damage, words):
    (copy / "cavetrio.lock").write_text(damage((copy / "cavetrio.lock").read_text()))
    with pytest.raises(PolicyError, match=words) as caught:
        open_locked(copy)
    assert caught.value.code == "cave_sandbox_lock_invalid"


def test_a_missing_lock_is_refused(copy):
    with pytest.raises(PolicyError, match="cannot be read"):
        open_locked(copy, "missing.lock")


def test_workers_cannot_change_the_lock(build, copy):
    (copy / "policy.yaml").write_text("filesystem: {write: [.]}")
    assert build(copy, "tools.py", "--policy", "policy.yaml", "--output", "pinned.json").exit_code == 0
    with open_locked(copy, "pinned.json") as box:
        lines = [": > other", ": > pinned.json", "mv other pinned.json"]
        assert [box.run(["sh", "-c", line], cwd=copy).exit_code == 0 for line in lines] == [
            True,
            False,
            False,
        ]


def test_a_failed_gate_exits_2_and_writes_nothing(copy, monkeypatch):
    def breached(*_):
        raise rig.Breach("it got out")

    monkeypatch.setattr(probes, "PROBES", [("P2", "a probe", breached)])
    before = {path: path.read_bytes() for path in copy.glob("*.*")}
    monkeypatch.chdir(copy)
    built = cli_here("build", "tools.py")
    assert (built.exit_code, "cave_sandbox_conformance_failed" in built.stderr) == (2, True)
    assert {path: path.read_bytes() for path in copy.glob("*.*")} == before


@pytest.mark.parametrize("output", ["tools.py", "no/folder", "."])
def test_a_bad_output_is_refused_and_leaves_nothing(build, copy, output):
    before = {path: path.read_bytes() for path in copy.glob("*.*")}
    assert build(copy, "tools.py", "--output", output).exit_code == 2
    assert {path: path.read_bytes() for path in copy.glob("*.*")} == before
