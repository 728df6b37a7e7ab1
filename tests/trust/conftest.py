import gc
import tempfile

import pytest

from tests.support import write_files
from tests.trust.harness import TOOLS, Tripwire, Uses, holdings, serving_download


@pytest.fixture(scope="session")
def entry(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("trust"), {"tools.py": TOOLS}) / "tools.py"


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """The host's temporary folder."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def uses(entry, marker, temporary, monkeypatch, caplog):
    """Afterwards, checks that nothing was left behind."""
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    gc.collect()
    before = holdings(temporary)
    with serving_download() as port:
        yield Uses(entry, marker, port)
    assert holdings(temporary) == before
    assert not caplog.get_records("call")


@pytest.fixture
def tripwire(monkeypatch):
    tripwire = Tripwire()
    tripwire.install(monkeypatch.setattr)
    return tripwire
