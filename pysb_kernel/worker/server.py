"""Serves the host's requests on the main thread, inside an event loop that lasts."""

import asyncio
import contextvars
import dataclasses
import importlib
import inspect
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.wire.frames import Buffer, Frame, Message
from pysb_kernel.wire.messages import CHANNEL_FD, DOOR_FD
from pysb_kernel.worker import copying, restarting, signals, snapshots, tools, tracebacks, variables
from pysb_kernel.worker.cells import CellRunner, describe
from pysb_kernel.worker.channel import Channel
from pysb_kernel.worker.connection_magics import refuse_connection_magics
from pysb_kernel.worker.environment import Environment
from pysb_kernel.worker.kernel import make_kernel
from pysb_kernel.worker.outbox import Outbox, send_cleaned
from pysb_kernel.worker.shell_guard import ShellGuard

if TYPE_CHECKING:
    from pysb_kernel.worker.beside import BesideThreads
    from pysb_kernel.worker.debugger import Debugger

Reply = tuple[Message, Sequence[Buffer]]


class Server:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._door = socket.socket(socket.AF_UNIX, fileno=DOOR_FD)
        self._door.set_inheritable(False)
        self._channel = Channel(socket.socket(fileno=CHANNEL_FD))
        self._outbox = Outbox(self._channel)
        self._kernel: Any = make_kernel(self._outbox)
        self._shell: Any = self._kernel.shell
        self._guard = ShellGuard(self._shell, self._report)
        # Every request runs in this one, so settings such as decimal's precision last.
        self._context = contextvars.copy_context()
        self._cells = CellRunner(self._kernel, self._guard, self._context, self._announce_start)
        self._environment = Environment(self._shell, self._guard.kernel_work)
        refuse_connection_magics(self._report)
        self._copier = copying.Copier(loop, self._door)
        self._serving: asyncio.Task[None] | None = None
        self._exiting = False
        self._beside: BesideThreads | None = None
        self._debugger: Debugger | None = None
        tracebacks.install(self._shell, self._announce_traceback)

    def serve(self) -> None:
        signals.ignore_between_requests()
        restarting.install(self._guard.kernel_work())
        self._listen()
        while not self._exiting:
            # Cell code can stop the loop, or raise these in a background task.
            with suppress(KeyboardInterrupt, SystemExit):
                self._loop.run_forever()

    def _listen(self) -> None:
        self._channel.listen(self._receive)
        self._channel.send({"op": "ready"})

    def _receive(self, frame: Frame) -> None:
        """Runs in the reader thread, so it answers while a cell keeps the main thread busy."""
        message = frame.message
        if message["op"] == "profile":
            with self._guard.kernel_work():
                # The broker withholds and returns open files at our next call that it sees.
                os.kill(os.getpid(), 0)
                self._environment.follow(message)
                self._outbox.media.follow(message)
                self._guard.set_rules(LanguageRules.from_json(message["language"]))
        elif message["op"] == "settle":
            self._environment.settle(message)
        elif message["op"] == "beside":
            with self._guard.kernel_work():
                self._receive_beside(frame)
        elif message["op"] == "locate":
            with self._guard.kernel_work():
                self._channel.send({"op": "located", "line": self._cells.running_line()})
        else:
            self._loop.call_soon_threadsafe(self._dispatch, frame)

    def _dispatch(self, frame: Frame) -> None:
        if frame.message["op"] == "copy":
            with self._tracing(False):
                self._copy(frame.message)
        elif frame.message["op"] == "warm":
            with self._tracing(False):
                self._cells.rehearse()
        elif frame.message["op"] == "exit":
            self._exit()
        else:
            self._serving = self._loop.create_task(self._answer(frame), context=self._context)

    def _exit(self) -> None:
        self._exiting = True
        self._loop.stop()

    async def _answer(self, frame: Frame) -> None:
        request = frame.message
        if "message" in request:
            self._kernel.set_parent(b"", request["message"])
        with self._tracing(False):
            try:
                handler = getattr(self, f"_{request['op']}")
                with self._tracing(request["op"] in ("execute", "comm")):
                    reply = await handler(request, frame.buffers)
                self._reply(request["id"], *reply)
            except BaseException as error:
                self._reply(request["id"], _failure(error))
        if self._shell.exit_now:
            self._exit()

    def _tracing(self, is_wanted: bool) -> AbstractContextManager[None]:
        return self._debugger.tracing(is_wanted) if self._debugger else nullcontext()

    def _receive_beside(self, frame: Frame) -> None:
        from pysb_kernel.worker.beside import BesideThreads

        self._beside = self._beside or BesideThreads(self._answer_beside, self._guard)
        try:
            self._beside.receive(frame)
        except (OSError, RuntimeError) as error:  # A limit leaves no room for another thread.
            self._send_reply("beside_reply", frame.message["id"], _failure(error))

    async def _answer_beside(self, frame: Frame) -> None:
        request = frame.message["request"]
        try:
            if "message" in request:
                self._kernel.set_thread_parent(request["message"])
            content = await self._serve_beside(request, frame.buffers)
            self._send_reply("beside_reply", frame.message["id"], content)
        except BaseException as error:
            self._send_reply("beside_reply", frame.message["id"], _failure(error))

    async def _serve_beside(self, request: Message, buffers: Sequence[Buffer]) -> Message:
        from pysb_kernel.worker.beside import in_loop_if_free

        def deliver() -> Message:
            self._kernel.set_thread_parent(request["message"])
            return self._deliver(request["message"], buffers)

        if request["op"] == "debug":
            return await self._loaded_debugger().handle(request["command"], request["arguments"])
        if request["op"] == "introspect":
            return (await self._introspect(request, buffers))[0]
        if request["op"] == "execute":
            runner = CellRunner(self._kernel, self._guard, None, self._announce_start)
            return (await runner.run(request, None))[0]
        if self._cells.is_awaiting:
            return await in_loop_if_free(self._loop, self._context.copy(), deliver)
        return deliver()

    def _loaded_debugger(self) -> "Debugger":
        if self._debugger is None:
            with self._guard.kernel_work():
                from pysb_kernel.worker.debugger import Debugger

                self._debugger = Debugger(self._kernel, self._outbox, self._guard)
        return self._debugger

    def _reply(self, request_id: int, content: Message, buffers: Sequence[Buffer] = ()) -> None:
        content |= {"quiet": self._is_quiet(), "leaving": self._shell.exit_now}
        content |= copying.activity()
        self._send_reply("reply", request_id, content, buffers)

    def _send_reply(
        self, op: str, request_id: int, content: Message, buffers: Sequence[Buffer] = ()
    ) -> None:
        with suppress(OSError):
            self._outbox.drain()
        try:
            send_cleaned(self._channel, {"op": op, "id": request_id, "content": content}, buffers)
        except OSError:
            os._exit(1)  # Cell code has closed the channel, and the host would wait for ever.

    def _is_quiet(self) -> bool:
        """With no thread, task or callback at work, nothing changes until the next request."""
        loops = self._loop, *(self._beside.loops if self._beside else ())
        return not copying.working_threads() and not any(map(self._has_work, loops))

    def _has_work(self, loop: Any) -> bool:
        return bool(
            asyncio.all_tasks(loop) - {self._serving}
            or not all(handle.cancelled() for handle in loop._scheduled)
            or len(loop._selector.get_map()) > 1  # One is the loop's own wake-up socket.
        )

    def _announce_start(self) -> None:
        """Tell the host that a signal will now be heard."""
        if _is_main_thread():
            self._channel.send({"op": "started"})

    def _announce_traceback(self) -> None:
        """Formatting one takes a while, which the host should not mistake for a stuck cell."""
        if self._outbox.channel and _is_main_thread():
            self._channel.send({"op": "unwound"})

    def _report(self, violations: Sequence[Violation]) -> bool:
        if self._outbox.channel is None:
            return False
        self._outbox.drain()
        question = {"op": "violations", "violations": [dataclasses.asdict(v) for v in violations]}
        return bool(self._channel.ask(question).message["allowed"])

    async def _execute(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        if request["is_fork"]:
            self._door.close()  # A shutdown of it would reach the parent too.
        self._kernel.may_exit = request["may_exit"]
        variables.require(self._shell.user_ns, request["required"], "in=: ")
        call = self._prepare_call(request["call"], buffers) if request["call"] else None
        content, value = await self._cells.run(request, call)
        if not request["want_value"] or value is None:
            return content, ()
        try:
            with self._guard.kernel_work():
                content["value"], encoded = variables.encode(value, "data")
        except Exception as error:
            content["value_problem"], encoded = describe(error), []
        return content, encoded

    def _prepare_call(self, call: Message, buffers: Sequence[Buffer]) -> Callable[[], object]:
        namespace, name = self._shell.user_ns, call["name"]
        with self._guard.kernel_work():
            if call["is_carried"]:
                *buffers, body = buffers
                namespace = {name: variables.decode(None, [body], "pickle")}
            elif ":" in name:  # One of the worker's own, such as `files:get`.
                module, function = name.split(":")
                own = importlib.import_module(f"{__package__}.{module}")
                namespace = {name: getattr(own, function)}
            args, kwargs = variables.decode(call["arguments"], buffers, "data")

        def perform() -> object:
            if name not in namespace:
                raise NameError(f"name {name!r} is not defined")
            return namespace[name](*args, **kwargs)

        return perform

    async def _introspect(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        message = request["request"]
        method = getattr(
            self._kernel, f"do_{message['header']['msg_type'].removesuffix('_request')}"
        )
        arguments = _arguments(message["content"], inspect.signature(method).parameters)
        budgets = self._guard.introspecting(beside=not _is_main_thread())
        with budgets, signals.raising(self._guard.expire):
            self._announce_start()
            reply = method(**arguments)
        if arguments.get("hist_access_type") == "range" and arguments.get("session", 0) > 0:
            # IPython calls the current session 0 here, whichever number was asked for.
            reply["history"] = [(arguments["session"], *rest) for _, *rest in reply["history"]]
        return reply, ()

    async def _comm(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        return self._deliver(request["message"], buffers), ()

    def _deliver(self, message: Message, buffers: Sequence[Buffer]) -> Message:
        message["buffers"] = [memoryview(bytes(buffer)) for buffer in buffers]
        with signals.raising(self._guard.expire):
            self._announce_start()
            getattr(self._kernel.comm_manager, message["header"]["msg_type"])(None, b"", message)
        return {"status": "ok"}

    async def _export(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        with self._guard.kernel_work(), signals.raising(self._guard.expire):
            self._announce_start()
            if request["names"] is None:
                content, encoded = snapshots.save(self._shell)
                return {"status": "ok", **content}, encoded
            value, encoded = variables.export(
                self._shell.user_ns, request["names"], request["codec"]
            )
        return {"status": "ok", "value": value}, encoded

    async def _absorb(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        with self._guard.kernel_work(), signals.raising(self._guard.expire):
            self._announce_start()
            report = variables.absorb(self._shell.user_ns, request, buffers)
        return {"status": "ok", **report}, ()

    async def _tools(self, request: Message, buffers: Sequence[Buffer]) -> Reply:
        tools.bind(self._shell, request["tools"], self._outbox, self._guard)
        return {"status": "ok"}, ()

    def _copy(self, request: Message) -> None:
        try:
            with self._guard.kernel_work():
                self._outbox.drain()
                outcome = self._copier.copy(request, self._channel.fileno())
                if isinstance(outcome, copying.Woken):
                    request = outcome.request
                    outcome = self._become_copy(*outcome)
        except Exception as error:
            outcome = _failure(error)
        self._reply(request["id"], outcome)

    def _become_copy(self, connection: socket.socket, request: Message) -> Message:
        self._channel.close()
        self._channel = Channel(connection)
        self._outbox.connect(self._channel)
        self._channel.listen(self._receive)
        self._context.run(copying.show_widgets_anew, request["comms"])
        return {"status": "ok"}


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _arguments(content: Message, accepted: Any) -> Message:
    defaults = {"cursor_pos": len(content.get("code", "")), "output": False, "raw": True}
    return {key: value for key, value in (defaults | content).items() if key in accepted}


def _failure(error: BaseException) -> Message:
    name, text = type(error).__name__, describe(error)
    return {"status": "error", "ename": name, "evalue": text, "traceback": [], "failed": True}
