import pytest

from tests.egress.harness import proxy_world

world = pytest.fixture(proxy_world)
