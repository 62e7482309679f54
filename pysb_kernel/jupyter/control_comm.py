"""The comm target `pysb`, by which a front end accepts rules. No worker ever sees it."""

from collections.abc import Callable

from pysb_kernel.jupyter.sockets import Request
from pysb_kernel.session.approvals import ApprovalError
from pysb_kernel.session.engine import Engine
from pysb_kernel.wire.frames import Message

TARGET = "pysb"
VERSION = 1

Publish = Callable[[str, Message, Message], None]  # message type, content, parent header


class ControlComm:
    def __init__(self, engine: Engine, publish: Publish) -> None:
        self._engine = engine
        self._publish = publish
        self._sessions: dict[str, object] = {}  # each open comm's Jupyter session

    def claims(self, request: Request) -> bool:
        """Whether this is a message for us. Ours are served at once, even while a cell runs."""
        content = request.content
        if request.kind == "comm_open" and content.get("target_name") == TARGET:
            return True
        return request.kind.startswith("comm_") and content.get("comm_id") in self._sessions

    def watches(self, session: object) -> bool:
        """Whether that client has the comm open, and so can answer a held call."""
        return session in self._sessions.values()

    @property
    def is_open(self) -> bool:
        return bool(self._sessions)

    async def handle(self, request: Request) -> None:
        comm_id, data = request.content["comm_id"], request.content.get("data")
        data = data if isinstance(data, dict) else {}
        if request.kind == "comm_close":
            self._sessions.pop(comm_id, None)
            self._engine.host_comms.pop(comm_id, None)
        elif request.kind == "comm_open":
            self._open(request, comm_id, data)
        else:
            try:
                answer = await self._perform(data)
            except ApprovalError as error:
                answer = {"op": "error", "message": str(error)}
            self._publish("comm_msg", {"comm_id": comm_id, "data": answer}, request.header)

    def _open(self, request: Request, comm_id: str, data: Message) -> None:
        if data.get("version") == VERSION and comm_id not in self._engine.comms:
            self._sessions[comm_id] = request.header.get("session")
            self._engine.host_comms[comm_id] = TARGET
            return
        error = {"op": "error", "message": f"Open this comm with a new id and version {VERSION}."}
        self._publish("comm_msg", {"comm_id": comm_id, "data": error}, request.header)
        self._publish("comm_close", {"comm_id": comm_id, "data": {}}, request.header)

    async def _perform(self, data: Message) -> Message:
        if data.get("op") != "accept":
            raise ApprovalError("This kernel knows no such operation.")
        await self._engine.approvals.accept(data.get("id"), data.get("scope"))
        return {"op": "accepted", "id": data["id"]}
