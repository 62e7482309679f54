"""The host's side of the debugger: the client's breakpoints, and the way to the right worker.

The session lives here, so it outlasts a crash or an undo and follows a cell into a fork or a
private worker. This file opens nothing: each path is passed on, as text, to a confined worker.
"""

import asyncio
import itertools
import sys
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from pysb_kernel.jupyter.debug_shapes import EVENTS, RESPONSES, shaped
from pysb_kernel.jupyter.info import CELL_FOLDER, HASH_SEED, debug_info
from pysb_kernel.policy.exposure import READ
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.lifecycle import State
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.requests import CellError, Requester
from pysb_kernel.session.selector import leading_blank_lines
from pysb_kernel.session.subshells import beside_or_in_turn, console_worker, request_beside
from pysb_kernel.session.turn import Copy
from pysb_kernel.session.worker import Worker
from pysb_kernel.wire.frames import FrameError, Message
from pysb_kernel.wire.messages import text_of

#: After an interrupt, a worker has this long to answer what it was asked.
_INTERRUPT_SECONDS = 1.0
#: Beyond its `eval-timeout`, a worker has this long to load the debugger or take a setting.
_SET_UP_SECONDS = 30.0
#: A message waits in the host for a slow client, at a cost above that of its bytes.
_ENVELOPE_BYTES = 256
_MAX_MESSAGE_LENGTH = 100_000
_SETTINGS = ("setBreakpoints", "setFunctionBreakpoints", "setExceptionBreakpoints")
_WITHOUT_SESSION = ("initialize", "inspectVariables", "richInspectVariables", "modules")
_RUN_CODE = ("evaluate", "setVariable", "setExpression", "copyToGlobals")
_RESUMING = ("continue", "next", "stepIn", "stepOut")
_OPTIONS = ("justMyCode", "showReturnValue", "variablePresentation")


class Setting(NamedTuple):
    """A request whose effect every process that serves a cell must have."""

    command: str
    arguments: Message
    path: str = ""


class Refused(Exception):
    """The text of a failed response."""


