"""`workspace=`, `files=`, `collect=` and `result.files`."""

import os

import pytest

import cavetrio
from tests.support import snippet, write_files


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    files = {"repos/app/a": "app", "repos/other/b": "other", "outside/canary": "canary"}
    return write_files(tmp_path_factory.mktemp("host"), files) / "repos"


@pytest.fixture(scope="module")
def box(snippet_entry, repos):
    policy = {"filesystem": {"workspaces": [str(repos)]}, "limits": {"message": "1MiB"}}
    with cavetrio.open_sandbox_sync(snippet_entry, policy=policy) as box:
        yield box


def shell(box, script, *words, **arguments):
    return box.run(["sh", "-c", script, *words], **arguments)


def test_result_files_holds_what_was_made_or_changed(box):
    given = {"same": "1", "changed": b"1", "sub/removed": "1"}
    result = shell(box, "printf 2 > changed; rm sub/removed; : > sub/empty; touch same", files=given)
    assert result.files == {"changed": b"2", "sub/empty": b""}
    assert shell(box, "ls -A").stdout == b""


def test_a_tool_gets_and_returns_files(box):
    result = snippet(box, "open('out', 'w').write(open('in/a').read() * 2)", files={"in/a": "ab"})
    assert result.files == {"out": b"abab"}


def test_files_made_before_a_failure_are_kept(box):
    with pytest.raises(cavetrio.ToolFailed) as caught:
        snippet(box, "open('log', 'w').close(); 1 / 0")
    assert caught.value.result.files == {"log": b""}


@pytest.mark.parametrize(
    ("collect", "names"),
    [
        ("*.txt", "a.txt"),
        ("**/*.txt", "a.txt d/c.txt d/e/f.txt"),
        (["./d/e", "*.csv"], "b.csv d/e/f.txt"),
        (["."], "a.txt b.csv d/c.txt d/e/f.txt"),
        (["d/./*.txt"], "d/c.txt"),
        ([], ""),
    ],
)
def test_collect_chooses(box, collect, names):
    result = shell(box, "mkdir -p d/e; touch a.txt b.csv d/c.txt d/e/f.txt", collect=collect)
    assert sorted(result.files) == names.split()


def test_the_host_follows_no_link_and_opens_no_pipe(box, repos):
    script = "ln -s $0/canary file; ln -s $0 folder; ln -s /dev/zero device; ln -s . loop; mkfifo pipe; : > a"
    assert shell(box, script, repos.parent / "outside").files == {"a": b""}


def test_files_without_permissions_or_with_odd_names_are_returned(box):
    result = shell(box, r"mkdir d; printf 1 > d/a; : > $(printf '\377'); chmod 0 d/a d .")
    assert result.files == {"d/a": b"1", os.fsdecode(b"\xff"): b""}


def test_what_is_too_large_or_too_deep_is_named(box):
    deep = "/".join("d" * 100)
    result = shell(box, f"truncate -s 100M sparse given; mkdir -p {deep}; : > z", files={"given": "1"})
    assert result.files == {"z": b""}
    assert result.truncated == (deep[:127], "given", "sparse")


@pytest.mark.parametrize("name", ["../a", "a/../../b", "/etc/a", "", ".", "a/", "a\0b", "x" * 300, 5])
def test_a_name_cannot_leave_the_workspace(box, name):
    with pytest.raises(cavetrio.CallRefused) as caught:
        box.run(["true"], files={name: "x"})
    assert caught.value.code == "cave_sandbox_request_invalid"


def test_a_host_folder_is_written_and_its_siblings_are_out_of_reach(box, repos):
    script = "cat a given; echo made > made; cat ../other/b; echo x > ../other/b; echo x > ../new"
    result = shell(box, script, workspace=repos / "app", files={"given": "+"})
    assert (result.stdout, result.files) == (b"app+", {})
    assert (repos / "app/made").read_text() == "made\n"
    assert (repos / "other/b").read_text() == "other"
    assert not (repos / "new").exists()
    assert snippet(box, "result = open('b').read()", workspace=repos / "other").value == "other"


def test_listing_a_workspace_grants_nothing_to_other_calls(box, repos):
    assert box.run(["cat", repos / "app/a"]).stdout == b""


def test_a_workspace_or_cwd_outside_the_grants_is_refused(box, repos):
    (repos / "link").symlink_to(outside := repos.parent / "outside")
    attempts = [{"workspace": path} for path in (outside, repos / "link", repos / "../outside", "/")]
    attempts += [{"workspace": repos / "app", "cwd": path} for path in ("../other", outside)]
    for arguments in attempts:
        with pytest.raises(cavetrio.CallRefused) as caught:
            box.run(["true"], **arguments)
        assert caught.value.code == "cave_sandbox_workspace_denied", arguments


def test_an_empty_workspace_argument_does_not_mean_the_current_folder(box, repos, monkeypatch):
    monkeypatch.chdir(repos)
    assert box.run(["cat", "app/a"], workspace=".").stdout == b"app"
    with pytest.raises(cavetrio.CallRefused, match="empty"):
        box.run(["true"], workspace="")


@pytest.mark.parametrize("name", ["file", "folder/canary", "pipe"])
def test_files_are_not_written_through_what_an_earlier_call_left(box, repos, name):
    (workspace := repos / f"planted-{name[:4]}").mkdir()
    outside = repos.parent / "outside"
    shell(box, "ln -s $0/canary file; ln -s $0 folder; mkfifo pipe", outside, workspace=workspace)
    with pytest.raises(cavetrio.CallRefused, match="cannot be written"):
        box.run(["true"], workspace=workspace, files={name: "overwritten"})
    assert (outside / "canary").read_text() == "canary"
