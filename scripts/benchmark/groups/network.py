"""Tunnels from inside a real worker to a loopback server."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..contenders.floors import floor
from ..contenders.ours import cavetrio
from ..contenders.task import SMALL_CALL, SMALL_VALUE, Task
from ..contenders.tunnels import PONG, origin, outside, self_timed
from ..guest.dialling import DOWNLOAD_BYTES
from ..model import Contender, Work
from ..targets import adds_under, faster, within

_DIRECT, _TINYPROXY = "a direct connection", "tinyproxy"


def network(_: Path) -> Iterator[Work]:
    def field(task: Task) -> list[Contender]:
        return [
            cavetrio(replace(task, params={**task.params, "proxy": "HTTPS_PROXY"})),
            cavetrio(task, "cavetrio, client that knows no proxy"),
            Contender(_TINYPROXY, partial(outside, task, True), side="peer"),
            floor(_DIRECT, outside, task, False),
        ]

    with origin() as port:
        policy = {"network": {"allow": [f"127.0.0.1:{port}"]}}
        ping = Task("call", "dialling", "ping", {"port": port, "times": 20}, policy=policy, read=self_timed)
        first = cavetrio(
            replace(ping, params={"port": port, "proxy": "HTTPS_PROXY"}), "cavetrio, a call's first"
        )
        targets = [adds_under(0.001, _DIRECT), faster(1, _TINYPROXY)]
        yield Work("Connect, and one byte each way", PONG, [*field(ping), first], targets, seconds=1.2)

        download = replace(ping, tool="download", params={"port": port})
        targets = [within(2, _DIRECT), faster(1, _TINYPROXY)]
        yield Work(
            f"Download {DOWNLOAD_BYTES >> 20} MiB", DOWNLOAD_BYTES, field(download), targets, seconds=1.2
        )

        without = "a policy without one"
        contenders = [cavetrio(replace(SMALL_CALL, policy=policy)), cavetrio(SMALL_CALL, without)]
        yield Work(
            "Small tool call, with an unused network", SMALL_VALUE, contenders, [within(1.05, without)]
        )
