"""ipykernel's own kernel object and shell, with the host's channel in place of its sockets."""

import functools
import logging
import os
import pdb
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipykernel import compiler
from ipykernel.ipkernel import IPythonKernel
from IPython.core import debugger
from IPython.core.error import StdinNotImplementedError, UsageError
from traitlets.config import Config

from pysb_kernel.worker.outbox import Outbox, OutboxSession
from pysb_kernel.worker.streams import OutStream

_WINDOWLESS_LOOPS = (None, "inline", "asyncio", "ipympl", "widget", "notebook", "nbagg")


class WorkerKernel(IPythonKernel):
    """What `get_ipython().kernel` is. Only the `do_*` methods and the comms are used."""

    outbox: Outbox
    may_exit = True  # Else `exit()` ends only the cell.
    _forwarding = 0
    _forwarding_lock = threading.Lock()

    def set_thread_parent(self, parent: dict[str, Any]) -> None:
        """As `set_parent`, but the output of other threads stays with the running cell."""
        shell: Any = self.shell
        self._shell_parent.set(parent)
        shell.set_thread_parent(parent)

    @contextmanager
    def forwarding_input(self, allow_stdin: bool) -> Iterator[None]:
        """Cells in subshells overlap, so the last to end puts `input` back."""
        kernel: Any = self
        with self._forwarding_lock:
            if not self._forwarding:
                kernel._forward_input(allow_stdin)
            self._allow_stdin |= allow_stdin
            self._forwarding += 1
        try:
            yield
        finally:
            with self._forwarding_lock:
                self._forwarding -= 1
                if not self._forwarding:
                    kernel._restore_input()

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        if self.outbox.channel is None:
            raise EOFError("a child process cannot ask for input")
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            question = {"op": "input", "prompt": prompt, "password": password}
            value: str | None = self.outbox.channel.ask(question).message["value"]
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted by user") from None
        if value is None:
            raise StdinNotImplementedError("input was asked for, but no front end can answer.")
        if value == "\x04":
            raise EOFError
        return value


def make_kernel(outbox: Outbox) -> WorkerKernel:
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    # It has the pid in it. A cell's file name must last, for the breakpoints in a forked copy.
    compiler.get_tmp_directory = functools.cache(compiler.get_tmp_directory)
    session = OutboxSession(key=b"")
    session.outbox = outbox
    # History on disk would carry one start's text into the next, and costs a thread.
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    # Keeps a slow optional import from happening; cell code can still import it.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    kernel = WorkerKernel.instance(config=config, session=session, log=_silent_log())
    del sys.modules["debugpy"]
    kernel.outbox = outbox
    _adapt_shell(kernel.shell)
    _use_interruptible_debugger()
    sys.stdout = OutStream("stdout", outbox)
    sys.stderr = OutStream("stderr", outbox)
    return kernel


def _adapt_shell(shell: Any) -> None:
    def enable_gui(gui: str | None = None) -> None:
        if gui not in _WINDOWLESS_LOOPS:
            raise UsageError(f"The sandbox has no display for {gui!r}. Use %matplotlib inline.")
        shell.active_eventloop = gui

    def sandbox(line: str, cell: str) -> None:
        """%%sandbox NAME [in=a,b] [out=c]: run this cell under the named profile."""
        raise UsageError("%%sandbox must be the first line of a cell, and stand there once.")

    def ask_exit(leave: Any = shell.ask_exit) -> None:
        if not shell.kernel.may_exit:
            warnings.filterwarnings("ignore", "To exit: use")  # IPython's advice is this very call.
            raise SystemExit
        leave()

    shell.ask_exit = ask_exit
    shell.enable_gui = enable_gui
    shell.register_magic_function(sandbox, "cell")
    shell.extension_manager.load_extension("storemagic")


def _use_interruptible_debugger() -> None:
    debugger.Pdb = pdb.Pdb = debugger.InterruptiblePdb  # type: ignore[misc,assignment]
    pdb.set_trace = debugger.set_trace


def _silent_log() -> logging.Logger:
    log = logging.getLogger("IPKernelApp")
    log.addHandler(logging.NullHandler())
    log.propagate = False
    return log
