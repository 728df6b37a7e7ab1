import os
import select
from contextlib import closing, nullcontext

import pytest

from cavetrio.linux import sleeper as sleeper_module
from cavetrio.linux.sleeper import Sleeper

pytestmark = pytest.mark.host_only
PATIENCE = 30


@pytest.fixture
def demand(monkeypatch):
    """One that no guard of another test is in."""
    with select.epoll() as own:
        monkeypatch.setattr(sleeper_module, "demand", lambda: nullcontext(own))
        yield own


def test_a_sleep_says_whether_it_was_woken(demand):
    with closing(Sleeper()) as sleeper:
        sleeper.wake()
        assert [sleeper.sleep(), sleeper.sleep(0), sleeper.sleep(0.001)] == [True, False, False]
    sleeper.wake()


def test_a_thread_that_has_read_its_input_is_in_demand_until_it_closes(demand):
    with closing(Sleeper()) as sleeper:
        sleeper.wake()
        sleeper.sleep()
        assert demand.poll(PATIENCE)
    assert not demand.poll(0)


def test_a_shared_descriptor_stays_in_demand_while_any_thread_watches_it(demand):
    ready = os.eventfd(1)
    with closing(Sleeper()) as first, closing(Sleeper()) as second:
        first.watch(ready)
        second.watch(ready)
        first.ignore(ready)
        assert ready in dict(demand.poll(0))
        second.ignore(ready)
        assert ready not in dict(demand.poll(0))
    os.close(ready)
