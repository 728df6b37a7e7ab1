import pytest

from cavetrio import open_sandbox_sync
from tests.guards.projects import Project, make_project


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder that `coding` lets calls work beneath. The user's own Git settings play no part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        patch.chdir(folder := tmp_path_factory.mktemp("projects"))
        yield folder


@pytest.fixture(scope="module")
def box(base):
    with open_sandbox_sync(policy="coding") as box:
        yield box


@pytest.fixture
def top(base):
    return base / f"p{len(list(base.iterdir()))}"


@pytest.fixture
def project(box, top):
    return Project(box, make_project(top))
