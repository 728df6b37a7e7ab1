"""The key `toolchains`: how it is read and merged, what it finds on a host, and what it refuses to trust."""

import json
import os

import attrs
import jsonschema
import pytest

from cavetrio import PolicyError
from cavetrio.cli.policy_checks import check_policy
from cavetrio.policy import load_policy
from cavetrio.policy.compiling.plan import compile_plan
from cavetrio.policy.explaining.access import explain_exec, explain_path
from cavetrio.policy.explaining.ceiling import widenings
from cavetrio.policy.installed.program_files import find_program_files
from cavetrio.policy.installed.toolchains import TOOLCHAINS
from cavetrio.policy.language.schema import json_schema
from cavetrio.staging import find_interpreter
from cavetrio.supervisor.setup import Options, prepare
from tests.policy.homes import LAYOUTS, MAVEN_LOGIN, PLAIN_MAVEN_SETTINGS, install, move_home, write_programs
from tests.support import cli_here, write_files

NODES = [f".nvm/versions/node/{version}/bin/node" for version in ("v9.0.0", "v18.2.0", "v18.10.0", "v20.1.0")]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    home = move_home(monkeypatch, tmp_path / "home")
    install(monkeypatch, home, "rustup", "nvm")
    return home


def plan_of(policy, ceiling=None):
    return prepare(Options(policy=policy, ceiling=ceiling)).plan_for_commands()


def names(rules):
    return rules.toolchains if rules.toolchains == "auto" else [rule.value for rule in rules.toolchains]


def can_read(plan, path):
    return explain_path(plan, "read", str(path)).allowed


def test_every_toolchain_has_an_imitation_and_a_row_in_the_manual():
    with open(f"{os.path.dirname(__file__)}/../../docs/toolchains.md") as page:
        text = page.read()
    assert LAYOUTS.keys() == TOOLCHAINS.keys()
    assert [name for name in TOOLCHAINS if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("policy", "top", "commands"),
    [
        ({}, [], []),
        ({"extends": "coding"}, "auto", "auto"),
        ({"extends": "coding", "toolchains": []}, [], []),
        ({"extends": "coding", "toolchains": ["go"]}, ["go"], ["go"]),
        ({"extends": "coding", "commands": {"toolchains": []}}, "auto", []),
        ({"extends": "coding", "commands": {"toolchains": ["go"]}}, "auto", ["go"]),
        ({"toolchains": ["go"], "commands": {"toolchains": ["uv"]}}, ["go"], ["go", "uv"]),
        ({"toolchains": ["go"], "commands": {"toolchains": {"only": ["uv"]}}}, ["go"], ["uv"]),
        ({"toolchains": ["go"], "commands": {"toolchains": "auto"}}, ["go"], "auto"),
    ],
)
def test_merging_writing_back_and_the_schema(policy, top, commands):
    loaded = load_policy(policy)
    assert (names(loaded.base), names(loaded.commands)) == (top, commands)
    assert load_policy(loaded.to_mapping()) == loaded
    jsonschema.validate(policy, json_schema())


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (["cargo"], "`rustup`"),
        (["pyevn"], "`pyenv`"),
        (["cobol"], "filesystem.read"),
        (["auto"], "toolchains: auto"),
        (True, "write auto"),
        ("nvm", "write auto"),
    ],
)
def test_a_mistake_gets_advice(value, advice):
    with pytest.raises(PolicyError) as refusal:
        load_policy({"toolchains": value})
    assert advice in refusal.value.problems[0].suggestion
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"toolchains": value}, json_schema())


def test_a_key_with_nothing_under_it_changes_nothing_and_is_warned_of(tmp_path):
    file = write_files(tmp_path, {"p.yaml": "extends: coding\ntoolchains:\n"}) / "p.yaml"
    assert load_policy(file) == load_policy({"extends": "coding"})
    assert "write []" in check_policy(file)[1][0].suggestion


def test_a_named_toolchain_must_be_there(tmp_path):
    write_files(tmp_path, {"p.yaml": "toolchains: [nvm, sdkman, rbenv]\nsubprocesses: [cargo-none, node]"})
    problems = check_policy(tmp_path / "p.yaml")[0]
    assert [(each.line, each.column) for each in problems] == [(1, 19), (1, 27), (2, 16)]
    assert "~/.sdkman" in problems[0].suggestion


