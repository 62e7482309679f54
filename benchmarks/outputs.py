"""The codec against pickle, and the output filter against encoding the same message as JSON."""

import json
import pickle
import socket
import threading
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Ratio, interleave, seconds
from pysb_kernel.output.filter import OutputFilter
from pysb_kernel.wire import frames, values

ROUNDS = 7


def measure() -> Iterator[Ratio]:
    array = np.random.default_rng(0).random(12_500_000)
    ours, peer = interleave(
        partial(seconds, lambda: _cross(array)),
        partial(seconds, lambda: pickle.loads(pickle.dumps(array))),
        rounds=ROUNDS,
    )
    yield Ratio("a 100 MB array through codec and socket, against pickle", ours, peer, 3.0)
    for mime in ("image/png", "text/plain"):
        content = {"data": {mime: "A" * 50_000_000}, "metadata": {}}
        ours, peer = interleave(
            partial(seconds, partial(OutputFilter().message, "safe", "display_data", content)),
            partial(seconds, partial(json.dumps, content)),
            rounds=ROUNDS,
        )
        yield Ratio(f"filtering 50 MB of {mime}, against encoding it", ours, peer, 0.2)


def _cross(value: object) -> object:
    sender, receiver = socket.socketpair()

    def send() -> None:
        for piece in frames.encode(*values.encode(value)):
            sender.sendall(piece)

    with sender, receiver:
        thread = threading.Thread(target=send)
        thread.start()
        reader, frame = frames.FrameReader(), None
        while frame is None:
            frame = next(reader.filled(receiver.recv_into(reader.space())), None)
        thread.join()
    return values.decode(frame.message, frame.buffers)