class Debugger:
    def __init__(
        self,
        engine: Engine,
        publish: Callable[[Message], None],
        cells_run: Mapping[Worker, set[str]],
    ) -> None:
        """`cells_run` has the source of each private worker's cells, from its first on."""
        self._engine, self._cells_run = engine, cells_run
        self._publish = publish
        self._sequence = itertools.count(1)
        self._is_started = False
        self._cells: dict[str, str] = {}  # source by path
        self._settings: dict[str, Setting] = {}  # `attach` comes first
        self._debuggees: weakref.WeakKeyDictionary[Process, Debuggee] = weakref.WeakKeyDictionary()

    @property
    def stopped_threads(self) -> list[int]:
        return [debuggee.stopped for debuggee in self._debuggees.values() if debuggee.stopped]

    async def answer(self, request: Message, requester: Requester) -> Message:
        command, arguments = request.get("command"), request.get("arguments") or {}
        try:
            if not isinstance(command, str) or not isinstance(arguments, dict):
                raise Refused("A debug request needs a command, and an object as its arguments.")
            outcome = await self._perform(command, arguments, requester)
        except (Refused, *EXPECTED) as error:
            outcome = {"success": False, "message": str(error), "body": {}}
        about = {"type": "response", "request_seq": request.get("seq"), "command": command}
        return {"seq": next(self._sequence), **about, **outcome}

    async def prepare(self, worker: Worker, request: Message) -> None:
        """Before a request runs a person's code, bring that process's breakpoints up to date."""
        if request["op"] == "execute" and self._settings and request["body"] is None:
            # IPython would drop them, and so move the breakpoints.
            request["skipped_lines"] = leading_blank_lines(request["source"])
            worker.scope.purpose = replace(worker.scope.purpose, line_offset=0)
        is_concerned = self._settings or worker.process in self._debuggees
        if request["op"] in ("execute", "comm") and is_concerned:
            await self._set_up(worker)

    def interrupt(self) -> None:
        for debuggee in self._debuggees.values():
            debuggee.lose_patience()

    def event(self, name: str, body: Message) -> None:
        self._publish({"seq": next(self._sequence), "type": "event", "event": name, "body": body})

    async def _perform(self, command: str, arguments: Message, requester: Requester) -> Message:
        if command == "debugInfo":
            return _success(**self._describe())
        if command not in RESPONSES and command not in ("dumpCell", "configurationDone"):
            raise Refused(f"This kernel's debugger does not serve {command[:100]!r}.")
        if not self._is_started and command not in (*_WITHOUT_SESSION, "disconnect"):
            raise Refused("The debugger has not been started. Send `initialize` first.")
        if command == "configurationDone":
            return _success()
        if command == "dumpCell":
            code = _text(arguments, "code")
            self._cells[path := self._path_of(code)] = code
            return _success(sourcePath=path)
        if command == "source" and (path := _path(arguments)) in self._cells:
            return _success(content=self._cells[path])
        if command == "disconnect":
            return await self._disconnect()
        if command == "attach" or command in _SETTINGS:
            return await self._change(self._setting(command, arguments), requester)
        outcome = await self._reach(command, arguments, requester)
        self._is_started |= command == "initialize" and outcome["success"]
        return outcome

    def _describe(self) -> Message:
        return debug_info() | {
            "isStarted": self._is_started,
            "breakpoints": [
                {"source": setting.path, "breakpoints": setting.arguments["breakpoints"]}
                for setting in self._settings.values()
                if setting.path
            ],
            "stoppedThreads": self.stopped_threads,
        }

    def _path_of(self, code: str) -> str:
        return f"{CELL_FOLDER}/{murmur2(code.encode('utf-8', 'replace'), HASH_SEED)}.py"

    def _setting(self, command: str, arguments: Message) -> Setting:
        if command == "attach":
            options = {key: arguments[key] for key in _OPTIONS if key in arguments}
            return Setting(command, {"justMyCode": False, **options, "cellFolder": CELL_FOLDER})
        if not self._settings:
            raise Refused("The debugger is not attached. Send `attach` first.")
        if command != "setBreakpoints":
            return Setting(command, arguments)
        points = arguments.get("breakpoints") or []
        if not isinstance(points, list) or not all(map(_has_line, points)):
            raise Refused("Each of the `breakpoints` needs a `line`.")
        path = _path(arguments)
        arguments = {"source": {"path": path}, "breakpoints": points, "code": self._cells.get(path)}
        return Setting(command, arguments, path)

    async def _change(self, setting: Setting, requester: Requester) -> Message:
        async def change(worker: Worker) -> Message:
            self._settings[key] = setting
            # A private worker is not told of every breakpoint, and the next worker may be.
            return (await self._set_up(worker)).get(key) or _success(
                breakpoints=[
                    {"verified": True, "line": point["line"], "source": {"path": setting.path}}
                    for point in (setting.arguments["breakpoints"] if setting.path else ())
                ]
            )

        key = f"{setting.command} {setting.path}".strip()
        outcome = await self._with_worker(requester, Copy.KEEP, change)
        if not outcome["success"]:
            self._settings.pop(key, None)
        elif key == "attach":
            self.event("initialized", {})
        elif setting.path:  # pydevd moves a breakpoint to a line that has code.
            placed = outcome["body"].get("breakpoints", ())
            for point, found in zip(setting.arguments["breakpoints"], placed, strict=False):
                point["line"] = found.get("line", point["line"])
        return outcome

    async def _disconnect(self) -> Message:
        self._is_started = False
        self._settings, self._cells = {}, {}
        for debuggee in self._debuggees.values():  # At once, however long a worker takes to hear.
            debuggee.is_attached = False
            debuggee.start_clock()
        for worker in self._engine.pool:
            # One that is parked hears of it before its next cell.
            is_awake = worker.process.parking is None and not worker.loss
            if worker.process in self._debuggees and is_awake:
                with suppress(WorkerLost):
                    await self._set_up(worker)
        self.event("terminated", {})
        return _success()

    async def _reach(self, command: str, arguments: Message, requester: Requester) -> Message:
        async def ask(worker: Worker) -> Message:
            process = worker.process
            await self._set_up(worker)
            debuggee = self._debuggees[process]
            limit = worker.scope.quota.longest_error
            sent = arguments | {"limit": limit} if command == "source" else arguments
            if command in _RESUMING:
                # pydevd would keep the step, and take it at the next breakpoint.
                if debuggee.stopped is None and command != "continue":
                    raise Refused("No cell is paused.")
                debuggee.start_clock()
            reply = request_beside(self._engine, worker, debuggee.thread, _request(command, sent))
            try:
                said, size = await debuggee.wait_for(reply)
            except CellError:
                if process.lost and command in _RESUMING:  # A fork cell's copy ends with it.
                    return _success()
                raise
            if size > limit:
                raise Refused(f"The answer has {size:,} bytes, and max-output allows {limit:,}.")
            return _outcome(worker, command, said)

        return await self._with_worker(
            requester, Copy.NONE if command in _RUN_CODE else Copy.KEEP, ask
        )

    async def _with_worker(
        self, requester: Requester, copy: Copy, serve: Callable[[Worker], Awaitable[Message]]
    ) -> Message:
        """The worker that is paused, else that of the running cell, else the default profile's."""
        engine = self._engine

        async def in_turn() -> Message:
            async with engine.turn() as turn, engine.visit(turn, requester, copy) as worker:
                return await serve(worker)

        try:
            # Else a private worker could claim a pause, and be sent what is meant for the notebook.
            for worker in sorted(
                engine.pool, key=lambda one: (one.state is not State.RUNNING, one.launch.private)
            ):
                debuggee = self._debuggees.get(worker.process)
                if debuggee and debuggee.stopped and worker.process.parking is None:
                    return await serve(worker)
            return await beside_or_in_turn(engine, requester, console_worker, serve, in_turn)
        except WorkerLost as loss:
            raise Refused(f"The worker {loss}.") from None

    async def _set_up(self, worker: Worker) -> dict[str, Message]:
        """Send the settings that this process lacks, and return their outcomes."""
        process, outcomes = worker.process, {}
        if (debuggee := self._debuggees.get(process)) is None:
            debuggee = self._debuggees[process] = Debuggee(worker, self.event)
            process.beside.debug_listener = debuggee
        async with debuggee.changing:
            if not debuggee.is_loaded:
                await debuggee.send(Setting("initialize", {"adapterID": ""}))
                debuggee.is_loaded = True
            session = debuggee.settings.get("attach")
            if session and session is not self._settings.get("attach"):
                debuggee.settings.clear()
                debuggee.is_attached = False
                await debuggee.send(Setting("disconnect", {}))
                debuggee.on_end()
            for key, setting in list(self._settings.items()):
                known = debuggee.settings.get(key)
                is_void = known is None and setting.arguments.get("breakpoints") == []
                if known is not setting and not is_void and self._may_know(worker, setting):
                    debuggee.settings[key] = setting
                    debuggee.is_attached |= setting is self._settings.get("attach")
                    outcomes[key] = await debuggee.send(setting)
        return outcomes

    def _may_know(self, worker: Worker, setting: Setting) -> bool:
        """A private worker learns nothing of others' cells, or of files that are closed to it."""
        if not worker.launch.private:
            return True
        if not (path := setting.path):  # A function's breakpoint may be meant for any worker.
            return setting.command != "setFunctionBreakpoints"
        if (code := setting.arguments["code"]) is not None:  # Its path is only a short hash.
            return code in self._cells_run.get(worker, ())
        is_installed = path.startswith((f"{sys.prefix}/", f"{sys.base_prefix}/"))
        return is_installed or worker.scope.profile.files.access(path, ()).level >= READ


