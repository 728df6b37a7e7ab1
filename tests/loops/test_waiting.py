"""Tasks that wait for one another, and for descriptors."""

import errno
import os
import socket
from contextlib import suppress

import anyio
import pytest

from cavetrio import loops

pytestmark = pytest.mark.host_only


async def start(nursery, function, *arguments):
    """Starts a task in a scope of its own, lets it run until it waits, and returns the scope."""
    scope = loops.cancel_scope()

    async def run():
        with scope:
            await function(*arguments)

    nursery.start_soon(run)
    await anyio.wait_all_tasks_blocked()
    return scope


def test_a_queue_wakes_the_longest_asleep_first(run_async):
    async def main():
        queue, woken = loops.WaitQueue(), []

        async def sleep(name):
            await queue.wait()
            woken.append(name)

        async with loops.open_nursery() as nursery:
            scopes = {name: await start(nursery, sleep, name) for name in "abcde"}
            scopes["b"].cancel()
            for expected in ("a", "ac"):
                queue.wake_one()
                await anyio.wait_all_tasks_blocked()
                assert "".join(woken) == expected
            assert len(queue) == 2
            queue.wake_all()
        assert (sorted(woken), len(queue)) == (list("acde"), 0)

    run_async(main)


@pytest.mark.parametrize("cancel_first", [True, False])
@pytest.mark.parametrize("kind", ["queue", "semaphore"])
def test_a_wake_that_races_with_a_cancellation_reaches_exactly_one_task(run_async, kind, cancel_first):
    async def main():
        queue, places, woken = loops.WaitQueue(), loops.Semaphore(0), []
        wait, wake = (queue.wait, queue.wake_one) if kind == "queue" else (places.acquire, places.release)

        async def sleep(name):
            await wait()
            woken.append(name)

        async with loops.open_nursery() as nursery:
            first, *_ = [await start(nursery, sleep, name) for name in "abc"]
            for step in (first.cancel, wake) if cancel_first else (wake, first.cancel):
                step()
            await anyio.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        assert woken == (["b"] if first.cancelled_caught else ["a"])
        assert not places.try_acquire()

    run_async(main)


def test_a_place_goes_to_the_longest_waiting_and_not_to_a_newcomer(run_async):
    async def main():
        places, order = loops.Semaphore(1), []

        async def use(name):
            async with places:
                order.append(name)
                await loops.checkpoint()

        async with loops.open_nursery() as nursery:
            assert places.try_acquire()
            for name in "abc":
                await start(nursery, use, name)
            places.release()
            assert not places.try_acquire()
            await use("newcomer")
        assert order == [*"abc", "newcomer"]
        assert [places.try_acquire() for _ in range(2)] == [True, False]

    run_async(main)


async def note_error(errors, wait, descriptor):
    try:
        await wait(descriptor)
    except OSError as error:
        errors.append(error.errno)


def test_closing_wakes_the_reader_and_the_writer_and_a_second_of_either_is_refused(run_async):
    async def main():
        near, far = socket.socketpair()
        errors = []
        with near, far:
            with suppress(BlockingIOError):
                for _ in range(1000):
                    near.send(bytes(1 << 16), socket.MSG_DONTWAIT)
            async with loops.open_nursery() as nursery:
                for wait in (loops.wait_readable, loops.wait_writable) * 2:
                    await start(nursery, note_error, errors, wait, near)
                assert errors == [errno.EBUSY] * 2
                loops.notify_closing(near)
        assert errors[2:] == [errno.EBADF] * 2

    run_async(main)


@pytest.mark.parametrize("ending", ["closed", "cancelled", "cancelled and closed"])
def test_a_wait_that_ends_spares_the_next_wait_for_the_same_number(run_async, ending):
    async def main():
        (old, old_far), (new, new_far) = socket.socketpair(), socket.socketpair()

        async def speak_later():
            await anyio.wait_all_tasks_blocked()
            for far in (old_far, new_far):
                with suppress(BrokenPipeError):
                    far.send(b"x")

        with old, old_far, new, new_far, anyio.fail_after(10):
            async with loops.open_nursery() as nursery:
                scope = await start(nursery, note_error, [], loops.wait_readable, old)
                if "cancelled" in ending:
                    scope.cancel()
                if "closed" in ending:
                    loops.notify_closing(old)
                    os.dup2(new.fileno(), old.fileno())
                nursery.start_soon(speak_later)
                await loops.wait_readable(old)
            assert old.recv(1, socket.MSG_DONTWAIT) == b"x"

    run_async(main)
