"""Speaks the Jupyter messaging protocol for the engine."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pysb_kernel.jupyter.asking import Asking
from pysb_kernel.jupyter.control_comm import ControlComm
from pysb_kernel.jupyter.info import debug_info, empty_reply, kernel_info
from pysb_kernel.jupyter.prompts import Prompts
from pysb_kernel.jupyter.shells import Shell, Shells, UnknownSubshellError
from pysb_kernel.jupyter.signing import timestamp
from pysb_kernel.jupyter.sockets import Request, Sockets
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.lifecycle import State
from pysb_kernel.session.requests import Cell, Requester
from pysb_kernel.session.services import Tasks
from pysb_kernel.wire.frames import Buffer, Message
from pysb_kernel.wire.messages import switches_capture

if TYPE_CHECKING:
    from pysb_kernel.jupyter.debugger import Debugger

Handler = Callable[[Request], Awaitable[None]]
ShellHandler = Callable[[Shell, Request], Awaitable[None]]
_ECHO_SECONDS, _MAX_ECHO_WAITS = 0.1, 20
_HEADER_FIELDS = ("msg_id", "msg_type", "version")

log = logging.getLogger(__name__)


class Kernel:
    def __init__(self, engine: Engine, sockets: Sockets) -> None:
        self.stopped = asyncio.Event()
        self._engine = engine
        self._sockets = sockets
        self._info = kernel_info()  # now, while the worker boots
        self._prompts = Prompts(sockets.stdin)
        self._comm = ControlComm(engine, self._publish)
        self._asking = Asking(engine, self._comm, self._prompts, self._publish, self._unfinished)
        self._shells = Shells(engine)
        self._debugger: Debugger | None = None
        self._private_cells: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by worker
        self._debug_header: Message = {}  # of the latest request, as the parent of events
        self._debugging = asyncio.Lock()  # Clients count on answers in order.
        self._capturing: Request | None = None  # the latest that wrote to an Output widget
        self._tasks = Tasks()
        either: dict[str, Handler] = {
            "kernel_info_request": self._kernel_info,
            "interrupt_request": self._interrupt,
            "shutdown_request": self._shutdown,
        }
        self._control_handlers = either | {
            "create_subshell_request": self._create_subshell,
            "delete_subshell_request": self._delete_subshell,
            "list_subshell_request": self._list_subshells,
        }
        self._shell_handlers = either | {
            "comm_info_request": self._comm_info,
            "connect_request": self._connect,
        }
        self._worker_handlers: dict[str, ShellHandler] = {
            "execute_request": self._execute,
            "complete_request": self._introspect,
            "inspect_request": self._introspect,
            "history_request": self._introspect,
            "is_complete_request": self._introspect,
            "comm_open": self._to_worker_comm,
            "comm_msg": self._to_worker_comm,
            "comm_close": self._to_worker_comm,
        }

    async def serve(self) -> None:
        self._sockets.iopub.listen_raw(self._welcome)
        self._sockets.iopub.poll()  # Whoever has subscribed already is welcomed before any status.
        self._sockets.shell.listen(self._on_shell)
        self._sockets.control.listen(self._on_control)
        self._status("starting", {})
        await self.stopped.wait()
        for shell in self._shells:
            shell.queue.clear()

    def interrupt(self) -> None:
        """Stop the running cell; with none, what the subshells and the debugger are running."""
        self._engine.interrupt()
        if self._debugger:
            self._debugger.interrupt()
        if all(worker.state is not State.RUNNING for worker in self._engine.pool):
            for worker in self._engine.pool:
                worker.process.beside.stop(None)

    def _on_shell(self, request: Request) -> None:
        comm_id = request.content.get("comm_id")
        if request.kind in ("comm_open", "comm_msg", "comm_close") and not isinstance(comm_id, str):
            log.warning("A comm message with no id was dropped")
        elif request.kind != "comm_info_request" and self._comm.claims(request):
            self._tasks.start(self._serve_aside(request, self._comm.handle))
        elif request.kind == "kernel_info_request" and self._waits_for_a_person:
            # A reloaded page sends nothing else until it has this answer.
            self._tasks.start(self._serve_aside(request, self._kernel_info))
        elif self._asking.note(request):
            self._tasks.start(self._serve_aside(request, self._reply_empty))
        else:
            self._enqueue(request)

    @property
    def _waits_for_a_person(self) -> bool:
        return self._asking.is_waiting or bool(self._debugger and self._debugger.stopped_threads)

    def _enqueue(self, request: Request) -> None:
        try:
            shell = self._shells.of(request)
        except UnknownSubshellError as error:
            self._status("busy", request.header)
            self._reply_error(request, type(error).__name__, str(error))
            self._status("idle", request.header)
            return
        shell.queue.append(request)
        if shell.running is None:
            shell.running = request
            self._tasks.start(self._serve_queue(shell))

    def _unfinished(self) -> list[Request]:
        """What the main shell is serving and has queued; with nothing, the subshells'."""
        busy = [shell for shell in self._shells if shell.running]
        return [r for r in (busy[0].running, *busy[0].queue) if r] if busy else []

    def _on_control(self, request: Request) -> None:
        # No cell runs from here: two at once would race the profile switch.
        if request.kind == "debug_request":
            self._tasks.start(self._serve_debugger(request))
        else:
            handler = self._control_handlers.get(request.kind, self._refuse)
            self._tasks.start(self._serve(request, handler))

    async def _serve_queue(self, shell: Shell) -> None:
        while shell.queue:
            shell.running = request = shell.queue.popleft()
            handler = self._shell_handlers.get(request.kind, self._refuse)
            if request.kind in self._worker_handlers:
                handler = functools.partial(self._worker_handlers[request.kind], shell)
            is_aside = shell.name is not None and request.kind.startswith("comm_")
            await (self._serve_aside if is_aside else self._serve)(request, handler)
        shell.running = None
        shell.release()

    async def _serve_aside(self, request: Request, handler: Handler) -> None:
        await self._serve(request, handler)
        if (running := self._shells.main.running) and running.kind == "execute_request":
            # A front end would take our `idle` to mean that the cell has ended.
            self._status("busy", {})

    async def _serve_debugger(self, request: Request) -> None:
        async with self._debugging:
            await self._serve(request, self._debug)

    async def _serve(self, request: Request, handler: Handler) -> None:
        self._status("busy", request.header)
        try:
            await handler(request)
        except Exception as error:
            if not self.stopped.is_set():
                log.exception("A %s failed", request.kind)
            self._reply_error(request, type(error).__name__, str(error))
        self._status("idle", request.header)

    def _publish(
        self,
        kind: str,
        content: Message,
        parent: Message,
        metadata: Message | None = None,
        buffers: Sequence[Buffer] = (),
    ) -> None:
        self._sockets.iopub.send(kind, content, parent, [kind.encode()], metadata, buffers)

    def _status(self, state: str, parent: Message) -> None:
        self._publish("status", {"execution_state": state}, parent)

    def _welcome(self, parts: list[bytes]) -> None:
        if parts[0].startswith(b"\x01"):
            topic = parts[0][1:]
            content = {"subscription": topic.decode(errors="replace")}
            self._sockets.iopub.send("iopub_welcome", content, {}, [topic] if topic else [])

    def _reply(self, request: Request, content: Message, metadata: Message | None = None) -> None:
        kind = request.kind.removesuffix("_request") + "_reply"
        request.channel.send(kind, content, request.header, request.idents, metadata)

    def _reply_error(self, request: Request, ename: str, evalue: str) -> None:
        if request.kind.endswith("_request"):
            content: Message = {
                "status": "error",
                "ename": ename,
                "evalue": evalue,
                "traceback": [],
            }
            if request.kind == "execute_request":
                content["execution_count"] = self._engine.execution_count
            self._reply(request, content)

    def _requester(self, request: Request) -> Requester:
        def publish(kind: str, content: Message, metadata: Message, buffers: Any) -> None:
            if kind == "comm_msg" and switches_capture(content):
                self._capturing = request
            self._publish(kind, content, request.header, metadata, buffers)

        has_stdin = request.kind == "execute_request" and bool(request.content.get("allow_stdin"))
        return Requester(
            publish,
            header={field: str(request.header.get(field, "")) for field in _HEADER_FIELDS},
            read_line=functools.partial(self._prompts.read_line, request) if has_stdin else None,
            ask=self._asking.asker(request),
            outlives_reply=True,
            person=self._asking.is_person(request),
            metadata=request.message["metadata"],
            prepare=self._prepare,
        )

    async def _prepare(self, worker: Any, message: Message) -> None:
        if message["op"] == "execute" and worker.launch.private:  # The debugger may start later.
            self._private_cells.setdefault(worker, set()).add(message["source"])
        if self._debugger:
            await self._debugger.prepare(worker, message)

    async def _execute(self, shell: Shell, request: Request) -> None:
        if id(request) in shell.aborted:
            shell.aborted.remove(id(request))
            self._reply(request, {"status": "aborted"}, {"status": "aborted"})
            return
        self._sockets.shell.poll()
        queued = sum(waiting.kind == "execute_request" for waiting in shell.queue)
        cell, started = dataclasses.replace(_cell_of(request), queued=queued), timestamp()
        if not cell.silent and shell.name is None:  # A subshell learns its number later.
            content = {"code": cell.source, "execution_count": self._engine.execution_count + 1}
            self._publish("execute_input", content, request.header)
        reply = await shell.engine.execute(cell, self._requester(request))
        if self._capturing is request and not request.content.get("allow_stdin"):
            await self._let_the_client_finish_sending(shell)
        status = reply.content["status"]
        if status == "error" and not cell.silent and request.content.get("stop_on_error", True):
            self._abort_queued_cells(shell)
        metadata = {"started": started, "status": status, "pysb": reply.metadata()}
        self._reply(request, reply.content, metadata)

    async def _let_the_client_finish_sending(self, shell: Shell) -> None:
        """nbclient echoes what an Output widget captures, and misses for ever a reply that
        arrives while it does: its send swallows the socket's wake-up. It offers no stdin.
        """
        for _ in range(_MAX_ECHO_WAITS):
            queued = len(shell.queue)
            await asyncio.sleep(_ECHO_SECONDS)
            if len(shell.queue) == queued:
                return

    def _abort_queued_cells(self, shell: Shell) -> None:
        self._sockets.shell.poll()
        shell.aborted = {id(r) for r in shell.queue if r.kind == "execute_request"}
        shell.aborted.discard(id(self._asking.spared))

    async def _introspect(self, shell: Shell, request: Request) -> None:
        reply = await shell.engine.introspect(
            request.kind, request.content, self._requester(request)
        )
        self._reply(request, reply or empty_reply(request.kind, request.content))

    async def _reply_empty(self, request: Request) -> None:
        self._reply(request, empty_reply(request.kind, request.content))

    async def _to_worker_comm(self, shell: Shell, request: Request) -> None:
        if self._comm.claims(request):
            # Its comm was opened while this message stood in the queue.
            await self._comm.handle(request)
            return
        requester = self._requester(request)
        message = {
            "header": requester.header,
            "parent_header": {},
            "metadata": request.message["metadata"],
            "content": request.content,
            **{field: requester.header[field] for field in ("msg_id", "msg_type")},
        }
        await shell.engine.send_to_comm(message, request.message["buffers"], requester)

    async def _comm_info(self, request: Request) -> None:
        wanted = request.content.get("target_name")
        comms = {
            comm_id: {"target_name": target}
            for comm_id, target in self._engine.comms.items()
            if wanted in (None, target)
        }
        self._reply(request, {"status": "ok", "comms": comms})

    async def _kernel_info(self, request: Request) -> None:
        self._reply(request, self._info)

    async def _connect(self, request: Request) -> None:
        self._reply(request, {"status": "ok", **self._sockets.ports})

    async def _interrupt(self, request: Request) -> None:
        self.interrupt()
        self._reply(request, {"status": "ok"})

    async def _create_subshell(self, request: Request) -> None:
        self._reply(request, {"status": "ok", "subshell_id": self._shells.create()})

    async def _delete_subshell(self, request: Request) -> None:
        try:
            self._shells.delete(request.content.get("subshell_id"))
        except UnknownSubshellError as error:
            self._reply_error(request, type(error).__name__, str(error))
        else:
            self._reply(request, {"status": "ok"})

    async def _list_subshells(self, request: Request) -> None:
        self._reply(request, {"status": "ok", "subshell_id": self._shells.names})

    async def _debug(self, request: Request) -> None:
        if self._debugger is None and request.content.get("command") == "debugInfo":
            about = {"type": "response", "seq": 0, "request_seq": request.content.get("seq")}
            outcome = {"command": "debugInfo", "success": True, "body": debug_info()}
            self._reply(request, about | outcome)
            return
        if self._debugger is None:
            from pysb_kernel.jupyter.debugger import Debugger

            self._debugger = Debugger(self._engine, self._publish_debug_event, self._private_cells)
        self._debug_header = request.header
        self._reply(request, await self._debugger.answer(request.content, self._requester(request)))

    def _publish_debug_event(self, event: Message) -> None:
        self._publish("debug_event", event, self._debug_header)

    async def _shutdown(self, request: Request) -> None:
        content = {"status": "ok", "restart": bool(request.content.get("restart"))}
        self._reply(request, content)
        self._publish("shutdown_reply", content, request.header)
        self.stopped.set()

    async def _refuse(self, request: Request) -> None:
        reason = f"This kernel does not serve {request.kind} on this channel."
        self._reply_error(request, "NotImplementedError", reason)


def _cell_of(request: Request) -> Cell:
    content, cell_id = request.content, request.message["metadata"].get("cellId")
    if not isinstance(content.get("code"), str):
        raise TypeError("An execute_request needs its code as text.")
    silent = bool(content.get("silent", False))
    return Cell(
        content["code"],
        silent=silent,
        store_history=bool(content.get("store_history", not silent)),
        user_expressions=content.get("user_expressions") or {},
        cell_id=cell_id if isinstance(cell_id, str) else None,
    )
