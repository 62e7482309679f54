import asyncio
import contextlib
import fcntl
import os
import random
import socket
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import pytest

from pysb_kernel.vm.streams import MAX_MESSAGE_BYTES, WINDOW, Streams
from pysb_kernel.wire import frames


class Link(NamedTuple):
    near: Streams
    far: Streams

    def join(self, number: int, after: tuple[int, ...] = ()) -> list[socket.socket]:
        ends = []
        for streams in self:
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            streams.join(number, theirs.detach(), after=after)
            ends.append(ours)
        return ends


@contextlib.asynccontextmanager
async def linked() -> AsyncIterator[Link]:
    ends = socket.socketpair()
    link = Link(*(Streams(end, print, pytest.fail) for end in ends))
    async with asyncio.timeout(60):
        yield link
    for closable in (*link, *ends):
        closable.close()


async def read_to_end(end: socket.socket) -> bytes:
    data = bytearray()
    while chunk := await asyncio.get_running_loop().sock_recv(end, 2**16):
        data += chunk
    return bytes(data)


async def write_and_end(end: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(end, data)
    end.shutdown(socket.SHUT_WR)


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.001)


def test_bytes_cross_both_ways_at_once_and_the_stream_is_then_forgotten() -> None:
    out, back = (random.Random(seed).randbytes(5 * WINDOW + seed) for seed in (1, 2))

    async def run() -> None:
        async with linked() as link:
            near, far = link.join(1)
            writes = [write_and_end(near, out), write_and_end(far, back)]
            results = await asyncio.gather(read_to_end(far), read_to_end(near), *writes)
            assert results[:2] == [out, back]
            await until(lambda: not len(link.near) and not len(link.far))

    asyncio.run(run())


def test_a_stream_that_nobody_reads_holds_up_its_writer_and_no_other_stream() -> None:
    async def run() -> None:
        async with linked() as link:
            (stuck, unread), (near, far) = link.join(1), link.join(2)
            flood = asyncio.create_task(write_and_end(stuck, bytes(8 * WINDOW)))
            data = bytes(16 * WINDOW)
            assert (await asyncio.gather(read_to_end(far), write_and_end(near, data)))[0] == data
            assert not flood.done()
            assert len(await read_to_end(unread)) == 8 * WINDOW

    asyncio.run(run())


def test_a_writer_learns_that_its_reader_has_gone() -> None:
    async def run() -> None:
        async with linked() as link:
            near, far = link.join(1)
            far.close()
            with pytest.raises(ConnectionError):
                await write_and_end(near, bytes(64 * WINDOW))

    asyncio.run(run())


def test_what_was_printed_arrives_before_the_reply_that_followed_it() -> None:
    async def run() -> None:
        async with linked() as link:
            (source, printed), (shown, sink) = os.pipe(), os.pipe2(os.O_NONBLOCK)
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 4096)
            link.far.join(1, source, writes=False)
            link.near.join(1, sink, reads=False)
            host, worker = link.join(2, after=(1,))
            os.write(printed, bytes(60_000))
            worker.send(b"reply")
            reply = asyncio.create_task(asyncio.get_running_loop().sock_recv(host, 9))
            seen = 0
            while not reply.done():
                await asyncio.sleep(0.001)
                with contextlib.suppress(BlockingIOError):
                    seen += len(os.read(shown, 4096))
            assert (seen, reply.result()) == (60_000, b"reply")
            os.close(printed)
            os.close(shown)

    asyncio.run(run())


def test_a_held_channel_is_delivered_only_after_its_release() -> None:
    async def run() -> None:
        async with linked() as link:
            (near, far), (host, worker) = link.join(1), link.join(2, after=(1,))
            link.far.hold()
            await write_and_end(host, b"next cell")
            reading = asyncio.create_task(read_to_end(worker))
            await asyncio.gather(write_and_end(near, bytes(4 * WINDOW)), read_to_end(far))
            assert not reading.done()
            link.far.release()
            assert await reading == b"next cell"

    asyncio.run(run())


def frame(message: frames.Message, *buffers: bytes) -> bytes:
    return b"".join(frames.encode(message, buffers))


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (frame({"stream": 1}, bytes(2**16)) * 64, "more than it had room for"),
        (frame({"stream": 1}, b"x") * 20_000, "more than it had room for"),
        (frame({"stream": 1}, b"") + frame({"stream": 1}, b"x"), "more than it had room for"),
        (frame({"stream": 1, "credit": 1}), "more credit than it had used"),
        (frame({"stream": 1, "credit": -1}), "not a fitting whole number"),
        (frame({"stream": [1]}), "not a fitting whole number"),
        (frame({}, bytes(2 * MAX_MESSAGE_BYTES)), "the limit is 1,048,576"),
        (b"\0\0\0\1\0\0x", "not valid JSON"),
    ],
    ids=["flood", "crumbs", "after-end", "credit", "debit", "number", "long", "garbage"],
)
def test_a_peer_that_breaks_the_protocol_ends_the_link(sent: bytes, reason: str) -> None:
    async def run() -> str:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[str] = loop.create_future()
        (ours, peer), (unread, joined) = socket.socketpair(), socket.socketpair()
        peer.setblocking(False)
        streams = Streams(ours, print, ended.set_result)
        streams.join(1, joined.detach())
        sending = asyncio.create_task(loop.sock_sendall(peer, sent))
        with ours, peer, unread:
            try:
                return await asyncio.wait_for(ended, 60)
            finally:
                sending.cancel()
                await asyncio.wait([sending])
                streams.close()

    assert reason in asyncio.run(run())
