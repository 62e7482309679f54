"""The life of a copy: it lies dormant, is copied again any number of times, and may be woken.

A dormant copy has one thread and runs no task, timer or finalizer, so its variables stay exactly
as they were. It knows two requests, `copy` and `wake`.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Message
from pysb_kernel.worker.descriptors import Descriptors, host_inodes
from pysb_kernel.worker.file_locks import note_sharing
from pysb_kernel.worker.forking import Forker, cell_threads, fork_beside

# What a copy needs at once: its channel, a pair in place of another, and its event loop's own.
_SPARE_DESCRIPTORS = 6
_MAX_NAMES = 10


class Woken(NamedTuple):
    connection: socket.socket
    request: Message


class Copier:
    def __init__(self, loop: asyncio.AbstractEventLoop, door: socket.socket) -> None:
        self._door = door
        self._forker = Forker(loop)
        self._to_the_host = host_inodes()

    def copy(self, request: Message, channel_fd: int) -> Message | Woken:
        """Return the reply's content in the original, and in a copy return once it is woken."""
        started = time.thread_time()
        with self._next_channel() as connection:
            own = {os.fstat(fd).st_ino for fd in (channel_fd, connection.fileno())}
            descriptors = Descriptors(self._to_the_host | own)
            if descriptors.device:
                raise OSError(f"The worker uses {descriptors.device}, which no copy could.")
            if wake := self._forker.fork(request["patience"]):
                try:
                    descriptors.forget_closed()
                    os.dup2(connection.fileno(), channel_fd, inheritable=False)
                    connection.close()
                    return self._lie_dormant(channel_fd, descriptors, wake, request)
                except BaseException:
                    os._exit(1)  # It must never answer in the original's place.
        with suppress(OSError):
            note_sharing()
        return {
            "status": "ok",
            "seconds": time.thread_time() - started,
            "connections": 0 if request["keeps_connections"] else descriptors.connections,
        }

    def _lie_dormant(
        self, fd: int, descriptors: Descriptors, wake: Callable[[], None], first: Message
    ) -> Woken:
        connection = socket.socket(fileno=os.dup(fd))
        while True:
            connection.setblocking(True)
            # Linux sends SIGHUP to the stopped members of a process group that becomes orphaned.
            os.setsid()
            descriptors.detach(keeps_connections=first["keeps_connections"])
            connection.sendall(b"\0")  # The host learns our pid from this byte's credentials.
            request = self._serve(connection)
            if request["op"] == "wake":
                break
            os.dup2(connection.fileno(), fd, inheritable=False)
        # The broker withholds the files that the profile has closed since at our next call.
        os.kill(os.getpid(), 0)
        descriptors.resume(files_were_restored=request["is_undo"])
        with suppress(OSError):
            note_sharing()
        wake()
        return Woken(connection, request)

    def _serve(self, connection: socket.socket) -> Message:
        """Return `wake`; or `copy`, in a new copy, whose own channel `connection` then is."""
        reader = frames.FrameReader()
        while count := connection.recv_into(reader.space()):
            for frame in reader.filled(count):
                if (request := frame.message)["op"] == "wake":
                    return request
                if request["op"] != "copy":
                    continue
                content = {"status": "ok"}
                try:
                    with self._next_channel() as new:
                        if not fork_beside():
                            os.dup2(new.fileno(), connection.fileno(), inheritable=False)
                            return request
                except OSError as error:
                    content = {"status": "error", "evalue": str(error)}
                reply = {"op": "reply", "id": request["id"], "content": content}
                connection.sendall(b"".join(frames.encode(reply)))
        raise ConnectionError

    def _next_channel(self) -> socket.socket:
        """The newest that the host has sent. Older ones are left from requests that failed."""
        received: list[int] = []
        self._door.setblocking(False)
        with suppress(BlockingIOError):
            while (came := socket.recv_fds(self._door, 1, 1))[0]:
                received += came[1]
        with ExitStack() as spare:
            for fd in received[:-1]:
                os.close(fd)
            with suppress(OSError):
                for _ in range(_SPARE_DESCRIPTORS):
                    spare.callback(os.close, os.dup(self._door.fileno()))
                if received:
                    return socket.socket(fileno=received[-1])
        for fd in received[-1:]:
            os.close(fd)
        raise OSError("Too many files are open to copy the worker. Close some.")


def show_widgets_anew(comm_ids: Sequence[str] = ()) -> None:
    """The front end still has the values that they were given after this copy was made."""
    widgets = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
    for comm_id in comm_ids:
        with suppress(Exception):
            widgets[comm_id].send_state()


def working_threads() -> list[threading.Thread]:
    """The cell's threads, but for idle pools and the one that redraws tqdm's bars."""
    threads = [one for one in cell_threads() if type(one).__module__ != "tqdm._monitor"]
    return [thread for thread in threads if not _is_an_idle_pools(thread)]


def _is_an_idle_pools(thread: threading.Thread) -> bool:
    module = sys.modules.get("concurrent.futures.thread")
    if not module or (work := module._threads_queues.get(thread)) is None:
        return False
    # In this order: an item that leaves the queue meanwhile then shows in the frame.
    is_empty, frame = work.empty(), sys._current_frames().get(thread.ident or 0)
    is_waiting = frame is not None and frame.f_code is module._worker.__code__
    return bool(is_empty and frame and is_waiting and frame.f_locals.get("work_item") is None)


def activity() -> Message:
    """What is at work now, and would not be in a copy."""
    names = [thread.name for thread in working_threads()]
    said: Message = {"threads": names[:_MAX_NAMES]} if names else {}
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        said["children"] = True
    return said
