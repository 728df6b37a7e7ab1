from contextlib import nullcontext

import pytest

from tests.egress.harness import proxy_world
from tests.egress.proxy_loops import PROXY_LOOP, SameLoop, asyncio_thread

any_world = pytest.fixture(proxy_world)


@pytest.fixture
def proxy_loop(loop):
    with asyncio_thread() if loop == "asyncio" else nullcontext(SameLoop()) as running:
        yield running


@pytest.fixture
async def world(proxy_loop, any_world):
    """A world whose proxy runs under each event loop."""
    PROXY_LOOP.set(proxy_loop)
    return any_world
