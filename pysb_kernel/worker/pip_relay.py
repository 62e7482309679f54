"""Carries an install from `pip_command`, which is a child process, to the host. It decides nothing.

It listens only during a cell that may start pip, so other cells have no thread or socket of its.
"""

import importlib
import json
import os
import re
import shlex
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from pysb_kernel.worker import package_layer

_MAY_START_PIP = re.compile(r"pip\b|install|download|(?:^|=)\s*!|%(?:%\w*sh|%script|run|sx)", re.M)
_NO_CONDA = (
    "%{0} cannot change the environment, which is read-only in the sandbox. Use %pip install, "
    "which lasts for this project, or run {0} in a terminal and restart the kernel."
)
_CONDA_QUERIES = ("list", "info", "search", "--version", "--help", "-h")
_JOIN_SECONDS = 1.0


@contextmanager
def socket_address() -> Iterator[str]:
    """By way of a descriptor, since the private tmp's path may be too long for a socket."""
    folder = os.open(package_layer.own_prefix(), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/relay"
    finally:
        os.close(folder)


class PipRelay:
    def __init__(self, shell: Any, kernel_work: Callable[[], AbstractContextManager[None]]) -> None:
        self._shell, self._kernel_work = shell, kernel_work
        self._listening: tuple[socket.socket, threading.Thread] | None = None
        self._depth = 0  # A cell can run others.
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("pre_execute", self._enter)
        shell.events.register("post_execute", self._leave)
        for tool in ("pip", "uv"):
            shell.register_magic_function(self._magic(tool), "line", tool)
        for tool in ("conda", "mamba", "micromamba"):
            shell.register_magic_function(self._conda_magic(tool), "line", tool)

    def _magic(self, tool: str) -> Callable[[str], None]:
        def magic(line: str) -> None:
            """Run pip or uv. What you allow it to install is kept for this project."""
            self._start()
            self._shell.system(f"{shlex.join(package_layer.COMMAND)} {tool} {line}")
            importlib.invalidate_caches()
            print("Note: you may need to restart the kernel to use updated packages.")

        return magic

    def _conda_magic(self, tool: str) -> Callable[[str], None]:
        def magic(line: str) -> None:
            """The sandbox cannot change a conda environment. Use %pip install."""
            from IPython.core.error import UsageError
            from IPython.core.magics.packaging import PackagingMagics

            if line.partition(" ")[0] not in _CONDA_QUERIES:
                raise UsageError(_NO_CONDA.format(tool))
            getattr(PackagingMagics(self._shell), tool)(line)

        return magic

    def _before_cell(self, cell: Any) -> None:
        package_layer.notice_first_install()
        if _MAY_START_PIP.search(cell.raw_cell):
            self._start()

    def _start(self) -> None:
        if self._listening or self._shell.kernel.outbox.channel is None:
            return
        # A cell may have filled or emptied its tmp. Then pip says that its work is not kept.
        with self._kernel_work(), suppress(OSError, KeyError, RuntimeError):
            _write_commands()
            listener = socket.socket(socket.AF_UNIX)
            with socket_address() as address:
                with suppress(FileNotFoundError):
                    os.unlink(address)
                listener.bind(address)
            listener.listen()
            thread = threading.Thread(target=partial(self._serve, listener), daemon=True)
            thread.start()
            self._listening = listener, thread

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth = max(self._depth - 1, 0)  # An empty cell ends without having begun.
        if self._listening and not self._depth:
            (listener, thread), self._listening = self._listening, None
            with self._kernel_work(), suppress(OSError), listener:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join(_JOIN_SECONDS)

    def _serve(self, listener: socket.socket) -> None:
        with self._kernel_work(), suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, connection.makefile("rb") as lines, suppress(ValueError):
                    self._relay(json.loads(lines.readline()), connection)

    def _relay(self, order: dict[str, Any], connection: socket.socket) -> None:
        outbox = self._shell.kernel.outbox
        outbox.drain()
        question = {"op": "packages", "tool": order["tool"], "words": order["words"]}
        while answer := outbox.channel.ask(question).message["value"]:
            if is_last := answer.keys() != {"text"}:
                importlib.invalidate_caches()
            with suppress(OSError):  # As after `| head`. The install goes on.
                connection.sendall(json.dumps(answer).encode() + b"\n")
            if is_last:
                return
            question["words"] = []


def _write_commands() -> None:
    """They come first on PATH, so `!pip` and `!uv pip` are ours whichever Python has those."""
    folder = f"{package_layer.own_prefix()}/commands"
    if os.path.isdir(folder):
        return
    tools = {"pip": "pip", "pip3": "pip"} | ({"uv": "uv"} if shutil.which("uv") else {})
    os.mkdir(folder)
    for name, tool in tools.items():
        with open(f"{folder}/{name}", "w", opener=partial(os.open, mode=0o755)) as script:
            script.write(f'#!/bin/sh\nexec {shlex.join(package_layer.COMMAND)} {tool} "$@"\n')
