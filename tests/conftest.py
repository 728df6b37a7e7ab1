import functools
import gc
import secrets

import anyio
import pytest

from tests.support import LEVEL, SNIPPET_TOOL, write_files

# Under asyncio only the host's half differs, so one level is enough.
LOOPS = ["trio", pytest.param("asyncio", marks=pytest.mark.host_only)]


def pytest_collection_modifyitems(config, items):
    """The suite runs once at each isolation level, which CAVETRIO_ISOLATION names."""
    other = [item for item in items if (mark := item.get_closest_marker("level")) and mark.args[0] != LEVEL]
    config.hook.pytest_deselected(items=other)
    items[:] = [item for item in items if item not in other]


def pytest_collection_finish():
    gc.freeze()  # or each collection would look through all the libraries that the tests import


@pytest.fixture(scope="session", autouse=True)
def own_ledger(tmp_path_factory):
    """What the guards remember of the tests' calls stays out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(params=LOOPS)
def run_async(request):
    """Runs a host's async function, written with anyio, under each event loop."""
    return functools.partial(anyio.run, backend=request.param)


@pytest.fixture(scope="module", params=LOOPS)
def loop(request):
    """Each event loop's name, for a fixture that a module shares."""
    return request.param


@pytest.fixture(scope="session")
def snippet_entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("snippet"), {"tools.py": SNIPPET_TOOL}) / "tools.py"


@pytest.fixture
def marker():
    """A name for a test's processes, short enough to be a process name, that no other process has."""
    return "mark" + secrets.token_hex(5)
