"""The broker's line, carried from a guest to its supervisor."""

import asyncio
import socket
from contextlib import ExitStack, closing

from pysb_kernel.vm.packets import Packets
from pysb_kernel.vm.streams import Streams
from pysb_kernel.wire.link import Link


def end_of(stack, port, *, in_guest):
    """Return the link of the broker or the host, and the queue of what it hears."""
    ours, theirs = socket.socketpair()
    streams = Streams(port, lambda frame: packets.receive(frame), str)
    stack.enter_context(closing(streams))
    packets = stack.enter_context(closing(Packets(theirs, streams, in_guest=in_guest)))
    heard = asyncio.Queue()
    link = Link(ours, asyncio.get_running_loop(), heard.put_nowait, str, takes_descriptors=True)
    link.resume()
    return stack.enter_context(closing(link)), heard


def test_messages_keep_their_order_past_the_window_and_a_socket_becomes_a_stream():
    async def scenario():
        with ExitStack() as stack:
            ports = [stack.enter_context(each) for each in socket.socketpair()]
            broker, from_host = end_of(stack, ports[0], in_guest=True)
            host, from_broker = end_of(stack, ports[1], in_guest=False)
            near, far = map(stack.enter_context, socket.socketpair())
            for key in range(200):
                broker.send({"op": "send", "id": key}, [bytes([key]) * 5000])
            broker.send({"op": "stream"}, descriptor=far.fileno())
            for key in range(200):
                message, (data,) = await from_broker.get()
                assert (message["id"], bytes(data)) == (key, bytes([key]) * 5000)
            assert (await from_broker.get()).message == {"op": "stream"}
            stream = stack.enter_context(socket.socket(fileno=host.take_descriptor()))
            near.sendall(b"ping")
            stream.setblocking(False)
            assert await asyncio.get_running_loop().sock_recv(stream, 4) == b"ping"
            host.send({"op": "answer"})
            assert (await from_host.get()).message == {"op": "answer"}

    asyncio.run(asyncio.wait_for(scenario(), 60))
