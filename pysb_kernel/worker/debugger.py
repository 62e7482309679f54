"""debugpy's engine, pydevd, with the host's channel in place of its socket, adapter and threads.

So no port is opened, and the worker can still be forked. A forked process lets go of the debugger,
and the host sets it up again if that process comes to serve.
"""

import asyncio
import functools
import importlib
import itertools
import json
import linecache
import os
import sys
import threading
import tokenize
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ipykernel import compiler

from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import debug_expressions
from pysb_kernel.worker.cells import describe
from pysb_kernel.worker.forking import cell_threads
from pysb_kernel.worker.outbox import Outbox, send_cleaned
from pysb_kernel.worker.shell_guard import ShellGuard

_SETTINGS = {
    "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # It would warn of Python's frozen modules.
    "PYDEVD_APPLY_PATCHING_TO_HIDE_PYDEVD_THREADS": "0",
    "PYDEVD_IPYTHON_COMPATIBLE_DEBUGGING": "1",  # Step from one statement of a cell to the next.
}
_POLL_SECONDS = 0.05
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _pydevd(name: str) -> Any:
    return importlib.import_module(f"_pydevd_bundle.pydevd_{name}")


class Debugger:
    """Its requests are served in one thread, beside the cell."""

    def __init__(self, kernel: Any, outbox: Outbox, guard: ShellGuard) -> None:
        self._shell, self._outbox, self._guard = kernel.shell, outbox, guard
        self._own_hook = sys.breakpointhook
        self._pydevd, self._jupyter = _load()
        sys.breakpointhook = self._own_hook  # The import has replaced it.
        self._db = self._make_engine(kernel._kernel_modules)
        commands = _pydevd("process_net_command_json")
        self._processor = commands.PyDevJsonCommandProcessor(commands.pydevd_base_schema.from_json)
        self._ids = commands.pydevd_base_schema.BaseSchema
        self._api = self._processor.api
        self._sequence = itertools.count(1)
        self._awaited: dict[int, Callable[[Message], object]] = {}
        self._explorer: Any = None
        self._is_attached = False
        self._is_wanted = True
        self._cell_folder = ""  # as the host names it to the front end, whichever worker serves
        os.register_at_fork(after_in_child=self._let_go_after_fork)

    def _make_engine(self, kernel_files: list[str]) -> Any:
        db = self._pydevd.PyDB()
        self._pydevd.pydevd_tracing.restore_sys_set_trace_func()  # It would warn of pdb.
        self._pydevd.atexit.unregister(self._pydevd.stoptrace)
        db.cmd_factory = _pydevd("net_command_factory_json").NetCommandFactoryJson()
        db.do_wait_suspend = self._wait_while_paused
        db.writer, db.ready_to_run = self, True
        # As with ipykernel, nobody steps into what the kernel itself had loaded.
        files = frozenset(kernel_files)
        skipped = f"{_PACKAGE}/", f"{sys.modules['IPython'].__path__[0]}/", "<frozen "
        db.dont_trace_external_files = lambda path: path in files or path.startswith(skipped)
        # An expression with no frame sees the notebook's variables.
        names = self._shell.user_global_ns
        _pydevd("comm")._global_frame = eval("__import__('sys')._getframe()", names)
        return db

    def add_command(self, command: Any) -> None:
        """pydevd calls this, from any thread, with each message for its client."""
        message = command.as_dict
        if message is None or self._outbox.channel is None:
            return
        if message["type"] == "response":
            self._awaited.pop(message["request_seq"], id)(message)
        elif message["type"] == "event" and self._is_attached:
            self._outbox.drain()
            body = self._for_host(message.get("body") or {})
            event = {"op": "debug_event", "event": message["event"], "body": body}
            send_cleaned(self._outbox.channel, event, ())

    @contextmanager
    def tracing(self, is_wanted: bool) -> Iterator[None]:
        """For the main thread, which must never be paused in work that the host waits for.

        Between requests it is traced, for the tasks that cells have left running.
        """
        before = self._is_wanted
        self._trace(is_wanted)
        if is_wanted:
            self._explorer = None  # It would keep alive the variables that this cell deletes.
        try:
            yield
        finally:
            self._trace(before)
            if is_wanted:
                with self._guard.kernel_work():
                    self._end_step()

    def _trace(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        with self._guard.kernel_work():
            # With `sys.monitoring` this is only the thread's consent, which costs nothing.
            if is_wanted and (self._is_attached or self._pydevd.PYDEVD_USE_SYS_MONITORING):
                self._db.enable_tracing()
            else:
                self._db.disable_tracing()

    def _wait_while_paused(self, *args: Any, **kwargs: Any) -> None:
        try:
            type(self._db).do_wait_suspend(self._db, *args, **kwargs)
        except BaseException:  # An interrupt, or the cell's time is spent.
            self._resume()
            raise

    def _stop_here(self, *args: object, **kwargs: object) -> None:
        """`breakpoint()`. debugpy's stops at the next line, which a cell's statement lacks."""
        db, thread = self._db, threading.current_thread()
        if getattr(thread, "pydev_do_not_trace", False):
            return
        db.disable_tracing()
        try:
            db.set_suspend(thread, self._pydevd.CMD_SET_BREAK)
            db.do_wait_suspend(thread, sys._getframe(1), "line", None)
        finally:
            db.enable_tracing()

    def _end_step(self) -> None:
        """A step off the end of a cell must not stop the next cell."""
        state_of = self._db.set_additional_thread_info
        if state_of(threading.main_thread()).pydev_step_cmd == -1:
            return
        for thread in cell_threads():
            is_stopped = state_of(thread).pydev_state == self._pydevd.STATE_SUSPEND
            if is_stopped and vars(thread)["stop_reason"] != self._pydevd.CMD_THREAD_SUSPEND:
                return  # The pause is that thread's own.
        self._resume()

    def _resume(self) -> None:
        self._api.request_resume_thread("*")
        self._wake_stopped_threads()

    def _wake_stopped_threads(self) -> None:
        for event in list(self._db._thread_events.values()):
            event.set()

    def _let_go(self) -> None:
        if self._is_attached:
            self._is_attached = False
            self._api.request_disconnect(self._db, resume_threads=True)
            self._api.set_function_breakpoints(self._db, [])
            self._wake_stopped_threads()
            if self._pydevd.PYDEVD_USE_SYS_MONITORING:
                self._pydevd.pydevd_sys_monitoring.stop_monitoring(all_threads=True)
            else:
                threading.settrace(None)
            sys.breakpointhook = self._own_hook

    def _let_go_after_fork(self) -> None:
        """Else a pool's process would stop at a breakpoint, with nobody to resume it."""
        db = self._db
        with self._guard.kernel_work():
            db._main_lock, db._lock_running_thread_ids = threading.Lock(), threading.Lock()
            db._thread_events.clear()
            db.timeout_tracker = type(db.timeout_tracker)(db)
            self._let_go()
            db.disable_tracing()

    async def handle(self, command: str, arguments: Message) -> Message:
        """Return the response's `success`, and its `body` or `message`."""
        handler = getattr(self, f"_on_{command.lower()}", functools.partial(self._ask, command))
        try:
            response = await handler(arguments)
        except Exception as error:
            return {"success": False, "message": f"{type(error).__name__}: {describe(error)}"}
        body = self._for_host(response.get("body") or {})
        return {"success": response["success"], "message": response.get("message"), "body": body}

    async def _ask(self, command: str, arguments: Message) -> Message:
        loop, number = asyncio.get_running_loop(), next(self._sequence)
        response: asyncio.Future[Message] = loop.create_future()
        self._awaited[number] = lambda said: loop.call_soon_threadsafe(response.set_result, said)
        if "source" in arguments:
            arguments = arguments | {"source": {"path": self._own_path(arguments)}}
        request = {"type": "request", "seq": number, "command": command, "arguments": arguments}
        self._processor.process_net_command_json(self._db, json.dumps(request))
        self._wake_stopped_threads()
        while not response.done():
            self._db.process_internal_commands(("*",))
            await asyncio.wait([response], timeout=_POLL_SECONDS)
        return response.result()

    def _own_path(self, arguments: Message) -> str:
        folder, name = os.path.split(path := str(arguments["source"]["path"]))
        is_cell = folder == self._cell_folder
        return os.path.join(compiler.get_tmp_directory(), name) if is_cell else path

    def _for_host(self, body: Message) -> Message:
        listed = (*body.get("breakpoints", ()), *body.get("stackFrames", ()))
        for item in (body, body.get("breakpoint", {}), *listed):
            folder, name = os.path.split((item.get("source") or {}).get("path") or "")
            if folder == compiler.get_tmp_directory():
                item["source"] = {"path": os.path.join(self._cell_folder, name)}
        return body

    async def _on_attach(self, arguments: Message) -> Message:
        db, self._cell_folder = self._db, arguments.pop("cellFolder")
        with self._guard.kernel_work():
            # JupyterLab takes the main thread's number to be 1.
            self._ids.initialize_ids_translation()
            self._is_attached = True
            # Else it would replace `sys.stdout` during an evaluation.
            response = await self._ask("attach", arguments | {"isOutputRedirected": True})
            await self._ask("configurationDone", {})
            sys.breakpointhook = self._stop_here
            if not self._pydevd.PYDEVD_USE_SYS_MONITORING:
                threading.settrace(db.trace_dispatch)
            db.enable_tracing(db.trace_dispatch, apply_to_all_threads=True)
            db.disable_tracing()  # in this thread
        return response

    async def _on_disconnect(self, arguments: Message) -> Message:
        with self._guard.kernel_work():
            self._let_go()
        return {"success": True}

    async def _on_setbreakpoints(self, arguments: Message) -> Message:
        if (code := arguments.pop("code", None)) is not None:
            path = Path(self._own_path(arguments))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code, "utf-8", "replace")
        return await self._ask("setBreakpoints", arguments)

    async def _on_evaluate(self, arguments: Message) -> Message:
        with self._guard.cell(beside=True):
            return await self._ask("evaluate", arguments)

    async def _on_source(self, arguments: Message) -> Message:
        path = self._own_path(arguments)
        if lines := _cell_lines(path):
            return _success(content="".join(lines))
        if not os.path.isfile(path):
            return await self._ask("source", {"sourceReference": 0} | arguments)
        with tokenize.open(path) as file:
            return _success(content=file.read(arguments["limit"]))

    async def _on_modules(self, arguments: Message) -> Message:
        found: list[Message] = []
        for name, module in sys.modules.copy().items():
            # Reading a lazy module's attributes would load it.
            names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
            path = names.get("__file__")
            if isinstance(name, str) and isinstance(path, str) and path.endswith(".py"):
                found.append({"id": len(found), "name": name, "path": path})
        return _success(modules=found, totalModules=len(found))

    async def _on_inspectvariables(self, arguments: Message) -> Message:
        self._explorer = self._jupyter.VariableExplorer()
        self._explorer.track()
        return await self._on_variables({"variablesReference": None})

    async def _on_variables(self, arguments: Message) -> Message:
        reference = arguments["variablesReference"]
        # pydevd's own references are small numbers, and the explorer's are addresses.
        if self._explorer and (reference is None or reference >= 2**20):
            with self._guard.cell(beside=True):
                response = _success(variables=self._explorer.get_children_variables(reference))
        else:
            response = await self._ask("variables", arguments)
        body, is_shown = response.get("body", {}), self._jupyter.Debugger.accept_variable
        body["variables"] = [v for v in body.get("variables", ()) if is_shown(None, v["name"])]
        return response

    async def _on_richinspectvariables(self, arguments: Message) -> Message:
        name = arguments["variableName"]
        if not name.isidentifier():  # It is a group, such as "special variables".
            return _success(data={}, metadata={})
        value = self._variable(name, arguments.get("frameId"))
        with self._guard.cell(beside=True):
            data, metadata = self._shell.display_formatter.format(value)
        return _success(data=data, metadata={k: v for k, v in metadata.items() if k in data})

    async def _on_copytoglobals(self, arguments: Message) -> Message:
        source, target = arguments["srcVariableName"], arguments["dstVariableName"]
        if not (source.isidentifier() and target.isidentifier()):
            raise ValueError("dstVariableName and srcVariableName must be valid identifiers")
        self._shell.user_global_ns[target] = self._variable(source, arguments["srcFrameId"])
        return _success()

    def _variable(self, name: str, frame_id: int | None) -> object:
        frames = self._db.suspended_frames_manager
        address = self._ids._dap_id_to_obj_id.get(frame_id)
        thread = frames.get_thread_id_for_variable_reference(address)
        frame = thread and frames.find_frame(thread, address)
        for names in (frame.f_locals, frame.f_globals) if frame else (self._shell.user_ns,):
            if name in names:
                return names[name]
        raise NameError(f"name {name!r} is not defined")


def _load() -> tuple[Any, Any]:
    """Return pydevd, and ipykernel's module, which was first imported without it."""
    added = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        debug_expressions.install(importlib.import_module("debugpy.server.api").debugpy.__file__)
    finally:
        for name in added:
            os.environ.pop(name, None)
    return sys.modules["pydevd"], importlib.reload(sys.modules["ipykernel.debugger"])


def _cell_lines(path: str) -> list[str]:
    is_cell = os.path.dirname(path) == compiler.get_tmp_directory()
    return linecache.getlines(path) if is_cell else []


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


def _success(**body: object) -> Message:
    return {"success": True, "body": body}
