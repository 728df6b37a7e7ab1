"""What a session installs goes to that session alone, on top of the host's libraries."""

import importlib.metadata
import importlib.util
import io
import os
import shutil
import sys
import zipfile

import pytest

import cavetrio
from docs.examples.coding_agent.fixtures import package_index
from tests.sandbox.steps import cancel, failure, step
from tests.support import snippet

INSTALL = "install -q --no-index --find-links ."
GREETING = "def main():\n    print('hello')\n"
VERSION_OF_IDNA = "import idna; print(idna.__version__)"


def wheel(name, version="1", files=None, requires=(), script=None):
    """A wheel, as `files=` takes it."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = (files or {f"{name}.py": f"__version__ = {version!r}\n{GREETING}"}) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{script or name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return {f"{name}-{version}-py3-none-any.whl": content.getvalue()}


def output(session, line, **arguments):
    result = session.shell(line, **arguments)
    assert result.exit_code == 0 and not result.denials, result
    return result.stdout.decode().strip()


@pytest.fixture(scope="module")
def box(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, policy="data") as box:
        yield box


@pytest.mark.parametrize(
    "install",
    [
        lambda session: session.shell(f"pip {INSTALL} greet"),
        lambda session: session.run(f"python -m pip {INSTALL} greet".split()),
        lambda session: session.exec(f"%pip {INSTALL} greet\nimport greet"),
        lambda session: session.exec(f"!pip3 {INSTALL} greet\nimport greet"),
        lambda session: session.exec(
            f"import subprocess, sys; subprocess.run([sys.executable, *'-m pip {INSTALL} greet'.split()])\n"
            "import greet"
        ),
    ],
    ids=["shell", "run", "magic", "bang", "subprocess"],
)
def test_an_install_reaches_steps_the_shell_and_the_path(session, install):
    missing = failure(session, "import greet", files=wheel("greet", requires=["trio", "attrs"]))
    assert missing.exception_type == "ModuleNotFoundError"
    assert not install(session).exit_code
    assert step(session, "import greet; greet.__version__").value == "1"
    assert output(session, "greet; python -c 'import greet, trio; greet.main()'") == "hello\nhello"


def test_an_install_from_an_index_needs_only_its_network_rule():
    with package_index() as index:
        line = f"%pip install -q --retries 0 -i http://{index} tinyhtml\nimport tinyhtml; tinyhtml.__name__"
        with cavetrio.open_sandbox_sync(policy="data") as box, box.session() as session:
            assert [each.kind for each in failure(session, line).result.denials] == ["network"]
        policy = {"extends": "data", "network": {"allow": [index]}}
        with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
            assert session.exec(line).value == "tinyhtml"


def test_an_install_reaches_no_tool_no_other_session_and_not_the_host(box, session):
    look = "import importlib.util as util, shutil\n"
    look += "result = [bool(util.find_spec('greet')), bool(shutil.which('greet'))]"
    output(session, f"pip {INSTALL} greet", files=wheel("greet"))
    assert session.exec(f"{look}\nresult").value == [True, True]
    assert snippet(session, look).value == snippet(box, look).value == [False, False]
    with box.session() as other:
        assert other.exec(f"{look}\nresult").value == [False, False]
    assert not importlib.util.find_spec("greet")


def test_sessions_that_share_a_home_do_not_share_their_installs(tmp_path):
    policy = {"extends": "data", "filesystem": {"write": [tmp_path]}, "env": {"HOME": str(tmp_path)}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as first, box.session() as second:
        assert output(first, f"pip {INSTALL} greet && greet", files=wheel("greet")) == "hello"
        assert second.shell("python -c 'import greet'").exit_code == 1


def test_steps_that_may_start_no_program_import_what_the_shell_installs_and_keep_it_after_a_rollback():
    with cavetrio.open_sandbox_sync() as box, box.session() as session:
        session.exec("kept = 1")
        output(session, f"pip {INSTALL} greet", files=wheel("greet"))
        cancel(session, "import greet")
        assert step(session, "import greet; kept, greet.__version__").value == [1, "1"]


def test_the_hosts_scripts_see_an_install_in_a_live_workspace_that_stays_clean(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it():\n    import greet\n")
    for name, content in wheel("greet").items():
        (tmp_path / name).write_bytes(content)
    before, tests = sorted(os.listdir(tmp_path)), "PYTHONDONTWRITEBYTECODE=1 pytest -q -p no:cacheprovider"
    policy = {"extends": "coding", "filesystem": {"workspaces": [tmp_path]}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session(workspace=tmp_path) as session:
        session.shell("export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1")
        assert b"1 failed" in session.shell(tests).stdout
        assert "1 passed" in output(session, f"pip {INSTALL} greet && {tests}")
    assert sorted(os.listdir(tmp_path)) == before


def test_an_upgrade_of_the_hosts_library_gives_the_new_version_and_says_so_if_it_was_imported(session):
    hosts = importlib.metadata.version("idna")
    assert step(session, "import idna as old; old.__version__").value == hosts
    assert output(session, f"python -c '{VERSION_OF_IDNA}'") == hosts
    output(session, f"pip {INSTALL} -U idna", files=wheel("idna", "999"))
    result = step(session, VERSION_OF_IDNA)
    assert result.stdout == b"999\n" and b"idna-999 was installed after its import" in result.stderr
    assert output(session, f"python -c '{VERSION_OF_IDNA}'") == "999"
    result = session.exec(f"%pip {INSTALL} -U idna\n{VERSION_OF_IDNA}", files=wheel("idna", "1000"))
    assert result.stdout.endswith(b"1000\n")
    assert step(session, VERSION_OF_IDNA).stderr == b""
    assert importlib.metadata.version("idna") == hosts


def test_compiled_code_that_is_loaded_stays_and_the_step_is_told(session):
    hosts = step(session, "import msgspec; msgspec.__version__").value
    code = f"import os; os.system('pip {INSTALL} -U msgspec'); import msgspec; msgspec.__version__"
    result = session.exec(code, files=wheel("msgspec", "999"))
    assert result.value == hosts and b"msgspec-999" in result.stderr and b"OLD version" in result.stderr
    assert output(session, "python -c 'import msgspec; print(msgspec.__version__)'") == "999"


def test_a_path_file_takes_effect_ahead_of_the_hosts_libraries(session):
    files = {"project.pth": "checkout\n", "checkout/idna.py": "__version__ = 'edited'\n"}
    session.exec("1")
    output(session, f"pip {INSTALL} project", files=wheel("project", files=files))
    assert step(session, VERSION_OF_IDNA).stdout == b"edited\n"
    assert output(session, f"python -c '{VERSION_OF_IDNA}'") == "edited"


def test_a_virtual_environment_of_the_sessions_own_works_as_usual(session):
    output(session, "python -m venv env && . env/bin/activate", collect=[])
    where = output(session, f"pip {INSTALL} greet && command -v greet", files=wheel("greet"), collect=[])
    assert where == f"{session.directory}/env/bin/greet"
    assert session.shell("python -c 'import trio'", collect=[]).exit_code == 1
    assert session.shell("deactivate; python -c 'import trio' && greet", collect=[]).exit_code == 127


@pytest.mark.skipif(not shutil.which("uv", path=os.path.dirname(sys.executable)), reason="needs uv")
def test_uv_installs_into_the_session_unless_the_project_has_an_environment(session):
    assert output(session, f"uv pip {INSTALL} greet && greet", files=wheel("greet")) == "hello"
    assert step(session, "import greet; greet.__version__").value == "1"
    line = f"uv venv -q && uv pip {INSTALL} other && .venv/bin/other"
    assert output(session, line, files=wheel("other")) == "hello"
    assert failure(session, "import other").exception_type == "ModuleNotFoundError"


def test_a_path_that_the_policy_sets_is_left_alone():
    policy = {"extends": "data", "env": {"PATH": "/usr/bin:/bin"}}
    with cavetrio.open_sandbox_sync(policy=policy) as box, box.session() as session:
        assert output(session, "echo $PATH") == "/usr/bin:/bin"
        code = f"%pip {INSTALL} greet\nimport greet, os; os.environ['PATH']"
        assert session.exec(code, files=wheel("greet")).value == "/usr/bin:/bin"
