import pytest

import cavetrio


@pytest.fixture(scope="module")
def box(request):
    """A sandbox under the POLICY of the test's module."""
    with cavetrio.open_sandbox_sync(policy=request.module.POLICY) as box:
        yield box


@pytest.fixture
def session(box):
    with box.session() as session:
        yield session


@pytest.fixture
def python(box):
    """A session of the module's own `box`."""
    with box.session() as session:
        yield session