@pytest.mark.parametrize(
    ("files", "on_path", "version"),
    [
        ({}, None, "v20.1.0"),
        ({"default": "18\n"}, None, "v18.10.0"),
        ({"default": "v18.2.0"}, None, "v18.2.0"),
        ({"default": "lts/*", "lts/*": "lts/old", "lts/old": "v9.0.0"}, None, "v9.0.0"),
        ({"default": "node"}, None, "v20.1.0"),
        ({"default": "default"}, None, "v20.1.0"),
        ({"default": "system"}, None, None),
        ({"default": "18"}, "v9.0.0", "v9.0.0"),
    ],
)
def test_the_version_is_the_hosts_and_never_the_projects(home, monkeypatch, files, on_path, version):
    write_programs(home, NODES)
    write_files(home / ".nvm/alias", files)
    write_files(".", {".nvmrc": "v18.2.0"})
    if on_path:
        monkeypatch.setenv("PATH", f"{home}/.nvm/versions/node/{on_path}/bin", prepend=":")
    found = [folder.split("/")[-2] for folder in plan_of("coding").search_path if ".nvm" in folder]
    assert found == ([version] if version else [])


def test_sdkman_has_the_current_version_of_each_candidate(home):
    candidates = home / ".sdkman/candidates"
    write_programs(candidates, ["java/17-tem/bin/java", "java/21-tem/bin/java", "sbt/1.9/bin/sbt"])
    (candidates / "java/current").symlink_to(candidates / "java/17-tem")
    path = plan_of({"toolchains": ["sdkman"]}).search_path
    assert path[1:3] == (f"{candidates}/java/17-tem/bin", f"{candidates}/sbt/1.9/bin")


def test_the_systems_python_stays_first_without_shadowing_other_programs(home, monkeypatch):
    install(monkeypatch, home, "conda")
    write_programs(home, ["miniforge3/envs/active/bin/python3"])
    interpreter = attrs.evolve(find_interpreter(), executable="/usr/bin/python3")
    path = compile_plan(
        load_policy({"toolchains": ["rustup", "conda"]}).base, interpreter=interpreter
    ).search_path
    assert path[:3] == (f"{home}/.cargo/bin", "/usr/bin", f"{home}/miniforge3/envs/active/bin")


@pytest.mark.parametrize(
    "writing",
    [
        {"filesystem": {"workspaces": ["~"]}},
        {"filesystem": {"write": ["~/.nvm"]}},
        {"filesystem": {"write": ["~/.nvm/versions/node/v9.0.0/bin"]}},
        {"tools": {"other": {"filesystem": {"write": ["~"]}}}},
    ],
)
def test_a_toolchain_that_calls_can_change_is_left_out_and_that_is_said(home, writing):
    plan = plan_of({"toolchains": "auto", **writing})
    assert not any(".nvm" in folder for folder in plan.search_path)
    assert any("nvm" in each.message for each in check_policy({"toolchains": "auto", **writing})[1])
    with pytest.raises(PolicyError, match="calls can write in"):
        plan_of({"toolchains": ["nvm"], **writing})


def test_a_write_grant_beside_a_toolchains_parts_or_without_effect_leaves_it_trusted(home):
    assert explain_exec(
        plan_of({"toolchains": "auto", "filesystem": {"write": ["~/.cargo/registry"]}}), "cargo"
    ).allowed
    idle = {"toolchains": "auto", "side_effects": False, "filesystem": {"workspaces": ["~"]}}
    assert f"{home}/.cargo/bin" in plan_of(idle).search_path


def test_a_symlink_in_a_workspace_does_not_choose_a_toolchain(home, tmp_path, monkeypatch):
    write_programs(tmp_path / "private", ["versions/plans", "uv"])
    os.symlink(tmp_path / "private", "link")
    monkeypatch.setenv("PYENV_ROOT", os.path.abspath("link"))
    monkeypatch.setenv("PATH", os.path.abspath("link"), prepend=":")
    for name in ("versions/plans", "uv"):
        assert not can_read(plan_of("coding"), tmp_path / "private" / name)
        assert can_read(plan_of({"toolchains": "auto"}), tmp_path / "private" / name)


def test_a_variable_that_names_the_project_falls_back_to_the_usual_place(home, monkeypatch):
    write_programs(home.parent / "project", [".cargo/bin/cargo"])
    monkeypatch.setenv("CARGO_HOME", os.path.abspath(".cargo"))
    assert [folder for folder in plan_of("coding").search_path if ".cargo" in folder] == [
        f"{home}/.cargo/bin"
    ]


def test_a_part_that_is_a_symlink_grants_nothing(home):
    write_files(home, {"private/key": ""})
    (home / ".nvm/alias").symlink_to(home / "private")
    assert not can_read(plan_of("coding"), home / ".nvm/alias/key")
    assert can_read(plan_of("coding"), home / ".nvm/nvm.sh")


def test_a_toolchain_that_was_unpacked_in_the_home_does_not_open_the_home(home, monkeypatch):
    write_programs(home, ["bin/java", "notes"])
    monkeypatch.setenv("JAVA_HOME", str(home))
    assert not can_read(plan_of("coding"), home / "notes")


