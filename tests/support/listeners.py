"""Loopback listeners that record what a browser sends them."""

import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ANSWER = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Listeners:
    """Each name has its own port, TCP and UDP, so that a bare connection is attributed too."""

    def __init__(self) -> None:
        self.reached: set[str] = set()
        self.heard: set[str] = set()  # Those that were sent at least a byte.
        self._selector = selectors.DefaultSelector()
        self._stopping = threading.Event()

    def port(self, name: str) -> int:
        while True:
            stream, datagram = socket.create_server(("127.0.0.1", 0)), _udp()
            try:
                datagram.bind(stream.getsockname())
            except OSError:
                stream.close()
                datagram.close()
                continue
            self._selector.register(stream, selectors.EVENT_READ, (name, "accept"))
            self._selector.register(datagram, selectors.EVENT_READ, (name, "datagram"))
            return int(stream.getsockname()[1])

    def serve(self) -> None:
        while not self._stopping.is_set():
            for key, _ in self._selector.select(0.05):
                self._handle(key.fileobj, *key.data)
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def stop(self) -> None:
        self._stopping.set()

    def _handle(self, peer: socket.socket, name: str, role: str) -> None:
        self.reached.add(name)
        if role == "accept":
            self._selector.register(peer.accept()[0], selectors.EVENT_READ, (name, "request"))
        elif role == "datagram":
            peer.recv(2048)
            self.heard.add(name)
        else:
            self._selector.unregister(peer)
            with peer, suppress(OSError):
                if peer.recv(65536):
                    self.heard.add(name)
                    peer.sendall(_ANSWER)


def _udp() -> socket.socket:
    return socket.socket(type=socket.SOCK_DGRAM)


@contextmanager
def listening() -> Iterator[Listeners]:
    listeners = Listeners()
    thread = threading.Thread(target=listeners.serve)
    thread.start()
    try:
        yield listeners
    finally:
        listeners.stop()
        thread.join()
