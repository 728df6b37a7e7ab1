import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cavetrio.errors import PolicyError
from cavetrio.policy import load_policy


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        (tmp_path / "p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_policy("p.yaml")

    return load


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(PolicyError) as caught:
            load_policy(content) if isinstance(content, dict) else load(content)
        return caught.value

    return refusal


# Each has a ¦ where the error must point.
@pytest.mark.parametrize(
    ("marked", "said"),
    [
        ("¦", "no settings"),
        ("¦# only a comment\n", "no settings"),
        ("¦- a", "expected a mapping"),
        ("¦extends:\nenv: {}", "found nothing"),
        ("¦filesytem: {}", "did you mean `filesystem`"),
        ("¦Limits: {}", "did you mean `limits`"),
        ("filesystem:\n¦read: [a]", "belongs under `filesystem`"),
        ("filesystem:\n  read: [a]\n  ¦limits: {}", "top level"),
        ("¦limits.timeout: 3s", "limits: {timeout: ...}"),
        ("limits: {¦timeout:3s}", "space after the colon"),
        ("env: {}\n¦env: {}", "repeated"),
        ("env: {A: b, ¦'A': c}", "repeated"),
        ("commands: &c {}\nsessions: {¦<<: *c}", "merge key"),
        ("filesystem: {read: ¦/tmp}", '["/tmp"]'),
        ("filesystem: {read: ¦~}", '["~"]'),
        ("filesystem: {read: [¦null]}", "expected a path"),
        ("filesystem: {read: [¦'']}", "expected a path"),
        ("filesystem: {read: [¦[a]]}", "found a list"),
        ("filesystem: {read: [¦data/*.csv]}", "is a glob"),
        ("filesystem: {write: [¦'out[12]/x']}", "is a glob"),
        ("filesystem: {read: [¦$HOME/x]}", "not expanded"),
        ("filesystem: {read: [¦~nobody-at-all/x]}", "no user's home"),
        ("filesystem: {deny: [¦a\\b]}", "backslash"),
        ('filesystem: {deny: [¦"a\\0"]}', "invisible"),
        ("filesystem: {deny: [¦a\u200b]}", "invisible"),
        ("filesystem: {deny: [¦\u201c*.pem\u201d]}", "typographic"),
        ("filesystem: {deny: [¦'*.{pem,key}']}", "braces"),
        ("filesystem: {deny: [¦'!keep']}", "negation"),
        ("filesystem: {deny: [¦'*/../x']}", "cannot follow a wildcard"),
        ("filesystem: {deny: ¦{only: []}}", "never taken back"),
        ("filesystem:\n  deny:\n    - ¦*.pem", "in quotes"),
        ("filesystem:\n  deny:\n    - ¦a.pem\n      - b.pem", "runs on"),
        ("filesystem:\n  deny:\n    - ¦a.pem, b.pem", "one entry"),
        ("filesystem:\n  deny:\n    - ¦a.pem,", "one entry"),
        ("sources: {preload: [¦scikit-learn]}", "module's name"),
        ("tools: {a: {sources: {roots: ¦[x]}}}", "top level"),
        ("commands: {isolation: ¦auto}", "top level"),
        ("commands: {¦extends: data}", "top level"),
        ("tools: ¦[a]", "expected a mapping"),
        ("isolation: ¦namespace", "write namespaces"),
        ("side_effects: ¦no", "true or false"),
        ("side_effects: ¦'false'", "without quotes"),
        ("subprocesses: ¦git", "list of programs"),
        ("¦subprocesses:\nenv: {}", "found nothing"),
        ("subprocesses: [¦git status]", "without arguments"),
        ("limits: {memory: ¦512}", "no unit"),
        ("limits: {memory: ¦1G}", "1GB or 1GiB"),
        ("limits:\n  memory: ¦1,5GiB", "number and a unit"),
        ("limits: {timeout: ¦1GiB}", "unit"),
        ("limits: {timeout: ¦0}", "cannot be turned off"),
        ("limits: {timeout: ¦.inf}", "number and a unit"),
        ("limits: {processes: ¦010}", "leading zero"),
        ("limits: {processes: ¦1.5}", "whole number"),
        ("env: {A: b,¦c}", "found nothing"),
        ("env: {PATH: ¦$PATH:/x}", "as it is written"),
        ("env: {¦A=b: c}", "variable's name"),
        ("env: ¦[A=b]", "NAME: value"),
        ("env: {¦A: b}\ncredentials: {A: {expose: true}}", "also a credential"),
        ("network: ¦[a.org]", "{allow:"),
        ("network: {allow: [¦https://a.org/x]}", "URL"),
        ("network: {allow: [¦a.org: 80]}", "`host`"),
        ("network: {allow: [{host: 'a.org:1', port: ¦2}]}", "port once"),
        ("network: {allow: [{host: a.org, methods: ¦GET}]}", "expected a list"),
        ("network: {allow: [{host: a.org, ¦method: [GET]}]}", "`methods`"),
        ("credentials: {¦KEY: hunter2}", "--secret"),
        ("credentials: {¦KEY: {}}", "needs `host`"),
        ("credentials: {¦KEY: {host: a.org, expose: true}}", "no effect"),
        ("credentials: {KEY: {host: ¦'a.org:8443'}}", "no port"),
        ("credentials: {KEY: {host: a.org, header: ¦Host}}", "header"),
        ("credentials: {KEY: {host: a.org, format: ¦Bearer}}", "one {}"),
        ('credentials: {KEY: {host: a.org, format: ¦"{}\\r\\nX: y"}}', "one {}"),
        ("syscalls: {deny: [¦@files]}", "in quotes"),
        ("syscalls: {deny: [{name: kill, args: {¦6: 1}}]}", "0 to 5"),
        ("syscalls: {deny: [{name: kill, args: {0: ¦0644}}]}", "0o644"),
        ("syscalls: {deny: [{name: kill, args: {0: ¦'& 1 < 2'}}]}", "only =="),
        ("syscalls: {allow: [{name: kill, args: ¦{}}]}", "one condition"),
        ("syscalls: {allow: [{name: kill, args: ¦{0: 1, 0x0: 2}}]}", "one condition"),
        ("env:\n¦\tA: b", "not tabs"),
        ("¦env:\xa0{}", "no-break space"),
        ("¦```yaml\nenv: {}\n```", "fence"),
        ("env: ¦{A: b\n", "close every bracket"),
        ("env: {}\n¦---\nenv: {}", "second document"),
        ("¦%YAML 1.1\n---\nenv: {}", "YAML 1.2"),
        ("¦%YAML 1.7\n---\nenv: {}", "YAML 1.2"),
        ("env: ¦!!python/object:os.system {}", "tag"),
        ("env: &a {A: ¦*a}", "alias"),
        ("# note¦\u2028subprocesses: true", "line break"),
        ("env: {A: ¦\x1b}", "control character"),
    ],
)
def test_a_mistake_is_located_and_explained(refusal, marked, said):
    before = marked.partition("¦")[0].split("\n")
    error = refusal(marked.replace("¦", ""))
    assert error.code == "cave_sandbox_profile_invalid"
    here = [
        found for found in error.problems if (found.line, found.column) == (len(before), len(before[-1]) + 1)
    ]
    assert any(said in f"{found.message} {found.suggestion}" for found in here), error
    assert all(found.suggestion and found.file == "p.yaml" for found in error.problems)


def test_every_mistake_is_reported_at_once(refusal, tmp_path):
    (tmp_path / "base.yaml").write_text("nework: false")
    error = refusal("extends: base.yaml\nfilesystem:\n  read: ['*', ok, '?']\nlimits: {cpu: x, disk: y}")
    places = [(found.file, found.line, found.column) for found in error.problems]
    assert places == [
        ("p.yaml", 3, 10),
        ("p.yaml", 3, 19),
        ("p.yaml", 4, 15),
        ("p.yaml", 4, 24),
        ("base.yaml", 1, 1),
    ]
    assert "base.yaml:1:1: unknown key 'nework'\n    nework: false\n    ^\n  did you mean" in str(error)
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


@pytest.mark.parametrize(
    "network",
    [
        "true",
        "yes",
        "'*'",
        "['*']",
        "{allow: true}",
        "{allow: ['*']}",
        "{allow: ['*:80']}",
        "{allow: ['*.com']}",
    ]
    + [f"{{allow: [{entry}]}}" for entry in ("0.0.0.0/0", "'::/0'", "0.0.0.0", "{host: '*'}")],
)
def test_an_unbounded_network_has_its_own_code(refusal, network):
    assert (
        refusal(f"typo: 1\ncommands: {{network: {network}}}").code == "cave_sandbox_network_egress_unbounded"
    )


def test_a_credential_cannot_steer_the_runtime(refusal, load):
    for name in ("LD_PRELOAD", "PATH", "PYTHONPATH", "https_proxy", "NODE_OPTIONS", "BASH_ENV"):
        error = refusal({"credentials": {name: {"expose": True}}})
        assert error.code == "cave_sandbox_credential_env_not_allowlisted"
    assert load("credentials: {LDAP_PASSWORD: {expose: true}}").base.credentials[0].name == "LDAP_PASSWORD"


@pytest.mark.parametrize(
    ("mapping", "said"),
    [
        ({"filesystem": {"read": "/tmp"}}, "mapping at filesystem.read: expected a list"),
        ({"filesystem": {"read": {"/tmp"}}}, "this set"),
        ({"filesystem": {"deny": None}}, "found nothing"),
        ({"limits": {"timeout": float("nan")}}, "this float"),
        ({"limits": {"processes": True}}, "whole number"),
        ({"limits": {"memory": 10**5000}}, "this int"),
        ({"env": {"A": True}}, "pass a string"),
        ({"side_effects": "false"}, "true or false"),
    ],
)
def test_a_mapping_is_read_as_strictly(refusal, mapping, said):
    assert said in str(refusal(mapping))


def test_units_and_text_are_read_as_written(load):
    limits = load("limits: {timeout: 30, cpu: 1.5m, memory: 1GB, disk: 1 gib, output: 0.5KiB}").base.limits
    assert (limits.timeout, limits.cpu) == (30, 90)
    assert (limits.memory, limits.disk, limits.output) == (10**9, 2**30, 512)
    assert load_policy({"limits": {"memory": 1 << 20, "timeout": 0.25}}).base.limits.memory == 1 << 20
    rules = load("env: {A: 1.10, B: no, C: 007, D: True, E: ''}\nsubprocesses: [true]").base
    assert dict(rules.env) == {"A": "1.10", "B": "no", "C": "007", "D": "True", "E": ""}
    assert rules.subprocesses[0].value == "true"


def test_an_empty_list_allows_nothing(load):
    rules = load("filesystem:\n  read:\n  # - a\nnetwork:\n  allow:\n    - host: a.org\n      methods:").base
    assert rules.read == rules.network[0].methods == ()


def test_a_name_with_brackets_can_be_granted_if_it_exists(load, tmp_path):
    (tmp_path / "[id]").mkdir()
    assert load("filesystem: {write: ['[id]/new']}").base.write[0].value == f"{tmp_path}/[id]/new"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(load, refusal, encoding):
    text = "---\r\nfilesystem:  \r\n\r\n  read:\r\n  - caf\u00e9 # note\r\n"
    assert load(text.encode(encoding)) == load("filesystem: {read: [caf\u00e9]}")
    (found,) = refusal(f"{text}typo: 1\r\n".encode(encoding)).problems
    assert (found.line, found.column, found.text) == (6, 1, "typo: 1")


def test_another_encoding_is_named_as_the_cause(refusal):
    assert "p.yaml:2:9: the file is not valid utf-8" in str(refusal("env:\n  A: caf\u00e9".encode("latin-1")))


def test_input_past_the_limits_is_refused(refusal, load):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert "50,000 values" in refusal(bomb).message
    assert "1 MiB of text" in refusal(f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]").message
    assert "larger than 1 MiB" in refusal("#" * (1 << 20) + "\n").message
    assert "nested" in refusal("env:\n" + "- " * 10_000).message
    circular = {}
    circular["env"] = circular
    assert "nested" in refusal(circular).message
    shared = load("commands: &same {env: {A: b}}\nsessions: *same")
    assert shared.sessions.env == shared.commands.env == (("A", "b"),)


def test_an_error_cannot_steer_a_terminal(refusal):
    assert "\x1b" not in str(refusal('"\\e[2J": 1\ntools: {"\\e[2J": 1}\nextends: "\\e[2J"'))
    assert "\x1b" not in str(refusal("env: \x1b[2J"))


WORDS = "extends tools env limits timeout network allow host only credentials syscalls deny name args 0 true"
PIECES = [
    *WORDS.split(),
    *"[]{},:?|>'\"\\#%!~*&-\n\t ",
    ": ",
    ": {",
    ": [",
    "\n  ",
    "- ",
    "&a ",
    "*a",
    "---",
    "\\U",
]


@settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join))
def test_any_text_loads_or_gets_a_located_error(load, text):
    try:
        policy = load(text)
    except PolicyError as error:
        assert all(found.line and found.column and found.suggestion for found in error.problems)
    else:
        assert load_policy(policy.to_mapping()) == policy
