"""The worker's end of its socket to the host."""

import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence

from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Buffer, Frame, Message

# Linux sends this much on a Unix stream whole or not at all.
_ATOMIC_BYTES = 2**14


class Channel:
    """Any thread may send. A signal handler that raises never leaves half a frame behind."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self._socket = connection
        self._sending = threading.RLock()
        self._long_frames: queue.SimpleQueue[tuple[list[Buffer], threading.Event]]
        self._long_frames = queue.SimpleQueue()
        self._answers: dict[int, queue.SimpleQueue[Frame]] = {}
        self._question_ids = itertools.count()
        self._writer: int | None = None
        self._reader: int | None = None

    def listen(self, handle: Callable[[Frame], None]) -> None:
        start_thread("pysb-writer", self._write_long_frames)
        start_thread("pysb-reader", lambda: self._read(handle))

    def is_writer(self) -> bool:
        """Whether this is the thread that senders wait for. A finalizer can run in it too."""
        return threading.get_ident() == self._writer

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None:
        pieces = frames.encode(message, buffers)
        if sum(map(len, pieces)) <= _ATOMIC_BYTES:
            data = b"".join(pieces)
            with self._sending:
                self._socket.sendall(data)
            return
        # Signal handlers run only in the main thread, so another thread writes long frames.
        sent = threading.Event()
        self._long_frames.put((pieces, sent))
        sent.wait()

    def ask(self, message: Message, buffers: Sequence[Buffer] = ()) -> Frame:
        """Send a question and wait for the host's answer. An interrupt ends the wait."""
        question = next(self._question_ids)
        answer = self._answers[question] = queue.SimpleQueue()
        try:
            self.send({**message, "id": question}, buffers)
            return answer.get()
        finally:
            del self._answers[question]

    def wait_for_the_host(self) -> None:
        """Return once it has dealt with all that was sent. The channel's own threads cannot."""
        if threading.get_ident() not in (self._writer, self._reader):
            self.ask({"op": "sync"})

    def _write_long_frames(self) -> None:
        self._writer = threading.get_ident()
        while True:
            self._write(*self._long_frames.get())

    def _write(self, pieces: list[Buffer], sent: threading.Event) -> None:
        with self._sending:
            for piece in pieces:
                self._socket.sendall(piece)
        sent.set()

    def _read(self, handle: Callable[[Frame], None]) -> None:
        self._reader, reader = threading.get_ident(), frames.FrameReader()
        while count := self._socket.recv_into(reader.space()):
            for frame in reader.filled(count):
                if frame.message["op"] != "answer":
                    handle(frame)
                elif waiting := self._answers.get(frame.message["id"]):
                    waiting.put(frame)


def start_thread(name: str, work: Callable[[], None], *, is_vital: bool = True) -> threading.Thread:
    """Start a thread of our own. Without a vital one, the process is of no use to the host."""

    def run() -> None:
        try:
            work()
        except ConnectionError:
            pass  # The host has let go of us.
        except Exception as error:
            os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
        finally:
            if is_vital:
                os._exit(1)

    thread = threading.Thread(target=run, name=name, daemon=True)
    # pydevd marks its own threads so, and neither lists nor stops them.
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)
    thread.start()
    return thread
