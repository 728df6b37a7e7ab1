import itertools
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cavetrio.errors import PolicyError
from cavetrio.policy import PRESETS, load_policy
from cavetrio.policy.compiling.guards import compile_guards
from cavetrio.policy.explaining.ceiling import check_ceiling, widenings


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wider(policy, ceiling):
    found = widenings(load_policy(policy), load_policy(ceiling))
    return [f"{widening.section}.{widening.key}".removeprefix(".") for widening in found]


def files(**keys):
    return {"filesystem": keys}


def allow(*entries):
    return {"network": {"allow": list(entries)}}


def key(**fields):
    return {"credentials": {"KEY": fields}}


# The first policy is wider than the second by that key, and the second is not wider than the first.
@pytest.mark.parametrize(
    ("by", "wide", "narrow"),
    [
        ("filesystem.read", files(read=["a"]), files(read=["a/b"])),
        ("filesystem.write", files(write=["a"]), files(read=["a"])),
        ("filesystem.write", files(write=["a"]), files(workspaces=["a/b"])),
        ("filesystem.workspaces", files(workspaces=["a"]), files(workspaces=["a/b"])),
        ("filesystem.deny", files(read=["a"]), files(read=["a"], deny=["a/b"])),
        ("filesystem.deny", files(workspaces=["a/b"]), files(workspaces=["a/b"], deny=["a"])),
        ("filesystem.deny", files(read=["a"], deny=["a/*.pem"]), files(read=["a"], deny=["**/*.pem"])),
        ("filesystem.deny", files(read=["a"], deny=["a/x?"]), files(read=["a"], deny=["a/x*"])),
        ("filesystem.deny", files(write=["a"], read_only=["a/b"]), files(write=["a"], deny=["a/b"])),
        ("filesystem.read_only", files(write=["a"]), files(write=["a"], read_only=["a/b"])),
        ("filesystem.read", files(read=[".", ".env"]), files(read=["."])),
        ("filesystem.read", files(read=[".", ".ssh"]), files(read=[".", ".ssh/known_hosts"])),
        ("filesystem.write", files(write=[".", ".git/hooks"]), files(write=["."], read=[".git/hooks"])),
        ("filesystem.write", files(write=["/", sys.prefix]), files(write=["/"])),
        ("network.allow", allow("*.a.org"), allow("x.y.a.org", "*.y.a.org")),
        ("network.allow", allow("a.org", "a.org:80"), allow("a.org")),
        ("network.allow", allow("a.org"), allow({"host": "a.org", "methods": ["GET"]})),
        ("network.allow", allow({"host": "a.org", "private": True}), allow("a.org")),
        ("credentials", key(host="a.org"), {}),
        ("credentials", key(expose=True), key(host="a.org")),
        ("credentials", key(host="*.a.org"), key(host="x.a.org")),
        ("subprocesses", {"subprocesses": True}, {"subprocesses": ["git"]}),
        ("subprocesses", {"subprocesses": ["git", "./git"]}, {"subprocesses": ["git"]}),
        ("syscalls", {"syscalls": {"allow": ["sched_setattr"]}}, {}),
        ("syscalls", {}, {"syscalls": {"deny": ["mkdir"]}}),
        ("side_effects", {}, {"side_effects": False}),
        ("limits.memory", {"limits": {"memory": "1GiB"}}, {"limits": {"memory": "1GB"}}),
        ("limits.threads", {}, {"limits": {"threads": 8}}),
        ("sources.preload", {"sources": {"preload": ["a"]}}, {}),
    ],
)
def test_each_respect_counts_in_each_section(by, wide, narrow):
    assert wider(wide, narrow) == [by]
    assert wider(narrow, wide) == wider(wide, wide) == []
    assert wider({"sessions": wide}, {"sessions": narrow}) == [f"sessions.{by}"]
    assert wider({"tools": {"t": wide}}, {"tools": {"t": narrow}}) == [f"tools.t.{by}"]


def test_the_keys_of_the_top_level():
    assert wider({"sources": {"roots": ["a"]}}, {"sources": {"roots": ["a/b"]}}) == ["sources.roots"]
    assert wider({"sources": {"roots": ["a/b"]}}, {"sources": {"roots": ["a"]}}) == []
    assert wider({"sources": {"include": ["a", "*"]}}, {"sources": {"include": ["*"]}}) == ["sources.include"]
    assert wider({}, {"isolation": "namespaces"}) == ["isolation"]
    assert wider({"isolation": "namespaces"}, {}) == []


