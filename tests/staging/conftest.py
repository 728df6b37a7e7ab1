import subprocess
import sys

import pytest

from cavetrio.staging import find_interpreter


@pytest.fixture
def write(tmp_path):
    """Write files beneath tmp_path, and return it."""

    def write(files):
        for name, contents in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path

    return write


@pytest.fixture
def imported(tmp_path_factory):
    """Import the entry in a new interpreter from a copy of the staged files alone, and return its VALUE."""

    def imported(staged):
        copy = tmp_path_factory.mktemp("copy")
        for name, contents in staged.files.items():
            assert any(name.startswith(f"{grant}/") for grant in staged.read_grants)
            path = copy / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        libraries = find_interpreter().library_paths
        paths = [path if path in libraries else f"{copy}{path}" for path in staged.import_paths]
        script = f"import sys, importlib; sys.path[:0] = {paths}\n"
        script += f"print(importlib.import_module({staged.entry_module!r}).VALUE)"
        return subprocess.check_output([sys.executable, "-ISB", "-c", script], text=True).strip()

    return imported
