"""Everything that the worker publishes, in the order in which it was produced."""

import json
import os
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from jupyter_client.session import Session, extract_header

from pysb_kernel.wire import bundles
from pysb_kernel.wire.frames import Buffer, FrameError
from pysb_kernel.wire.messages import switches_capture
from pysb_kernel.worker.channel import Channel, start_thread
from pysb_kernel.worker.local_media import LocalMedia

DESCRIPTORS = {"stdout": 1, "stderr": 2}
_BATCH_SECONDS = 0.02
BATCH_WRITES = 20_000
SHORT_TEXT = 4096
_CHUNK_CHARACTERS = 2**20
# So many lines go out at once before batching begins: they survive a crash or a long C call.
_EAGER_LINES = 16


class Address:
    """One stream of one request, and its text that waits to be sent."""

    def __init__(self, parent: str, name: str) -> None:
        self.parent, self.name = parent, name
        self.texts: list[str] = []
        #: The outbox will come for more text by itself, so a writer need only add it.
        self.is_batching = False

    def take(self) -> str:
        count = len(self.texts)  # Other threads may add more meanwhile.
        taken = self.texts[:count]
        del self.texts[:count]
        return "".join(taken)


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self.channel: Channel | None
        self.media = LocalMedia()
        self._waiting: dict[Address, None] = {}
        self.connect(channel)
        os.register_at_fork(after_in_child=self._disconnect)

    def connect(self, channel: Channel) -> None:
        self.channel = channel
        self._draining = threading.RLock()
        # Not an Event, whose lock a signal handler that prints could find held by its own thread.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_due = False
        self._eager_lines = _EAGER_LINES
        start_thread("pysb-streams", self._drain_in_batches)

    def _disconnect(self) -> None:
        # A child of cell code shares no lock with us, so it writes to descriptors 1 and 2.
        self.channel = None
        for address in self._waiting:
            address.is_batching = False
            address.texts.clear()  # The parent sends it.
        self._waiting.clear()

    def write(self, address: Address, text: str) -> None:
        if self.channel is None:
            _write_descriptor(address.name, text)
            return
        if self.channel.is_writer():  # Whoever holds the lock may be waiting for this thread.
            address.texts.append(text)
            self._waiting[address] = None
            self._wake.put(None)
            return
        with self._draining:
            self._waiting[address] = None
            address.texts.append(text)
            if address.is_batching or len(text) >= SHORT_TEXT:
                self.drain()
            elif text.endswith("\n"):
                self.drain()
                self._eager_lines -= 1
            if self._eager_lines <= 0:
                self._waiting[address] = None
                address.is_batching = True
            if not self._is_due:
                self._wake.put(None)
                self._is_due = True

    def _drain_in_batches(self) -> None:
        while True:
            self._wake.get()
            time.sleep(_BATCH_SECONDS)
            with self._draining:
                self._is_due = False
                self._eager_lines = _EAGER_LINES
                for address in list(self._waiting):  # A finalizer may print meanwhile.
                    address.is_batching = False
                self.drain()

    def drain(self, flushed: Address | None = None) -> None:
        """Send the waiting text. `flushed` is a stream that the host must not hold back."""
        if self.channel is None or self.channel.is_writer():
            return
        with self._draining:
            for address in list(self._waiting):
                if not address.is_batching:
                    self._waiting.pop(address, None)
                text = address.take()
                for start in range(0, len(text), _CHUNK_CHARACTERS):
                    self._send_text(address, text[start : start + _CHUNK_CHARACTERS], flush=False)
            if flushed:
                self._send_text(flushed, "", flush=True)

    def _send_text(self, address: Address, text: str, *, flush: bool) -> None:
        assert self.channel
        where = {"parent": address.parent, "name": address.name}
        self.channel.send({"op": "stream", **where, "text": text, "flush": flush})

    def publish(self, message: dict[str, Any], buffers: Sequence[Buffer]) -> None:
        """Send a Jupyter message for the iopub channel."""
        if self.channel is None:
            _write_as_text(message["content"])
            return
        self.drain()
        content, lifted, texts = bundles.lift(self.media.inlined(message["content"]))
        frame = {
            "op": "publish",
            "parent": message["parent_header"].get("msg_id", ""),
            "type": message["header"]["msg_type"],
            "content": content,
            "metadata": message["metadata"],
            "lifted": lifted,
        }
        send_cleaned(self.channel, frame, [*texts, *buffers])
        if frame["type"] == "comm_msg" and switches_capture(content):
            # What C code or a child writes next goes by a pipe, and could overtake this message.
            self.channel.wait_for_the_host()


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