def test_a_section_that_only_one_side_names():
    assert wider({}, {"tools": {"t": {"limits": {"cpu": 1}}}}) == ["tools.t.limits.cpu"]
    assert wider({"tools": {"t": allow("a.org")}}, {"tools": {"u": allow("a.org")}}) == [
        "tools.t.network.allow"
    ]
    assert wider({}, {"subprocesses": False}) == ["commands.subprocesses"]


def test_strict_fits_under_every_preset_and_any_denial():
    assert [wider(None, name) for name in PRESETS] == [[], [], []]
    assert wider(None, files(read=["."], deny=["**/*.pem"])) == []
    assert wider(files(read=["a"]), files(write=["."], deny=["b"], read_only=["a"])) == []


def test_paths_are_compared_by_where_they_lead():
    os.mkdir("granted")
    os.symlink("..", "granted/up")
    os.symlink("granted", "alias")
    assert wider(files(read=["granted/up"]), files(read=["granted"])) == ["filesystem.read"]
    assert wider(files(read=["granted-too"]), files(read=["granted"])) == ["filesystem.read"]
    assert wider(files(read=["alias/x"]), files(read=["granted"])) == []


def test_a_credential_cannot_move_to_another_header():
    assert wider(key(host="a.org", header="X-Echo"), key(host="a.org")) == ["credentials"]


def test_a_policy_cannot_make_the_ceiling_writable():
    Path("ceiling.yaml").write_text("filesystem: {write: [.]}")
    assert wider(files(write=["ceiling.yaml"]), "ceiling.yaml") == ["filesystem.write"]
    assert wider(files(write=["other.yaml"]), "ceiling.yaml") == []


def test_the_refusal_names_each_rule():
    Path("p.yaml").write_text("network:\n  allow: [a.org]\nlimits: {timeout: 1m}")
    check_ceiling(load_policy("p.yaml"), load_policy({"extends": "data", **allow("a.org")}))
    with pytest.raises(PolicyError) as caught:
        check_ceiling(load_policy("p.yaml"), load_policy(None))
    assert caught.value.code == "cave_sandbox_profile_exceeds_ceiling"
    assert "p.yaml:2:11: wider than the ceiling: network.allow allows a.org" in caught.value.message
    assert "p.yaml:3:19: wider than the ceiling: limits.timeout is 1m, above 30s" in caught.value.message


NAMES = st.sampled_from(["a", "ab", "*", "a*", "*b", "a?", "?", "[ab]", "a?*", "**"])
GLOBS = st.lists(st.lists(NAMES, min_size=1, max_size=3).map(lambda names: "/" + "/".join(names)), max_size=2)
PATHS = [
    "/" + "/".join(names) for n in (1, 2, 3) for names in itertools.product(["a", "b", "ab", "abb"], repeat=n)
]


@settings(
    derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
@given(GLOBS, GLOBS)
def test_a_policy_that_fits_denies_all_that_its_ceiling_does(ours, theirs):
    def denied(globs):
        guards = compile_guards(load_policy(files(deny=globs)).base, protected=(), spared=())
        return {path for path in PATHS if guards.verdict(path)}

    assert wider(files(read=["/"], deny=ours + theirs), files(read=["/"], deny=theirs)) == []
    if not wider(files(read=["/"], deny=ours), files(read=["/"], deny=theirs)):
        assert denied(theirs) <= denied(ours)


def test_a_list_of_programs_cannot_reach_what_the_ceiling_does_not():
    assert wider({"subprocesses": ["git", "/bin/sh"]}, {"subprocesses": True}) == []
    assert wider({"subprocesses": ["./secret"]}, {"subprocesses": True}) == ["subprocesses"]
    assert wider({"subprocesses": ["./secret"]}, {"subprocesses": True, **files(read=["."])}) == []
    moved = {"subprocesses": ["git"], "env": {"PATH": "/elsewhere"}}
    assert wider(moved, {"subprocesses": ["git"]}) == wider(moved, {"subprocesses": True}) == ["subprocesses"]
    assert wider(moved, moved) == []


def test_a_denial_of_sources_cannot_be_dropped(tmp_path):
    included = {"sources": {"include": ["*"]}}
    assert wider(included, included | files(deny=["key"])) == ["filesystem.deny"]
    strict, ceiling = load_policy(None), load_policy(files(deny=["**/keys.py"]))
    assert widenings(strict, ceiling, [f"{tmp_path}/tools.py"]) == []
    assert [each.key for each in widenings(strict, ceiling, [f"{tmp_path}/keys.py"])] == ["filesystem.deny"]
