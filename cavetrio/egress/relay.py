"""Carries bytes both ways unread, with half-close and back-pressure."""

from __future__ import annotations

import fcntl
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from .. import loops
from .peer import CHUNK, Peer
from .turn import Turn

_PIPE_BYTES = 1 << 20
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class _SinkGone(Exception):
    """A failed write. What that side sent before may still be waiting to be read."""


async def relay(
    client: Peer, server: Peer, pipes: loops.Semaphore, admit: Callable[[], Awaitable[bool]]
) -> None:
    """Runs until both sides finish. The server may speak at once; the client, once `admit` agrees."""
    broken = False

    async def carry(source: Peer, sink: Peer) -> None:
        nonlocal broken
        try:
            if source is server or await admit():
                await _pump(source, sink, pipes)
                return
        except _SinkGone:
            broken = True
            return
        except OSError:
            pass
        broken = True
        nursery.cancel_scope.cancel()

    async with loops.open_nursery() as nursery:
        nursery.start_soon(carry, server, client)
        await carry(client, server)
    for peer in (client, server):
        if broken:
            peer.reset()
        else:
            peer.close()


async def _pump(source: Peer, sink: Peer, pipes: loops.Semaphore) -> None:
    while data := await source.receive_some():
        try:
            await sink.send_all(data)
        except OSError:
            raise _SinkGone from None
        # Making a pipe costs more than it saves on a short exchange.
        if len(data) == CHUNK and not source.unread and _ignores_sigpipe() and pipes.try_acquire():
            try:
                sink.stop_pacing()
                await _splice(source.socket.fileno(), sink.socket.fileno())
            finally:
                pipes.release()
            break
    try:
        await sink.send_eof()
    except OSError:
        raise _SinkGone from None


def _ignores_sigpipe() -> bool:
    """Python does, but a host may have changed that, and `splice` has no flag to hold the signal back."""
    return signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN


async def _splice(source: int, sink: int) -> None:
    """Moves the rest of the stream inside the kernel."""
    read_end, write_end = os.pipe()
    try:
        with suppress(PermissionError):  # past the user's quota, a small pipe still works
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        turn = Turn()
        while True:
            await turn.step()
            try:
                waiting = os.splice(source, write_end, _PIPE_BYTES, flags=_SPLICE)
            except BlockingIOError:
                turn.restart()
                await loops.wait_readable(source)
                continue
            if not waiting:
                return
            while waiting:
                try:
                    waiting -= os.splice(read_end, sink, waiting, flags=_SPLICE)
                except BlockingIOError:
                    turn.restart()
                    await loops.wait_writable(sink)
                except OSError:
                    raise _SinkGone from None
    finally:
        os.close(read_end)
        os.close(write_end)
