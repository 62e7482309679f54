"""The transport over real sockets and a real loop, with a peer that is slow, gone or hostile."""

import asyncio
import errno
import os
import socket
import struct
from random import Random

import pytest

from pysb_kernel.wire.frames import FrameError, encode
from pysb_kernel.wire.link import Link

#: Far more than a socket holds, so that it is written in many parts.
LONG = Random(0).randbytes(3_000_000)


class End:
    """A link, and all that it has reported. A message with `fd` calls for a descriptor."""

    def __init__(self, stream, loop, **options):
        self.messages, self.buffers, self.descriptors, self.ends = [], [], [], []
        self.link = Link(stream, loop, self.on_frame, self.ends.append, **options)
        self.link.resume()

    def on_frame(self, frame):
        if "fd" in frame.message:
            self.descriptors.append(self.link.take_descriptor())
        if "close" in frame.message:
            self.link.close()
        if "divide" in frame.message:
            divmod(1, frame.message["divide"])
        self.messages.append(frame.message)
        self.buffers += map(bytes, frame.buffers)


class Pair:
    def __init__(self):
        self.loop, self._ends = asyncio.new_event_loop(), []
        self.near, self.far = socket.socketpair()

    def end(self, stream, **options):
        self._ends.append(End(stream, self.loop, **options))
        return self._ends[-1]

    def turn(self):
        self.loop.run_until_complete(asyncio.sleep(0))

    def until(self, condition):
        for _ in range(10_000):
            if condition():
                return
            self.turn()
        pytest.fail("the loop has nothing more to do")

    def close(self):
        for end in self._ends:
            end.link.close()
            for fd in end.descriptors:
                os.close(fd)
        for each in (self.near, self.far, self.loop):
            each.close()


@pytest.fixture
def pair():
    pair = Pair()
    yield pair
    pair.close()


class Pipe:
    """Tells when every copy of its writing end has been closed."""

    def __init__(self):
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def has_no_other_writer(self):
        os.close(self.writer)
        with open(self.reader, "rb", buffering=0) as reader:
            return reader.read(1) == b""


def frame(message, *buffers):
    return b"".join(encode(message, buffers))


def test_long_frames_cross_both_ways_at_once_whole_and_in_order(pair):
    ends = pair.end(pair.near), pair.end(pair.far)
    for end in ends:
        end.link.send({"n": 0}, [LONG, b"", b"tail"])
        end.link.send({"n": 1})
        assert 0 < end.link.unsent_bytes < len(LONG)
    pair.until(lambda: all(len(end.messages) == 2 for end in ends))
    for end in ends:
        assert (end.messages, end.buffers) == ([{"n": 0}, {"n": 1}], [LONG, b"", b"tail"])
        assert (end.link.unsent_bytes, end.link.backlog, end.ends) == (0, 0, [])
    assert not pair.loop.remove_writer(pair.near.fileno()), "an idle link would spin"


def test_a_frame_that_arrives_byte_by_byte_is_handled_once_it_is_whole(pair):
    end, data = pair.end(pair.near), frame({"a": 1}, b"bytes")
    for byte in data:
        assert end.messages == []
        pair.far.send(bytes([byte]))
        assert end.link.poll()
    assert (end.messages, end.buffers, end.link.frame_size) == ([{"a": 1}], [b"bytes"], len(data))
    assert not end.link.poll() and end.ends == []


def test_a_paused_link_reads_only_when_it_is_drained_or_resumed(pair):
    end = pair.end(pair.near)
    end.link.pause()
    for number, take_in in enumerate((end.link.drain, end.link.resume)):
        pair.far.sendall(frame({"n": number}))
        pair.turn()
        assert len(end.messages) == number
        take_in()
    pair.until(lambda: end.messages == [{"n": 0}, {"n": 1}])


def test_a_peer_that_never_stops_sending_cannot_hold_up_a_drain(pair):
    def ask_for_more(_):
        heard.append(pair.far.send(frame({})))
        assert len(heard) < 10_000

    heard, ends = [], []
    link = Link(pair.near, pair.loop, ask_for_more, ends.append)
    pair.far.send(frame({}))
    link.drain()
    assert len(heard) > 1 and ends == []


def test_what_a_peer_said_before_it_went_is_read_and_the_end_is_told_once(pair):
    end = pair.end(pair.near)
    pair.far.sendall(frame({"last": "words"}) + frame({"cut": "short"})[:-1])
    pair.far.close()
    end.link.send({}, [LONG])
    assert (end.link.unsent_bytes, end.ends) == (0, [])
    pair.until(lambda: end.ends)
    end.link.send({})
    end.link.drain()
    assert (end.messages, end.ends, pair.near.fileno()) == ([{"last": "words"}], [None], -1)


def test_after_a_close_nothing_is_handled_or_told(pair):
    end = pair.end(pair.near)
    pair.far.sendall(frame({"close": True}) + frame({"n": 1}) + b"\xff" * 9)
    end.link.drain()
    assert (end.messages, end.ends, pair.far.recv(1)) == ([{"close": True}], [], b"")


