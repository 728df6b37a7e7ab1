import cavetrio
from tests.support import snippet


def test_a_call_a_command_and_a_step(run_async, snippet_entry):
    async def host():
        async with cavetrio.open_sandbox(snippet_entry) as box:
            assert (await snippet(box, "result = n + 1", given={"n": 1})).value == 2
            assert (await box.run(["echo", "hi"])).stdout == b"hi\n"
            async with box.session() as python:
                await python.exec("x = 3")
                assert (await python.exec("x")).value == 3

    run_async(host)


def test_the_blocking_interface(snippet_entry):
    with cavetrio.open_sandbox_sync(snippet_entry) as box, box.stream_run(["echo", "hi"]) as events:
        assert [event.kind for event in events] == ["stdout", "result"]