def test_only_a_deny_that_is_aimed_at_a_toolchain_costs_a_walk(home):
    def walked(*deny):
        return [path for path, _ in plan_of({"toolchains": "auto", "filesystem": {"deny": list(deny)}}).trees]

    assert walked() == walked("**/*.pem", "~/*.txt", "~/.rustup-old", "secrets/**") == []
    assert walked("~/.rustup/toolchains/stable") == [f"{home}/.rustup/toolchains"]
    assert walked("~/.car*/bin") == walked("~/.cargo") == walked("~/.cargo/**/x") == [f"{home}/.cargo/bin"]


@pytest.mark.parametrize(
    ("ours", "theirs", "wider"),
    [
        ("auto", "auto", []),
        (["go"], "auto", []),
        (["go"], ["go", "uv"], []),
        (["go", "uv"], ["go"], ["toolchains allows uv"]),
        ("auto", list(TOOLCHAINS), ["toolchains allows any toolchain"]),
    ],
)
def test_ceilings(ours, theirs, wider):
    found = widenings(load_policy({"toolchains": ours}), load_policy({"toolchains": theirs}))
    assert list(map(str, found)) == wider


def test_a_ceilings_denial_within_a_toolchain_must_be_kept(home):
    ceiling = {"toolchains": "auto", "filesystem": {"deny": ["~/.rustup/toolchains/stable"]}}
    with pytest.raises(PolicyError, match="lacks"):
        plan_of({"toolchains": ["rustup"]}, ceiling)
    assert can_read(plan_of({"toolchains": ["nvm"]}, ceiling), home / ".nvm/nvm.sh")


def test_the_presets_auto_gives_way_to_a_ceiling_and_a_written_one_does_not(home):
    ceiling = {"extends": "coding", "toolchains": ["nvm", "sdkman"], "tools": {"plain": {"toolchains": []}}}
    setup = prepare(Options(policy="coding", ceiling=ceiling))
    plan = setup.plan_for_commands()
    assert can_read(plan, home / ".nvm/nvm.sh")
    assert not can_read(setup.plan_for_tool("plain"), home / ".nvm/nvm.sh")
    assert "ceiling" in explain_path(plan, "read", f"{home}/.cargo/bin/cargo").hint
    with pytest.raises(PolicyError, match="any toolchain"):
        plan_of({"extends": "coding", "toolchains": "auto"}, ceiling)


def test_show_and_explain(home):
    assert "toolchains: auto" in cli_here("policy", "show", "coding").stdout

    def explain(*words):
        return json.loads(cli_here("policy", "explain", *words, "--commands", "--json").stdout)

    assert explain("read", "~/.rustup/settings.toml", "coding")["origin"]["file"] == "preset coding"
    assert explain("read", "~/.rustup/settings.toml", "strict")["hint"] == "toolchains: [rustup]"
    assert explain("exec", "~/.cargo/bin/cargo", "strict")["hint"] == "toolchains: [rustup]"
    assert not explain("write", "~/.rustup/settings.toml", "coding")["allowed"]


@pytest.mark.parametrize(
    ("name", "text", "is_shown"),
    [
        ("maven/settings.xml", PLAIN_MAVEN_SETTINGS, True),
        ("maven/settings.xml", MAVEN_LOGIN, False),
        ("maven/settings.xml", f"<!-- {MAVEN_LOGIN} -->", False),
        ("maven/settings.xml", "<mirror><url>https://me:word@repo.example</url></mirror>", False),
        ("maven/settings.xml", "<profile><properties><db>word</db></properties></profile>", False),
        ("maven/settings.xml", MAVEN_LOGIN.encode("utf-16-le").decode(), False),
        ("maven/settings.xml.bak", PLAIN_MAVEN_SETTINGS, False),
        ("maven/settings-security.xml", "", False),
        ("php/8.2/mods-available/ctype.ini", "extension=ctype.so", True),
        ("php/8.2/mods-available/monitor.ini", "monitor.license = abc", False),
        *((name, "", False) for name in ("pip.conf", "npmrc", "php/8.2/cli/php.ini", "chromium/policies/a")),
    ],
)
def test_which_settings_in_etc_are_shown(tmp_path, name, text, is_shown):
    etc = write_files(tmp_path / "root/etc", {name: text, "maven/m2.conf": ""})
    shown = [path for parts in find_program_files(str(etc.parent)) for path in parts.paths]
    assert any((etc / name).is_relative_to(path) for path in shown) == is_shown
    assert any((etc / "maven/m2.conf").is_relative_to(path) for path in shown)
