"""The broker's end of its line to the host; `session/gateway_handle.py` lists the messages.

The host decides each connect. Until it says `ready` the profile has no net rule and nobody is to
be asked, so `ask` refuses by itself.
"""

from __future__ import annotations

import _socket
import errno
import os
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.waiting import Waiting
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.link import Link

if TYPE_CHECKING:
    from pysb_kernel.policy.network_decisions import Destination, Objection

MAX_UNANSWERED = 1024

#: Gets each message that bears its id, and that message's data.
Hearer = Callable[[Message, bytes], None]


class HostLink:
    def __init__(self, loop: Loop, access: Access, waiting: Waiting, fd: int, tmp: str) -> None:
        self._loop, self._access, self._waiting, self._tmp = loop, access, waiting, tmp
        self._link = Link(_socket.socket(fileno=fd), loop, self._on_frame, self._on_end)
        self._ready = False
        self.proxy_ports: list[int] = []
        self._ids = count(1)
        self._asked: dict[int, Hearer] = {}
        self._flows: dict[int, Hearer] = {}
        self._link.resume()

    @property
    def ready(self) -> bool:
        if not self._ready:
            self._link.poll()
        return self._ready

    def objection_to(self, destination: Destination) -> Objection | None:
        # Every broker has this link, and most never need the rules.
        from pysb_kernel.policy.network_decisions import judge

        return judge(self._access.rules.net, destination)

    def ask(
        self, op: str, to: Destination, hear: Hearer, *, flow: int = 0, data: bytes = b""
    ) -> int:
        """Return the request's id. `hear` gets its answer later, unless it is dropped."""
        if len(self._asked) >= MAX_UNANSWERED or self._link.backlog >= 2 * MAX_UNANSWERED:
            raise OSError(errno.ENOBUFS, "")
        key = next(self._ids)
        self._asked[key] = hear
        if self.ready:
            request = {"op": op, "id": key, "flow": flow, "host": to.host, "port": to.port}
            self._link.send(request | {"program": to.program}, [data] if data else ())
        elif objection := self.objection_to(to):
            self.show(objection, lambda: self._answer(key, errno.EACCES))
        else:
            self._loop.call_later(0, lambda: self._answer(key, errno.ENETUNREACH))
        return key

    def show(self, objection: Objection, then: Callable[[], None]) -> None:
        refusal = objection.refusal(self._access.rules.name)
        self._waiting.show(refusal, False, lambda _: then())

    def open_flow(self, hear: Hearer) -> int:
        key = next(self._ids)
        self._flows[key] = hear
        return key

    def hand_over(self, key: int, stream: int, *, is_own: bool = False) -> None:
        """Give the host a copy of the client's side of a connection that it has made."""
        self._link.send({"op": "stream", "id": key, "own": is_own}, descriptor=stream)

    def drop(self, key: int) -> None:
        self._asked.pop(key, None)
        self._flows.pop(key, None)
        if self._ready:
            self._link.send({"op": "drop", "id": key})

    def _answer(self, key: int, code: int) -> None:
        if hear := self._asked.pop(key, None):
            hear({"op": "answer", "errno": code}, b"")

    def _on_end(self, _fault: str | None) -> None:
        self._ready = False
        for key in list(self._asked):
            self._answer(key, errno.ENETDOWN)

    def _on_frame(self, frame: Frame) -> None:
        message, data = frame.message, b"".join(frame.buffers)
        op = message["op"]
        if op == "ready":
            self._ready, self.proxy_ports = True, message["proxy_ports"]
        elif op == "bundle":
            self._link.send({"op": "stored", "path": self._store_bundle(data)})
        else:
            hearers = self._flows if op == "datagram" else self._asked
            if hear := hearers.get(message["id"]):
                if op == "answer":
                    del hearers[message["id"]]
                hear(message, data)

    def _store_bundle(self, bundle: bytes) -> str:
        path = f"{self._tmp}/.pysb-trusted-{os.urandom(8).hex()}.pem"
        try:
            with open(path, "xb") as file:
                os.fchmod(file.fileno(), 0o444)
                file.write(bundle)
        except OSError:
            return ""
        return path
