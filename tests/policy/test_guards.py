import fnmatch
import glob

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.policy.compiling.guards import compile_guards, is_default_secret
from cavetrio.policy.language.globs import Glob, check_glob
from cavetrio.policy.language.model import Origin, Rule, Rules


def guards_for(*, protected=(), spared=(), **lists):
    rules = Rules(**{key: tuple(Rule(str(value)) for value in values) for key, values in lists.items()})
    return compile_guards(rules, protected=protected, spared=spared)


def kind(guards, path):
    verdict = guards.verdict(str(path))
    return verdict and verdict[0]


@pytest.mark.parametrize(
    "text", ["a", "**/*.pem", "a/**", "[!a-z]?", "[{]x[}]", "[]]", "../a/*", "a (1).txt", "[*][*]x"]
)
def test_supported_globs_pass(text):
    assert check_glob(text) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("*.{pem,key}", "braces"),
        ("!keep", "negation"),
        ("**.pem", "stand alone"),
        ("a/***/b", "stand alone"),
        ("a[bc", "never closed"),
        ("[^a]", "opposite"),
        ("[[:alpha:]]", "set of characters"),
        ("a\\b", "separate names"),
        ("@(a|b)", "groups"),
        ("*/../a", "cannot follow"),
        ("", "empty"),
    ],
)
def test_unsupported_globs_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        check_glob(text)


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        ("/**/*.pem", "/p/.hidden.pem", "/p/a.pem.txt"),
        ("/p/*.pem", "/p/a.pem", "/p/q/a.pem"),
        ("/p/keys", "/p/keys/a/b", "/p/keys2"),
        ("/p/keys/**", "/p/keys", "/p"),
        ("/p/**/x", "/p/x", "/q/x"),
        ("/p/*secret*", "/p/my\nsecrets", "/p/secre"),
        ("/p/[id]/x", "/p/[id]/x", "/p/id/x"),
        (glob.escape("/p[1]*") + "/?", "/p[1]*/a", "/p1x/a"),
        ("/**/" + "*a" * 30 + "*b*", "/p/" + "a" * 200 + "b", "/p/" + "a" * 200),
        ("/**/a" * 30 + "/b", "/a" * 200 + "/b", "/a" * 200),
    ],
)
def test_what_a_glob_matches(pattern, hit, miss):
    guards = guards_for(deny=[pattern])
    assert (kind(guards, hit), kind(guards, miss)) == ("deny", None)


def covers(globs, names):
    if not globs:
        return True
    if globs[0] == "**":
        return any(covers(globs[1:], names[at:]) for at in range(len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], globs[0]) and covers(globs[1:], names[1:])


name_globs = st.lists(st.sampled_from(["x", "y", "xyx", "*", "?", "[xz]", "[!x]"]), min_size=1, max_size=4)
patterns = st.lists(
    st.just("**") | name_globs.map("".join).filter(lambda text: "**" not in text), min_size=1, max_size=4
)


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(
    st.lists(patterns, max_size=5), st.lists(st.text("xyz", min_size=1, max_size=5), min_size=1, max_size=4)
)
def test_the_trie_agrees_with_matching_each_rule_in_turn(rules, names):
    guards = guards_for(deny=["/" + "/".join(globs) for globs in rules])
    assert (kind(guards, "/" + "/".join(names)) == "deny") == any(covers(globs, names) for globs in rules)


@pytest.mark.parametrize(
    "path",
    [".env", "a/.env.local", "/p/prod.env", ".env/production", "/h/.ssh/id", "/h/.kube/config", ".netrc"],
)
def test_default_secrets(path):
    assert is_default_secret(path)


@pytest.mark.parametrize(
    "path",
    [".env.example", ".env.local.Sample", "example.env", ".envrc", ".environment", ".kube/cache", "env.py"],
)
def test_not_default_secrets(path):
    assert not is_default_secret(path)


def test_a_virtual_environment_named_env_is_usable(tmp_path):
    (tmp_path / ".env/bin").mkdir(parents=True)
    assert not any(is_default_secret(tmp_path / ".env" / name) for name in ("", "pyvenv.cfg", "bin/python"))