class Debuggee:
    """One process's debugger, as far as the host knows it."""

    def __init__(self, worker: Worker, publish: Callable[[str, Message], None]) -> None:
        self.is_loaded = False
        #: Whether the client's present session is this process's too.
        self.is_attached = False
        self.settings: dict[str, Setting] = {}
        self.changing = asyncio.Lock()
        self.stopped: int | None = None  # the thread
        self.thread = "debugger"
        self._worker, self._beside = weakref.proxy(worker), worker.process.beside
        self._waits: set[asyncio.Timeout] = set()
        self._publish = publish
        self._pause = ExitStack()

    async def send(self, setting: Setting) -> Message:
        """This is not the cell's work, so it is not on the cell's clock. It has its own."""
        request, worker = _request(setting.command, setting.arguments), self._worker
        if (seconds := worker.scope.profile.language.effective().timeout) is not None:
            seconds += _SET_UP_SECONDS * worker.confinement.slowness
        reply = self._beside.request(self.thread, request)
        try:
            said, size = await self.wait_for(self._within(reply, seconds))
        finally:
            reply.cancel()
        if size > self._worker.scope.quota.longest_error:
            raise self._worker.lose("was ended, because its debugger's reply passed max-output")
        return _outcome(self._worker, setting.command, said)

    async def _within(
        self, reply: asyncio.Future[tuple[Message, int]], seconds: float | None
    ) -> tuple[Message, int]:
        worker = self._worker
        while not (await asyncio.wait([reply], timeout=seconds))[0]:
            # A running cell has a clock of its own, and a parked process has no time at all.
            # But a pause stops that clock, and the person's `continue` queues behind this request.
            is_paused = self.stopped and worker.state is not State.SUSPENDED
            has_no_clock = worker.state is State.IDLE or is_paused
            if has_no_clock and worker.process.beside is self._beside:
                worker.lose("was killed, because its debugger did not answer within eval-timeout")
        return reply.result()

    def start_clock(self) -> None:
        """The person has ended the pause, whether or not the worker says so."""
        self._pause.close()

    async def wait_for(self, reply: Awaitable[tuple[Message, int]]) -> tuple[Message, int]:
        patience = asyncio.timeout(None)
        self._waits.add(patience)
        try:
            async with patience:
                return await reply
        except TimeoutError:
            self.thread += "+"  # The old one may be stuck for good, in a `__repr__`.
            raise CellError("KeyboardInterrupt", "The debugger was interrupted.") from None
        finally:
            self._waits.remove(patience)

    def lose_patience(self) -> None:
        for patience in self._waits:
            if patience.when() is None:
                patience.reschedule(asyncio.get_running_loop().time() + _INTERRUPT_SECONDS)

    def on_event(self, event: Message, size: int) -> None:
        name, scope = event["event"], self._worker.scope
        if name not in EVENTS or not self.is_attached:
            return
        try:
            body = shaped(event["body"], EVENTS[name])
        except ValueError:
            raise FrameError("an event of its debugger is malformed") from None
        is_step = name in ("stopped", "continued")
        self._worker.output.drain()
        if not scope.quota.admit(max(size, _ENVELOPE_BYTES), is_error=is_step):
            if is_step:  # Unseen, a pause would never end.
                raise FrameError("its debugger's events passed max-output")
            return
        if is_step:
            self._pause.close()
            # With no thread, or thread 0, a client would show no pause.
            body["threadId"] = body.get("threadId") or 1
            self.stopped = body["threadId"] if name == "stopped" else None
        if name == "stopped":
            # Its processor time still counts, so saying this gains a worker no time to compute.
            self._pause.enter_context(scope.deadline.paused())
        self._publish(name, body)

    def on_end(self) -> None:
        self._pause.close()
        if (thread := self.stopped) is not None:
            self.stopped = None
            self._publish("continued", {"threadId": thread, "allThreadsContinued": True})


