"""The wheel works away from the checkout, and so does the demonstration from within it."""

import subprocess
import sys
import zipfile

import pytest

from tests.sandbox.environments import CHECKOUT, make_environment, snippet_with

pytestmark = pytest.mark.host_only


def test_the_wheel_is_pure_and_works_with_its_presets(tmp_path, snippet_entry):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("cavetrio-*-py3-none-any.whl")
    python, site_packages = make_environment(tmp_path / "environment", with_checkout=False)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_packages)
    presets = {f"policies/{path.name}" for path in CHECKOUT.glob("policies/*.yaml")}
    assert all((site_packages / "cavetrio" / name).is_file() for name in ("py.typed", *presets))
    code = "import cavetrio; result = cavetrio.__path__"
    found = snippet_with(python, snippet_entry, code, "--policy", "strict")
    assert found == [str(site_packages / "cavetrio")]


def test_the_demonstration():
    demo = CHECKOUT / "docs/examples/demo/host.py"
    done = subprocess.run([sys.executable, demo], cwd="/", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("'the': 3", "refused read", "refused network", "cave_sandbox_timeout", "0 still running"):
        assert words in done.stdout
