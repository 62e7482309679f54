"""Runs one cell in the shell, under the language layer, and builds its reply."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from ipykernel.compiler import get_file_name
from IPython.core.async_helpers import _asyncio_runner, _pseudo_sync_runner

from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import signals, tracebacks
from pysb_kernel.worker.forking import cell_threads
from pysb_kernel.worker.kernel import WorkerKernel
from pysb_kernel.worker.shell_guard import ShellGuard


@dataclass
class Outcome:
    value: object = None
    error: BaseException | None = None


class CellRunner:
    def __init__(
        self,
        kernel: WorkerKernel,
        guard: ShellGuard,
        context: Context | None,
        started: Callable[[], None],
    ) -> None:
        """A subshell's runner has no `context` of its own."""
        self.is_awaiting = False  # The cell is a task, so its loop may have time for more.
        self._beside = context is None
        self._context = context
        self._kernel: Any = kernel
        self._shell: Any = kernel.shell
        self._guard = guard
        self._started = started
        self._source: str | None = None

    def running_line(self) -> int | None:
        """The line of the current cell at which some thread stands, the main thread first."""
        if self._source is None:
            return None
        filename = get_file_name(self._source)
        stacks = sys._current_frames()
        for frame in (stacks.get(threading.main_thread().ident or 0), *stacks.values()):
            while frame is not None:
                if frame.f_code.co_filename == filename:
                    return frame.f_lineno
                frame = frame.f_back
        return None

    async def run(self, request: Message, call: Callable[[], object] | None) -> tuple[Message, Any]:
        """Return the reply's content and the cell's value. `call` follows the source."""
        shell = self._shell
        self._align_history(request["count"])
        shell._last_traceback = None
        shell._last_traceback_during_displayhook = False
        self._source = request["source"]
        threads_before = set(cell_threads())
        with (
            self._kernel.forwarding_input(request["allow_stdin"]),
            self._guard.cell(request["inputs"], beside=self._beside) as meter,
        ):
            outcome = Outcome()
            if request["source"] or not call:
                outcome = await self._run_source(request)
            if call and outcome.error is None:
                outcome = await self._call(call)
        if meter.spent is not None and outcome.error is None:
            outcome.error = meter.spent
        content = self._reply(outcome, request)
        content["iterations"] = meter.iterations
        content["left_threads"] = not threads_before.issuperset(cell_threads())
        return content, outcome.value

    def rehearse(self) -> None:
        """Go through the motions of a cell, with no effect but on which pages have been written."""
        shell = self._shell
        with self._guard.kernel_work(), suppress(Exception):
            value = eval(shell.compile(shell.transform_cell("1 + 1"), "<rehearsal>", "eval"), {})
            self._kernel.session.msg("execute_result", shell.display_formatter.format(value)[0])

    def _align_history(self, count: int) -> None:
        """The host numbers the cells, some of which ran in other workers."""
        self._shell.execution_count = count
        history = self._shell.history_manager
        for inputs in (history.input_hist_parsed, history.input_hist_raw):
            inputs.extend([""] * (count - len(inputs)))

    async def _call(self, call: Callable[[], object]) -> Outcome:
        try:
            with signals.raising(self._guard.expire):
                self._started()
                value = call()
            if asyncio.iscoroutine(value):
                task = asyncio.create_task(value, context=self._context)
                with signals.cancelling(task, self._guard.expire):
                    value = await task
            return Outcome(value)
        except BaseException as error:
            traceback = error.__traceback__ = tracebacks.past_our_frames(error.__traceback__)
            self._shell.showtraceback((type(error), error, traceback), tb_offset=0)
            return Outcome(error=error)

    async def _run_source(self, request: Message) -> Outcome:
        # `run_cell` would transform twice, and copy all output into the history.
        shell, silent, body = self._shell, request["silent"], request["body"]
        code, failure = self._transform(request["source"] if body is None else body)
        # Blank lines in place of the %%sandbox line keep the editor's line numbers.
        code = "\n" * request["skipped_lines"] + code
        cell = shell.run_cell_async(
            request["source"],
            store_history=request["store_history"],
            silent=silent,
            transformed_cell=code,
            preprocessing_exc_tuple=failure,
            cell_id=request["cell_id"],
        )
        result = None
        try:
            result = await self._drive(cell, awaits=failure is None and self._awaits(code))
            return Outcome(result.result, result.error_before_exec or result.error_in_exec)
        except BaseException as error:
            shell.showtraceback(exception_only=True)
            return Outcome(error=error)
        finally:
            self.is_awaiting = False
            cell.close()
            self._finish_cell(result, silent)

    def _transform(self, body: str) -> tuple[str, Any]:
        try:
            return self._shell.transform_cell(body), None
        except Exception:
            return body, sys.exc_info()

    def _awaits(self, code: str) -> bool:
        if "await" not in code and "async" not in code:
            return False
        with self._guard.kernel_work():
            return bool(self._shell.should_run_async(code, transformed_cell=code))

    async def _drive(self, cell: Coroutine[Any, Any, Any], *, awaits: bool) -> Any:
        runner = self._shell.loop_runner if awaits else _pseudo_sync_runner
        if runner is _asyncio_runner:
            task = asyncio.create_task(cell, context=self._context)
            with signals.cancelling(task, self._guard.expire):
                self.is_awaiting = True
                self._started()
                return await task
        with signals.raising(self._guard.expire):
            self._started()
            return runner(cell)

    def _finish_cell(self, result: object, silent: bool) -> None:
        """Run the shell's end-of-cell events, which draw figures and so may need interrupting."""
        try:
            with signals.raising(self._guard.expire):
                self._shell.events.trigger("post_execute")
                if not silent:
                    self._shell.events.trigger("post_run_cell", result)
        except BaseException:
            self._shell.showtraceback(exception_only=True)

    def _reply(self, outcome: Outcome, request: Message) -> Message:
        shell = self._shell
        content: Message = {"status": "ok", "user_expressions": {}}
        if outcome.error is not None or shell._last_traceback_during_displayhook:
            error = outcome.error or getattr(sys, "last_value", None)
            content["status"] = "error"
            content["ename"] = type(error).__name__
            content["evalue"] = describe(error)
            content["bases"] = [
                c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins"
            ]
            content["traceback"] = shell._last_traceback or []
        elif expressions := request["user_expressions"]:
            with (
                self._guard.introspecting(beside=self._beside),
                signals.raising(self._guard.expire),
            ):
                content["user_expressions"] = shell.user_expressions(expressions)
        content["payload"] = shell.payload_manager.read_payload()
        shell.payload_manager.clear_payload()
        content["next_count"] = shell.execution_count
        return content


def describe(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"