def _outcome(worker: Worker, command: str, said: Message) -> Message:
    try:
        body = shaped(said.get("body", {}), RESPONSES[command])
    except ValueError:
        raise worker.lose("was ended, because its debugger's reply is malformed") from None
    if command == "richInspectVariables":  # JupyterLab renders it as trusted.
        shown = worker.filter_reply("inspect_reply", body)
        body = {key: shown.get(key, {}) for key in ("data", "metadata")}
    if said.get("success") is True:
        return _success(**body)
    reason = said.get("message") or said.get("evalue") or said.get("ename")
    return {"success": False, "message": text_of(reason, _MAX_MESSAGE_LENGTH), "body": body}


def _request(command: str, arguments: Message) -> Message:
    return {"op": "debug", "command": command, "arguments": arguments}


def _success(**body: object) -> Message:
    return {"success": True, "body": body}


def _text(arguments: object, field: str) -> str:
    if not isinstance(arguments, dict) or not isinstance(value := arguments.get(field), str):
        raise Refused(f"This request needs its `{field}` as text.")
    return value


def _path(arguments: Message) -> str:
    return _text(arguments.get("source"), "path")


def _has_line(point: object) -> bool:
    return isinstance(point, dict) and type(point.get("line")) is int


def murmur2(data: bytes, seed: int) -> int:
    """The 32-bit hash from which front ends work out a cell's file name."""

    def mixed(number: int) -> int:
        return number * 0x5BD1E995 & 0xFFFFFFFF

    value, whole = seed ^ len(data), len(data) - len(data) % 4
    for start in range(0, whole, 4):
        word = mixed(int.from_bytes(data[start : start + 4], "little"))
        value = mixed(value) ^ mixed(word ^ word >> 24)
    if tail := data[whole:]:
        value = mixed(value ^ int.from_bytes(tail, "little"))
    value = mixed(value ^ value >> 13)
    return value ^ value >> 15
