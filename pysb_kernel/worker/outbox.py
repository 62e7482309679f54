"""Everything that the worker publishes, in the order in which it was produced."""

import collections
import itertools
import json
import operator
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from jupyter_client.session import Session, extract_header

from pysb_kernel.wire import bundles
from pysb_kernel.wire.frames import Buffer, FrameError
from pysb_kernel.worker.channel import Channel, start_thread

DESCRIPTORS = {"stdout": 1, "stderr": 2}
_BATCH_SECONDS = 0.02
BATCH_WRITES = 20_000
SHORT_TEXT = 4096
_CHUNK_CHARACTERS = 2**20
# So many lines go out at once before batching begins: they survive a crash or a long C call.
_EAGER_LINES = 16

Address = tuple[str, str]  # the parent request's id, and the stream's name


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self.channel: Channel | None
        self.connect(channel)
        os.register_at_fork(after_in_child=self._disconnect)

    def connect(self, channel: Channel) -> None:
        self.channel = channel
        self.writes: collections.deque[tuple[Address, str]] = collections.deque()
        self._draining = threading.RLock()
        self._wake = threading.Event()
        self.batching = False
        self._eager_lines = _EAGER_LINES
        start_thread("pysb-streams", self._drain_in_batches)

    def _disconnect(self) -> None:
        # A child of cell code shares no lock with us, so it writes to descriptors 1 and 2.
        self.channel = None
        self.batching = False

    def write(self, address: Address, text: str) -> None:
        if self.channel is None:
            _write_descriptor(address[1], text)
        else:
            self.writes.append((address, text))
            self._drain_soon(text)

    def _drain_soon(self, text: str) -> None:
        if self.batching or len(text) >= SHORT_TEXT:
            self.drain()
        elif text.endswith("\n"):
            self.drain()
            self._eager_lines -= 1
            self.batching = self._eager_lines <= 0
        if not self._wake.is_set():
            self._wake.set()

    def _drain_in_batches(self) -> None:
        while self._wake.wait():
            time.sleep(_BATCH_SECONDS)
            self._wake.clear()
            self.batching = False
            self._eager_lines = _EAGER_LINES
            self.drain()

    def drain(self, flushed: Address | None = None) -> None:
        """Send the waiting text. `flushed` is a stream that the host must not hold back."""
        if self.channel is None:
            return
        with self._draining:
            writes = [self.writes.popleft() for _ in range(len(self.writes))]
            for address, group in itertools.groupby(writes, operator.itemgetter(0)):
                text = "".join(map(operator.itemgetter(1), group))
                for start in range(0, len(text), _CHUNK_CHARACTERS):
                    self._send_text(address, text[start : start + _CHUNK_CHARACTERS], flush=False)
            if flushed:
                self._send_text(flushed, "", flush=True)

    def _send_text(self, address: Address, text: str, *, flush: bool) -> None:
        assert self.channel
        parent, name = address
        message = {"op": "stream", "parent": parent, "name": name, "text": text, "flush": flush}
        self.channel.send(message)

    def publish(self, message: dict[str, Any], buffers: Sequence[Buffer]) -> None:
        """Send a Jupyter message for the iopub channel."""
        if self.channel is None:
            _write_as_text(message["content"])
            return
        self.drain()
        content, lifted, texts = bundles.lift(message["content"])
        frame = {
            "op": "publish",
            "parent": message["parent_header"].get("msg_id", ""),
            "type": message["header"]["msg_type"],
            "content": content,
            "metadata": message["metadata"],
            "lifted": lifted,
        }
        send_cleaned(self.channel, frame, [*texts, *buffers])


def send_cleaned(channel: Channel, message: dict[str, Any], buffers: Sequence[Buffer]) -> None:
    """Send a message that may hold dates, bytes or NaN, spelt as jupyter_client spells them."""
    try:
        channel.send(message, buffers)
    except FrameError:
        raise
    except (TypeError, ValueError):
        channel.send(json.loads(Session().pack(message)), buffers)


def _write_descriptor(name: str, text: str) -> None:
    data = text.encode("utf-8", "backslashreplace")
    while data:
        data = data[os.write(DESCRIPTORS[name], data) :]


def _write_as_text(content: dict[str, Any]) -> None:
    if text := content.get("data", {}).get("text/plain"):
        _write_descriptor("stdout", f"{text}\n")


class OutboxSession(Session):
    """The `Session` that the shell and its comms publish through. It has no socket or key."""

    outbox: Outbox

    def send(  # type: ignore[override]
        self,
        stream: object,
        msg_or_type: dict[str, Any] | str,
        content: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        ident: object = None,
        buffers: Sequence[Buffer] | None = None,
        track: bool = False,
        header: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        if isinstance(msg_or_type, str):
            message = self.msg(msg_or_type, content, extract_header(parent or {}), header, metadata)
        else:
            message = msg_or_type
        self.outbox.publish(message, buffers or message.get("buffers") or ())
        return message
