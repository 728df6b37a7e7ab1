"""A pool of Ray actors that each hold a sandbox. From this folder, on a cluster: python ray_pool.py"""

import os
from contextlib import AsyncExitStack

import ray
from ray.util import ActorPool

import cavetrio


@ray.remote
class SandboxActor:
    """Its methods are async, so `ray.cancel` cancels a call in flight, and that ends its worker."""

    async def open(self, entry: str) -> None:
        self.stack = AsyncExitStack()
        self.box = await self.stack.enter_async_context(cavetrio.open_sandbox(entry))

    async def call(self, tool: str, params: dict) -> cavetrio.Result:
        return await self.box.call(tool, params)

    async def close(self) -> None:
        await self.stack.aclose()


def start_actors(entry: str, count: int) -> list:
    """`entry` must be at the same path on every node."""
    actors = [SandboxActor.options(scheduling_strategy="SPREAD").remote() for _ in range(count)]
    ray.get([actor.open.remote(os.path.abspath(entry)) for actor in actors])
    return actors


def count_words(actors: list, texts: list[str]) -> list[dict[str, int]]:
    results = ActorPool(actors).map(
        lambda actor, text: actor.call.remote("word_count", {"text": text}), texts
    )
    return [result.value for result in results]


if __name__ == "__main__":
    ray.init(address="auto")
    actors = start_actors("tools.py", 2)
    print(count_words(actors, ["a b a", "c c", "d"]))
    ray.get([actor.close.remote() for actor in actors])