@pytest.mark.parametrize(
    "name",
    [
        ".git/hooks/x",
        ".git/config",
        ".git/modules/a/b/hooks",
        ".git/worktrees/w/commondir",
        "m/.git",
        ".zshrc",
    ],
)
def test_default_read_only(tmp_path, name):
    (tmp_path / ".git").mkdir()
    assert kind(guards_for(), tmp_path / name) == "read_only"
    assert kind(guards_for(), tmp_path / ".git/index") is None


def test_granting_the_very_path_lifts_a_default_only():
    assert kind(guards_for(read=["/p"]), "/p/.env") == "deny"
    assert kind(guards_for(read=["/p/.env"]), "/p/.env") is None
    assert kind(guards_for(read=["/p/.env"], deny=["/**/.env"]), "/p/.env") == "deny"
    assert kind(guards_for(read=["/p/.git/hooks"]), "/p/.git/hooks/x") == "read_only"
    assert kind(guards_for(write=["/p/.git"]), "/p/.git/hooks/x") == "read_only"
    assert kind(guards_for(write=["/p/.git/hooks"]), "/p/.git/hooks/x") is None
    assert kind(guards_for(write=["/p/a"], read_only=["/p"]), "/p/a") == "read_only"
    assert kind(guards_for(protected=["/p/t[1].py"]), "/p/t[1].py") == "read_only"
    assert kind(guards_for(protected=["/p/t.py"], write=["/p/t.py"]), "/p/t.py") is None


def test_a_grant_inside_a_secret_folder_opens_nothing_else():
    guards = guards_for(read=["/h/.ssh/known_hosts"])
    kinds = [kind(guards, f"/h/.ssh{name}") for name in ("", "/known_hosts", "/id")]
    assert kinds == ["read_only", "read_only", "deny"]
    assert kind(guards_for(write=["/h/.ssh/known_hosts"]), "/h/.ssh/known_hosts") is None


def test_libraries_are_spared():
    guards = guards_for(deny=["/**/*.pem", "/v"], spared=["/v/lib"])
    assert [kind(guards, path) for path in ("/v/lib/ca.pem", "/v/bin", "/p/a.pem")] == [
        "read_only",
        *["deny"] * 2,
    ]
    assert kind(guards_for(spared=["/v/lib"], write=["/v/lib"]), "/v/lib/a.py") is None


def test_deny_wins_and_the_rule_is_named():
    rule = Rule("/p/a/b", Origin("policy.yaml", 3, 5))
    guards = compile_guards(Rules(deny=(rule,), read_only=(Rule("/p"),)), protected=(), spared=())
    verdict, by = guards.verdict("/p/a/b/c")
    assert (verdict, str(by.origin)) == ("deny", "policy.yaml:3:5")


def test_a_prefix_is_resolved(tmp_path):
    (tmp_path / "re[a]l").mkdir()
    (tmp_path / "link").symlink_to("re[a]l")
    (tmp_path / "loop").symlink_to("loop")
    guards = guards_for(deny=[tmp_path / "link/*.key", tmp_path / "loop/x"])
    assert (kind(guards, tmp_path / "re[a]l/a.key"), kind(guards, tmp_path / "real/a.key")) == ("deny", None)


def test_guards_compare_by_content():
    one, same = guards_for(protected=["/a", "/b"]), guards_for(protected=["/b", "/a"])
    assert len({one, same, guards_for(protected=["/a"])}) == 2


@pytest.mark.parametrize(
    ("pattern", "path", "matches", "is_covered"),
    [
        ("*.txt", ".a.txt", True, True),
        ("*.txt", "a/b.txt", False, False),
        ("./a//*", "a/b/c", False, True),
        ("a/**/c", "a/c", True, True),
        ("a/**/c", "a/b/b/c", True, True),
        ("[id]", "[id]", False, False),
        ("[[]id]", "[id]", True, True),
        ("[a[*]", "a", True, True),
        ("{a,b}", "a", False, False),
    ],
)
def test_a_single_glob(pattern, path, matches, is_covered):
    compiled, names = Glob(part for part in pattern.split("/") if part not in ("", ".")), path.split("/")
    assert (compiled.matches(names), compiled.covers(names)) == (matches, is_covered)
