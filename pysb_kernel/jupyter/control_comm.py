"""The comm target `pysb`, by which a front end accepts rules. No worker ever sees it.

This file keeps the comms; `control_operations` answers them. docs/comm.md has the protocol.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from pysb_kernel.jupyter.sockets import Request
from pysb_kernel.session.approvals import ApprovalError
from pysb_kernel.session.engine import Engine
from pysb_kernel.wire.frames import Message

TARGET = "pysb"
VERSION = 1
#: A tab that crashes never closes its comm, so the oldest gives way.
MAX_COMMS = 64
#: Events within this time make one `changed`.
GATHER_SECONDS = 0.05

Publish = Callable[[str, Message, Message], None]  # message type, content, parent header


@dataclass
class _Client:
    session: object
    is_person: bool
    subscribed: bool = False


class ControlComm:
    def __init__(self, engine: Engine, publish: Publish) -> None:
        self._engine = engine
        self._publish = publish
        self._clients: dict[str, _Client] = {}  # by comm id, oldest first
        self._opening: set[str] = set()
        self._events: set[str] = set()
        self._description: Message | None = None
        #: Called when a client has closed its comm.
        self.on_close: Callable[[], None] = lambda: None
        engine.subscribe(self._on_event)

    def claims(self, request: Request) -> bool:
        """Whether this is a message for us. Ours are served at once, even while a cell runs."""
        content = request.content
        if not request.kind.startswith("comm_") or not isinstance(content.get("comm_id"), str):
            return False
        comm_id = content["comm_id"]
        if request.kind == "comm_open" and content.get("target_name") == TARGET:
            # Its first messages may be read before it is served, and must not queue behind a cell.
            self._opening.add(comm_id)
        return comm_id in self._opening or comm_id in self._clients

    def watches(self, session: object) -> bool:
        """Whether that client has the comm open, and so can answer a held call."""
        return any(client.session == session for client in self._clients.values())

    def has_person(self, session: object) -> bool:
        return any(one.is_person and one.session == session for one in self._clients.values())

    def may_answer_for(self, session: object) -> bool:
        """A program may answer for another. A person's tab may have crashed, and cannot."""
        return any(not one.is_person or one.session == session for one in self._clients.values())

    @property
    def is_open(self) -> bool:
        return bool(self._clients)

    async def handle(self, request: Request) -> None:
        comm_id, data = request.content["comm_id"], request.content.get("data")
        data = data if isinstance(data, dict) else {}
        if request.kind == "comm_open":
            self._open(request, comm_id, data)
        elif request.kind == "comm_close":
            self._forget(comm_id)
            self.on_close()
        elif client := self._clients.get(comm_id):
            answer = await self._answer(client, data)
            if isinstance(data.get("request"), str):
                answer = answer | {"request": data["request"]}
            self._send("comm_msg", comm_id, answer, request.header)

    def _open(self, request: Request, comm_id: str, data: Message) -> None:
        self._opening.discard(comm_id)
        version = data.get("version")
        if type(version) is not int or version != VERSION or comm_id in self._engine.comms:
            message = f"Open this comm with a new id and version {VERSION}."
            self._send("comm_msg", comm_id, {"op": "error", "message": message}, request.header)
            self._close(comm_id, request.header)
            return
        if len(self._clients) >= MAX_COMMS:
            self._close(next(iter(self._clients)), {})
        self._clients[comm_id] = _Client(request.header.get("session"), data.get("person") is True)
        self._engine.host_comms[comm_id] = TARGET

    def _close(self, comm_id: str, parent: Message) -> None:
        self._send("comm_close", comm_id, {}, parent)
        self._forget(comm_id)

    def _forget(self, comm_id: str) -> None:
        if self._clients.pop(comm_id, None):
            del self._engine.host_comms[comm_id]

    async def _answer(self, client: _Client, data: Message) -> Message:
        from pysb_kernel.jupyter.control_operations import perform

        if data.get("op") == "subscribe":
            client.subscribed = True
            return {"op": "subscribed"}
        try:
            return await perform(self._engine, data)
        except ApprovalError as error:
            return {"op": "error", "message": str(error)}
        except Exception as error:  # A client that got no answer would wait for ever.
            return {"op": "error", "message": f"The host failed: {type(error).__name__}: {error}"}

    def _on_event(self, event: Message) -> None:
        if any(client.subscribed for client in self._clients.values()):
            if not self._events:
                asyncio.get_running_loop().call_later(GATHER_SECONDS, self._announce)
            self._events.add(event["event"])

    def _announce(self) -> None:
        events, self._events = self._events, set()
        if events != {"usage"}:
            self._description = None
        elif not self._description_changed():
            return  # An ordinary cell costs the front end nothing.
        for comm_id, client in self._clients.items():
            if client.subscribed:
                self._send("comm_msg", comm_id, {"op": "changed"}, {})

    def _description_changed(self) -> bool:
        from pysb_kernel.jupyter.control_views import describe

        previous, self._description = self._description, describe(self._engine)
        return self._description != previous

    def _send(self, kind: str, comm_id: str, data: Message, parent: Message) -> None:
        self._publish(kind, {"comm_id": comm_id, "data": data}, parent)
