import pytest

from tests.egress.harness import World


@pytest.fixture
async def world(nursery, tmp_path, caplog):
    yield World(nursery, tmp_path)
    # The proxy logs only what it did not expect.
    assert not caplog.get_records("call")
