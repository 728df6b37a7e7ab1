"""Toolchains and distributions' programs run with a preset alone, and their logins stay out of reach."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cavetrio import CallRefused, PolicyError, ToolFailed, open_sandbox_sync
from cavetrio.doctor import Report
from cavetrio.policy.explaining.hints import is_rule
from cavetrio.policy.installed import program_files
from tests.policy.homes import LAYOUTS, SECRET, install, move_home, write_programs
from tests.sandbox.environments import make_environment, snippet_with
from tests.support import cli_here, snippet, write_files

WORKSPACES = {"filesystem": {"workspaces": ["."]}}
PYENV_PYTHONS = sorted(Path.home().glob(".pyenv/versions/3.1*/bin/python"), reverse=True)
ACTIVATE = ". .venv/bin/activate; python -V"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def home(tmp_path, monkeypatch):
    return move_home(monkeypatch, tmp_path / "home")


def run(policy, line, **options):
    with open_sandbox_sync(policy=policy, **options) as box:
        return box.run(["sh", "-c", line], workspace=".")


def with_hint(policy, denial):
    added = YAML(typ="safe").load(denial.hint)
    return policy | {
        key: policy.get(key, {}) | value if isinstance(value, dict) else value for key, value in added.items()
    }


def test_every_toolchain_runs_under_coding_and_shows_no_login(home, monkeypatch):
    install(monkeypatch, home, *LAYOUTS)
    with open_sandbox_sync(policy="coding") as box:
        assert (
            box.run(["sh", "-c", "command -v python"])
            .stdout.decode()
            .startswith(os.path.dirname(sys.executable))
        )
        for program, public, private in LAYOUTS.values():
            if not program.endswith("/uvx"):  # which the host's own environment may have too
                assert box.run([os.path.basename(program)]).stdout.decode() == f"{program}\n"
            for path in (program, *public):
                assert path in box.run(["cat", str(home / path)]).stdout.decode()
            for path in private:
                assert SECRET in (home / path).read_text()
                assert box.run(["cat", str(home / path)]).stdout == b"", path
            assert box.run(["sh", "-c", f"echo changed >> {home / program}"]).exit_code
            assert "changed" not in (home / program).read_text()


def test_variables_are_set_but_caches_stay_in_the_calls_home(home, monkeypatch):
    install(monkeypatch, home, "rustup", "go", "java")
    monkeypatch.setenv("CARGO_HOME", str(home / ".cargo"))
    monkeypatch.setenv("GOPATH", str(home / "go"))
    line = "echo $RUSTUP_HOME $JAVA_HOME ${CARGO_HOME-unset} ${GOPATH-unset}"
    assert run("coding", line).stdout.decode() == f"{home}/.rustup {home}/jdk unset unset\n"
    own = {"extends": "coding", "env": {"JAVA_HOME": "/mine"}}
    assert run(own, "echo $JAVA_HOME").stdout == b"/mine\n"


def test_tools_and_sessions_have_them_too(home, monkeypatch, snippet_entry):
    install(monkeypatch, home, "bun")
    code = "import subprocess; result = subprocess.check_output(['bun'], text=True)"
    with open_sandbox_sync(snippet_entry, policy="coding") as box, box.session() as session:
        assert snippet(box, code).value == ".bun/bin/bun\n"
        assert session.shell("bun").stdout == b".bun/bin/bun\n"
    with open_sandbox_sync(snippet_entry, policy={"subprocesses": True}) as box:
        with pytest.raises(ToolFailed, match=r"toolchains: \[bun\]"):
            snippet(box, code)
        with pytest.raises(CallRefused, match=r"toolchains: \[bun\]"):
            box.run(["bun"])


@pytest.mark.parametrize(
    "line", ["bun", "bash -c bun", "env bun", "bun | cat", "bun 2>&1", "{}/.bun/bin/bun"]
)
def test_the_denial_of_an_ungranted_toolchain_names_it(home, monkeypatch, line):
    install(monkeypatch, home, "bun")
    [denial] = run(WORKSPACES, line.format(home)).denials
    assert denial.hint == "toolchains: [bun]"
    assert run(with_hint(WORKSPACES, denial), line.format(home)).stdout == b".bun/bin/bun\n"


def test_a_program_that_no_toolchain_has_is_no_denial(home):
    assert run(WORKSPACES, "bun").denials == ()


def test_a_toolchain_among_the_workspaces_is_left_out_and_the_denial_says_why(home, monkeypatch):
    install(monkeypatch, home, "bun")
    monkeypatch.chdir(home)
    [denial] = run("coding", "bun").denials
    assert f"calls can write in '{home}'" in denial.hint and not is_rule(denial.hint)


def test_a_path_of_the_policys_own_is_named_as_the_cause(home, monkeypatch):
    install(monkeypatch, home, "bun")
    [denial] = run({"extends": "coding", "env": {"PATH": "/usr/bin:/bin"}}, "bun").denials
    assert f"add '{home}/.bun/bin'" in denial.hint


def test_the_hint_for_a_file_that_was_left_out_warns_of_passwords(home, monkeypatch):
    install(monkeypatch, home, "maven")
    [denial] = run("coding", f"cat {home}/maven/conf/settings.xml").denials
    assert denial.hint.endswith("unless it holds a password")


def test_a_deny_holds_inside_a_toolchain(home, monkeypatch):
    install(monkeypatch, home, "bun")
    write_programs(home, [".bun/bin/deploy"])
    policy = {"extends": "coding", "filesystem": {"deny": ["~/.bun/bin/dep*"]}}
    assert run(policy, f"bun; cat {home}/.bun/bin/deploy").stdout == b".bun/bin/bun\n"
    assert b"deploy" in run("coding", f"cat {home}/.bun/bin/deploy").stdout


@pytest.mark.skipif(not os.path.isdir(os.path.expanduser("~/.rustup")), reason="this user has no rustup")
def test_the_real_cargo_builds_and_runs(project):
    manifest = '[package]\nname = "a"\nversion = "0.1.0"\nedition = "2021"'
    write_files(project, {"Cargo.toml": manifest, "src/main.rs": 'fn main() { println!("built"); }'})
    result = run("coding", "cargo run --quiet --offline")
    assert result.stdout == b"built\n", result.stderr


@pytest.mark.skipif(not PYENV_PYTHONS, reason="this user has no pyenv")
def test_a_virtual_environment_of_the_real_pyenv(project):
    python = next(
        (each for each in PYENV_PYTHONS if not each.is_relative_to(sys.base_prefix)), PYENV_PYTHONS[0]
    )
    subprocess.run([python, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    assert run("coding", ACTIVATE).stdout == subprocess.check_output([python, "-V"])


def make_venv(project, prefix):
    """One whose Python says that it is 3.99."""
    write_files(prefix, {"bin/python3.99": f"#!/bin/sh\ncat {prefix}/lib/version\n", "lib/version": "3.99\n"})
    (prefix / "bin/python3.99").chmod(0o755)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (project / ".venv/bin/python").unlink()
    (project / ".venv/bin/python").symlink_to(prefix / "bin/python3.99")


@pytest.mark.parametrize(
    "line",
    [ACTIVATE, "cd .venv && . bin/activate && python -V", "PATH=$PWD/.venv/bin:$PATH python -V", "sh a.sh"],
)
def test_a_virtual_environment_runs_its_own_python_or_gives_a_denial(home, project, line):
    make_venv(project, home / ".pyenv/versions/3.99.0")
    write_files(project, {"a.sh": ACTIVATE})
    granted = run("coding", line)
    assert (granted.stdout, granted.denials) == (b"3.99\n", ())
    [denial] = run(WORKSPACES, line).denials
    assert denial.target == f"{project}/.venv/bin/python"
    assert denial.hint.startswith("toolchains: [pyenv]")


def test_a_virtual_environment_of_any_other_python_gets_a_hint_that_works(home, project, tmp_path):
    make_venv(project, tmp_path / "built")
    with open_sandbox_sync(policy=WORKSPACES) as box, box.session(workspace=".") as session:
        assert session.shell("ls").denials == ()
        [denial] = session.shell(". .venv/bin/activate").denials
    assert run(with_hint(WORKSPACES, denial), ACTIVATE).stdout == b"3.99\n"


def test_the_hosts_conda_environment_has_its_helpers_and_not_its_variables(tmp_path, snippet_entry):
    python, _ = make_environment(tmp_path / "env")
    write_programs(tmp_path / "env", ["libexec/git-core/git-remote-http", "conda-meta/state"])
    code = """
        import sys
        result = [open(f"{sys.prefix}/libexec/git-core/git-remote-http").read(2)]
        try:
            result.append(open(f"{sys.prefix}/conda-meta/state").read(2))
        except OSError:
            pass
    """
    assert snippet_with(python, snippet_entry, code) == ["#!"]


@pytest.mark.host_only
def test_learn_names_the_toolchain_that_a_run_used(home, monkeypatch):
    install(monkeypatch, home, "bun", "deno")
    learned = cli_here("learn", "--ceiling", "coding", "--json", "--", "bun")
    policy = json.loads(learned.stdout)["policy"]
    assert policy["commands"]["toolchains"] == ["bun"] and "filesystem" not in policy["commands"]


@pytest.mark.host_only
def test_a_lock_is_the_same_whatever_the_host_or_the_ceiling_has(home, project, monkeypatch):
    monkeypatch.setattr(
        "cavetrio.cli.build.verify_conformance", lambda isolation: Report(isolation, (), None)
    )
    write_files(project, {"ceiling.yaml": "extends: coding\ntoolchains: [deno]"})
    shutil.copy(Path(__file__).with_name("version1") / "tools.py", project)
    assert cli_here("build", "tools.py", "--policy", "coding", "--ceiling", "ceiling.yaml").exit_code == 0
    install(monkeypatch, home, "bun")
    assert run("coding", "bun", entry="tools.py", lock="cavetrio.lock").exit_code == 0
    with pytest.raises(PolicyError, match="'toolchains' has changed"):
        run({"extends": "coding", "toolchains": ["bun"]}, "bun", entry="tools.py", lock="cavetrio.lock")


@pytest.mark.host_only
def test_a_lock_from_before_coding_had_toolchains_opens_without_them(home, project, monkeypatch):
    install(monkeypatch, home, "bun")
    shutil.copytree(Path(__file__).with_name("version1") / "coding", project, dirs_exist_ok=True)
    locked = {"entry": "tools.py", "lock": "cavetrio.lock"}
    result = run("coding", "bun", **locked)
    assert result.exit_code == 127 and "cavetrio build" in result.denials[0].hint
    with pytest.raises(PolicyError, match="'toolchains' is new"):
        run({"extends": "coding", "toolchains": "auto"}, "bun", **locked)


DEBIAN = {
    "maven": ("/usr/bin/mvn -v", b"Apache Maven", "/etc/maven"),
    "chromium": ("/usr/bin/chromium --version", b"Chromium", "/etc/chromium.d"),
    "dpkg": ("dpkg -s dpkg", b"install ok installed", None),
}


@pytest.mark.parametrize("name", DEBIAN)
def test_a_debian_program_finds_its_settings(name):
    line, output, _ = DEBIAN[name]
    result = run("coding", line)
    assert result.exit_code == 0 and output in result.stdout, result.stderr


@pytest.mark.parametrize("name", ["maven", "chromium"])
def test_a_program_that_lacks_its_settings_gets_a_denial(name, monkeypatch):
    monkeypatch.setattr(program_files, "_PUBLIC", {})
    line, _, folder = DEBIAN[name]
    result = run("coding", line)
    assert result.exit_code and f'read: ["{folder}' in result.denials[0].hint
    assert "password" in result.denials[0].hint


@pytest.mark.parametrize(
    "message",
    [
        "E: Unable to read /etc/apt/ - opendir (13)",
        "config file /etc/apt not found",
        "Could not load </etc/apt>.",
    ],
)
def test_other_words_for_missing_settings(message):
    line = f"echo '{message}' >&2; false"
    assert [(each.kind, each.target) for each in run(WORKSPACES, line).denials] == [("read", "/etc/apt")]
    assert run(WORKSPACES, line.replace("/etc/apt", "/etc/fonts")).denials == ()


@pytest.mark.parametrize(
    "line",
    [
        "node -e 'fs.readFileSync(path.resolve(\"web/.env\"))'",
        "node -e 'fs.readFileSync(path.resolve(\"web/.env\"))' 2>&1 | tail -30",
        'cd web && python -c \'import io; getattr(io, "open")(".env")\'',
        "cd web; bash -c '. ./.env; true'",
    ],
    ids=["vite", "piped", "python-dotenv", "sourced"],
)
def test_a_program_that_stops_at_a_hidden_env_file_is_told_what_to_do(project, line):
    write_files(project, {"web/.env": "KEY=1"})
    [denial] = run(WORKSPACES, line).denials
    assert (denial.kind, denial.target) == ("read", f"{project}/web/.env") and "secret" in denial.hint
    allowed = run(with_hint(WORKSPACES, denial), line)
    assert (allowed.exit_code, allowed.stdout, allowed.stderr, allowed.denials) == (0, b"", b"", ())


def test_a_test_runner_that_reports_a_hidden_env_file_on_stdout(project):
    write_files(project, {".env": "KEY=1", "test_a.py": "def test_a():\n    open('.env').close()"})
    line = "python -m pytest -q -p no:cacheprovider"
    policy = WORKSPACES | {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    [denial] = run(policy, line).denials
    assert (denial.kind, denial.target) == ("read", f"{project}/.env")
    assert run(with_hint(policy, denial), line).exit_code == 0


def test_a_hidden_env_file_in_a_shells_own_folder_is_a_refused_read(project):
    write_files(project, {"web/.env": "KEY=1"})
    with open_sandbox_sync(policy="coding") as box, box.session(workspace=".") as session:
        session.shell("cd web")
        [denial] = session.shell("cat .env").denials
    assert denial.kind == "read" and denial.target.endswith(".env") and "secret" in denial.hint
