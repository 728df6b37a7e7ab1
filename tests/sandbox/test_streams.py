import time
from contextlib import suppress

import anyio
import pytest

import cavetrio
from cavetrio import CallRefused, LimitExceeded, ToolFailed, WorkerFailed
from tests.sandbox.pages import run_examples
from tests.support import eventually, running


@pytest.fixture(scope="module")
def box(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry, max_concurrency=1) as box:
        yield box


def waiting(marker):
    return ["sh", "-c", f"sh -c 'echo begun; sleep 60; : {marker}' & wait"]


@pytest.mark.host_only
def test_the_pages_examples_run(tmp_path):
    run_examples("streaming.md", tmp_path)


def test_each_kind_of_event_arrives_while_the_call_still_runs(run_async, snippet_entry):
    code = """if 1:
        import cavetrio, os, sys
        print("out"); cavetrio.host.seen()
        print("err", file=sys.stderr); cavetrio.host.seen()
        cavetrio.progress(1, 2, "half"); cavetrio.host.seen()
        try: os.fork() or os._exit(0)
        except OSError: cavetrio.host.seen()
        result = 5
    """

    async def main():
        seen, events = anyio.Semaphore(0), []

        async def wait_until_seen():
            await seen.acquire()

        opening = cavetrio.open_sandbox(snippet_entry, host_functions={"seen": wait_until_seen})
        async with opening as box, box.stream("snippet", {"code": code}) as stream:
            async for event in stream:
                events.append(event)
                seen.release()
            assert [event async for event in stream] == []
        assert [event.kind for event in events] == ["stdout", "stderr", "progress", "denial", "result"]
        out, err, progress, denial, result = (event.data for event in events)
        assert (progress.done, progress.total, progress.message) == (1, 2, "half")
        assert (result.value, result.stdout, result.stderr, result.denials) == (5, out, err, (denial,))

    run_async(main)


@pytest.mark.parametrize("how", ["leaving", "cancel", "raising", "the host's cancellation"])
def test_the_call_ends_on(run_async, marker, how):
    async def main():
        async with cavetrio.open_sandbox() as box:
            with anyio.CancelScope() as scope, suppress(KeyError):
                async with box.stream_run(waiting(marker)) as events:
                    await anext(events)
                    assert running(marker)
                    if how == "cancel":
                        result = await events.cancel()
                        assert (result.stdout, result.exit_code, running(marker)) == (b"begun\n", None, [])
                        assert await events.cancel() == result
                    elif how == "raising":
                        raise KeyError
                    elif how != "leaving":
                        scope.cancel()
                        await anext(events)
            assert not running(marker)

    run_async(main)


@pytest.mark.host_only
def test_a_read_that_is_cancelled_loses_no_event(run_async):
    async def main():
        script = "for n in $(seq 40); do echo $n; sleep 0.001; done"
        async with cavetrio.open_sandbox() as box, box.stream_run(["sh", "-c", script]) as stream:
            events = []
            while not events or events[-1].kind != "result":
                with anyio.move_on_after(0.001):
                    events.append(await anext(stream))
        assert b"".join(event.data for event in events[:-1]).split() == [b"%d" % n for n in range(1, 41)]

    run_async(main)


@pytest.mark.host_only
def test_two_readers_share_the_events_and_both_finish(run_async):
    async def main():
        kinds = []

        async def read(events):
            async for event in events:
                kinds.append(event.kind)

        readers = anyio.create_task_group()
        async with cavetrio.open_sandbox() as box, box.stream_run(["echo"]) as events, readers:
            readers.start_soon(read, events)
            readers.start_soon(read, events)
        assert kinds == ["stdout", "result"]

    run_async(main)


def test_closing_the_sandbox_ends_a_stream_with_its_output(run_async, marker):
    async def main():
        begun = anyio.Event()

        async def read(box):
            async with box.stream_run(waiting(marker)) as events:
                with pytest.raises(WorkerFailed, match="cave_sandbox_closed") as caught:
                    async for _ in events:
                        begun.set()
                assert caught.value.result.stdout == b"begun\n"

        async with anyio.create_task_group() as tasks:
            async with cavetrio.open_sandbox() as box:
                tasks.start_soon(read, box)
                await begun.wait()
            assert not running(marker)

    run_async(main)


def test_a_failure_comes_after_the_output(box):
    with box.stream("snippet", {"code": "print('first'); 1/0"}) as events:
        assert next(events).data == b"first\n"
        with pytest.raises(ToolFailed, match="ZeroDivisionError"):
            next(events)
        assert list(events) == []


def test_a_refusal_is_raised_on_entering(box):
    with pytest.raises(CallRefused, match="unknown_tool"), box.stream("missing"):
        pass


@pytest.mark.parametrize("write", ["print('x' * 4000)", "cavetrio.progress('x' * 4000)"])
def test_a_reader_that_stops_holds_the_call_back_until_its_timeout(box, write):
    code = f"import cavetrio\nfor _ in range(16_000): {write}"
    with box.stream("snippet", {"code": code}, timeout=0.5) as events:
        assert box.run(["true"]).exit_code == 0  # the only slot is free again
        held = []
        with pytest.raises(LimitExceeded, match="timeout"):
            held += (len(getattr(event.data, "message", event.data)) for event in events)
    assert 0 < sum(held) < 8 << 20


def test_a_call_with_little_output_does_not_wait_for_its_reader(box):
    with box.stream("snippet", {"code": "import time; print(1); time.sleep(0.02); result = 2"}) as events:
        box.run(["true"])
        assert [event.kind for event in events] == ["stdout", "result"]


def test_a_slow_reader_gets_all_of_an_output_that_the_result_cuts(box):
    with box.stream_run(["head", "-c", "5000000", "/dev/zero"]) as stream:
        time.sleep(0.05)
        *chunks, last = (event.data for event in stream)
    assert (sum(map(len, chunks)), len(last.stdout), last.truncated) == (5_000_000, 1 << 20, ("stdout",))


def test_a_stream_that_waits_for_a_slot_can_be_cancelled(box, marker):
    with box.stream_run(waiting(marker)), box.stream_run(["echo", "never"]) as queued:
        eventually(lambda: running(marker))
        assert queued.cancel().stdout == b""


def test_progress_is_harmless_outside_a_stream_and_a_sandbox(box):
    cavetrio.progress(1, 2)
    code = "import cavetrio; cavetrio.progress('x' * 20_000_000); result = 1"
    assert box.call("snippet", {"code": code}).value == 1