FAULTS = {
    "noise": (b"\xff" * 9, "128 MiB"),
    "not JSON": (struct.pack("!IH", 1, 0) + b"{", "not valid JSON"),
    "too long, before it is sent": (frame({}, bytes(89))[:10], "101 bytes; the limit is 100"),
    "a missing descriptor": (frame({"fd": True}), "lacks its descriptor"),
    "a message that trips its handler": (frame({"divide": 0}), "(ZeroDivisionError)"),
}


@pytest.mark.parametrize(("data", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_fault_ends_the_link_with_its_cause_after_the_frames_before_it(pair, data, fault):
    end = pair.end(pair.near, max_frame=100, takes_descriptors=True)
    pair.far.sendall(frame({}, bytes(88)) + data + frame({"too": "late"}))
    end.link.drain()
    (told,) = end.ends
    assert fault in told
    assert (end.messages, end.link.closed, pair.far.recv(1)) == ([{}], True, b"")


def test_a_peer_that_stops_reading_is_cut_off_at_the_limit(pair):
    end, held = pair.end(pair.near, max_unsent=100_000), []
    for _ in range(3000):
        end.link.send({}, [bytes(1000)])
        held.append(end.link.unsent_bytes)
    assert 60_000 < max(held) <= 100_000  # Each piece counts for 512 bytes more.
    assert (end.ends, held[-1]) == (["it stopped reading"], 0)


def test_a_message_that_cannot_be_written_is_an_error_and_the_link_lives(pair):
    sender, receiver = pair.end(pair.near), pair.end(pair.far)
    with pytest.raises(FrameError, match="cannot be sent"):
        sender.link.send({"a": float("inf")})
    sender.link.send({"a": 1})
    pair.until(lambda: receiver.messages)
    assert (receiver.messages, sender.ends) == ([{"a": 1}], [])


def test_each_descriptor_arrives_once_with_its_own_message_behind_a_backlog(pair, tmp_path):
    sender, receiver = pair.end(pair.near), pair.end(pair.far, takes_descriptors=True)
    for number in range(8):
        (path := tmp_path / str(number)).write_text(str(number))
        with path.open() as file:  # It is closed long before it is sent.
            padding = "x" * 500_000 * (number % 2)
            sender.link.send({"fd": number, "padding": padding}, descriptor=file.fileno())
        sender.link.send({}, [LONG[: 100_000 * number]])
    pair.until(lambda: len(receiver.messages) == 16)
    assert b"".join(os.read(fd, 9) for fd in receiver.descriptors) == b"01234567"
    assert not any(map(os.get_inheritable, receiver.descriptors))
    with pytest.raises(FrameError, match="lacks its descriptor"):
        receiver.link.take_descriptor()


@pytest.mark.parametrize("fate", ["sent", "the link closes", "the peer goes"])
def test_the_sender_keeps_no_copy_of_a_descriptor(pair, fate):
    sender, pipe = pair.end(pair.near), Pipe()
    sender.link.send({}, [LONG])
    sender.link.send({}, descriptor=pipe.writer)
    if fate == "sent":
        receiver = pair.end(pair.far)
        pair.until(lambda: len(receiver.messages) == 2)
    else:
        (sender.link if fate == "the link closes" else pair.far).close()
        pair.until(lambda: not sender.link.backlog)
    assert pipe.has_no_other_writer()


def test_a_link_that_takes_no_descriptors_drops_them(pair):
    end, pipe = pair.end(pair.near), Pipe()
    socket.send_fds(pair.far, [frame({})], [pipe.writer] * 200)
    end.link.drain()
    assert (end.messages, end.ends) == ([{}], [])
    assert pipe.has_no_other_writer()


@pytest.mark.parametrize("at_once", [1, 200])
def test_descriptors_that_no_message_calls_for_end_the_link_and_are_closed(pair, at_once):
    end, pipe = pair.end(pair.near, takes_descriptors=True), Pipe()
    for _ in range(3):
        socket.send_fds(pair.far, [frame({})], [pipe.writer] * at_once)
    end.link.drain()
    assert end.ends == ["it sent descriptors that no message calls for"]
    assert pipe.has_no_other_writer()


def test_many_tiny_frames_count_for_what_they_take(pair):
    end, sent = pair.end(pair.near, max_unsent=1_000_000), 0
    while not end.ends:
        end.link.send({})
        sent += 1
    assert end.ends == ["it stopped reading"] and sent < 5000


def test_a_frame_that_cannot_be_sent_ends_the_link_and_is_not_skipped(pair):
    class Failing(socket.socket):
        def send(self, *_):
            raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))

    end = pair.end(Failing(fileno=os.dup(pair.near.fileno())))
    end.link.send({})
    assert end.link.closed and "could not be sent" in end.ends[0]
