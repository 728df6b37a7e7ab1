"""An installer that aims at the host's folders gets advice that works, and no rule that opens them."""

import sys
import zipfile

import pytest

from cavetrio import open_sandbox_sync
from cavetrio.policy.explaining.hints import is_rule
from tests.support import write_files

WHEEL = {
    "greeting.py": "print('hello')\n",
    "greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
    "greeting-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "greeting-1.dist-info/RECORD": "",
}
MAKEFILE = "install:\n\tmkdir -p $(PREFIX)/bin\n\tcp greet $(PREFIX)/bin/greet\n"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a line in a workspace. The host's folders are the test's own, should a write get through."""
    work = write_files(tmp_path / "work", {"greet": "echo hello\n", "Makefile": MAKEFILE})
    with zipfile.ZipFile(work / "greeting-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    write_files(tmp_path / "host", {"bin/other": "", f"lib/{version}/site-packages/other.py": ""})
    monkeypatch.setenv("PATH", f"{tmp_path}/host/bin", prepend=":")
    policy = {"filesystem": {"read": [tmp_path / "host"], "workspaces": [work]}, "limits": {"timeout": "5m"}}
    with open_sandbox_sync(policy=policy) as box:
        yield lambda line: box.run(["sh", "-c", line], workspace=work, env={"HOST": f"{tmp_path}/host"})


@pytest.mark.parametrize(
    ("refused", "advice", "instead"),
    [
        (
            "python -m pip install --no-index --prefix $HOST *.whl",
            "pip install --target DIR",
            "python -m pip install -q --no-index --target lib *.whl && python lib/greeting.py",
        ),
        (
            "make install PREFIX=$HOST",
            "make install PREFIX=DIR",
            "make -s install PREFIX=own && sh own/bin/greet",
        ),
    ],
)
def test_an_install_into_the_host_is_pointed_at_the_workspace(shell, refused, advice, instead):
    result = shell(refused)
    assert result.exit_code and result.denials, result.stderr
    assert all(advice in each.hint and not is_rule(each.hint) for each in result.denials), result.denials
    assert shell(instead).stdout == b"hello\n"


@pytest.mark.parametrize(
    ("complaint", "advice"),
    [
        (
            "npm error EROFS: read-only file system, symlink '../../../js' -> '$HOST/lib/node_modules/js'",
            "npm",
        ),
        (
            "error: failed to open: $HOST/bin/list\n\nCaused by:\n  Read-only file system (os error 30)",
            "cargo",
        ),
        (
            "  cause: failed to create directory \\`$HOST/bin/new\\`: Permission denied (os error 13)",
            "PREFIX",
        ),
    ],
    ids=["npm", "cargo", "uv"],
)
def test_the_complaints_of_other_installers_name_one_path(shell, complaint, advice):
    [denial] = shell(f'echo "{complaint}" >&2; false').denials
    assert "/host/" in denial.target and advice in denial.hint and not is_rule(denial.hint)
