"""The host's handle on a worker in a virtual machine."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pysb_kernel.broker.folders import PrivateFolders, lasting_cache
from pysb_kernel.broker.usage import SharedUsage
from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.session.confinement.interface import Confinement, Ends, Launch
from pysb_kernel.vm import protocol
from pysb_kernel.wire.file_state import WORK_FOLDER
from pysb_providers.links import real_path
from pysb_providers.linux import libc

if TYPE_CHECKING:
    from pysb_kernel.session.confinement.client import OnBreach, OnExit, OnRefusal
    from pysb_providers.provider import Provider

#: A guest that takes longer over a request is killed.
PATIENCE_SECONDS = 30

_CLEAN_UP_SECONDS = 10
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME")
_USER_SITE_VARIABLES = ("PYTHONUSERBASE", "PYTHONNOUSERSITE")


class VmConfinement(Confinement):
    has_devices = False
    names_programs = False
    slowness = 15  # under emulation
    boot_seconds = None  # The first start takes minutes, and shows its progress.

    def __init__(self, launch: Launch, provider: Provider) -> None:
        self.provider = provider.name
        self._cell = 0
        self._stream_numbers = count(protocol.FIRST_HOST_STREAM, 2)
        self._streams: WeakKeyDictionary[socket.socket, int] = WeakKeyDictionary()
        super().__init__(launch)

    def _start(self, launch: Launch, ends: Ends) -> None:
        self._scratch = PrivateFolders.create(None)
        ends.on_failure(self._scratch.remove)
        self._progress = ends.pair("progress", socket.SOCK_SEQPACKET)
        ends.give("host", libc.pidfd_open(os.getpid()))
        self._board = SharedUsage(ends.give("board", libc.memfd_create("usage")))
        ends.on_failure(self._board.close)
        self._supervisor = _spawn_supervisor(launch, self._scratch, ends.given)

    async def attach(self, on_refusal: OnRefusal, on_breach: OnBreach, on_exit: OnExit) -> None:
        import asyncio

        from pysb_kernel.session.confinement.client import BrokerClient

        self._client = BrokerClient(self._control, on_refusal, on_breach, on_exit)
        loop = asyncio.get_running_loop()
        with self._progress as progress:
            loop.add_reader(progress, self._show_progress, lambda: loop.remove_reader(progress))
            try:
                started: Any = await self._client.ready
            finally:
                loop.remove_reader(progress)
        self.pid, self.home, self.tmp = started["pid"], Path(started["home"]), Path(started["tmp"])

    @property
    def work_folder(self) -> Path:
        """The guest's other private folders are in its memory, where the journal cannot reach."""
        return Path(protocol.GUEST_CACHE, WORK_FOLDER)

    def _show_progress(self, stop: Callable[[], object]) -> None:
        if not (step := self._progress.recv(2**16).decode()):
            stop()
        elif self.on_progress:
            self.on_progress(step)
        else:
            print(step, file=sys.stderr, flush=True)

    async def open_channel(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        stream = self._streams[ours] = next(self._stream_numbers)
        with ExitStack() as on_failure, theirs:
            on_failure.enter_context(ours)
            with suppress(OSError):  # Then the supervisor has gone, and asking says so.
                socket.send_fds(self._door, [b"."], [theirs.fileno()])
            await self.ask("open_channel", stream=stream)
            on_failure.pop_all()
        return ours

    async def claim(self, channel: socket.socket) -> int:
        return int(await self.ask("claim", stream=self._streams.pop(channel)) or 0)

    async def finish_signalling(self) -> None:
        """The guest's agent holds the worker's channel back by itself."""

    def begin_cell(self) -> None:
        if self._client and self.pid:
            self._cell += 1
            self._client.tell("begin_cell", cell=self._cell)

    def usage(self) -> tuple[float, int]:
        return (0.0, 0) if self._killed else self._board.sample(self._cell)

    async def close(self) -> None:
        await self._close(self._door, _CLEAN_UP_SECONDS)  # The supervisor never writes to it.

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        self._hang_up()
        try:
            self._supervisor.wait(_CLEAN_UP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._supervisor.pid, signal.SIGKILL)
            self._supervisor.wait()
        self._scratch.remove()
        for end in (self._control, self._door, self.network, self._board):
            end.close()
        if not self._client:
            self._progress.close()

    def _hang_up(self) -> None:
        if self._client:
            self._client.close()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)


def _spawn_supervisor(
    launch: Launch, scratch: PrivateFolders, fds: dict[str, int]
) -> subprocess.Popen[bytes]:
    folder = real_path(launch.folder)
    settings = {
        "folder": folder,
        "argv": [str(word) for word in launch.argv],
        "environ": dict(launch.environ),
        "rules": compile_rules(launch.profile, launch.protected),
        "options": dict(launch.options),
        "cache": (launch.keeps_cache and not launch.private and lasting_cache(folder))
        or launch.cache
        or scratch.home,
        "packages": launch.packages or scratch.tmp,
        "scratch": scratch.root,
        "private": launch.private,
        "search_paths": {name: launch.search_paths.get(name, "") for name in protocol.SEARCH_PATHS},
        "patience": PATIENCE_SECONDS,
        "fds": fds,
    }
    with open(libc.memfd_create("settings"), "w+b", buffering=0) as file:
        file.write(json.dumps(settings).encode())
        file.seek(0)
        module = "pysb_kernel.vm.supervisor.main"
        return subprocess.Popen(
            [sys.executable, "-P", "-Xutf8", "-m", module, str(file.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[file.fileno(), *fds.values()],
            cwd="/",
            env=_supervisor_environ(),
            start_new_session=True,
        )


def _supervisor_environ() -> dict[str, str]:
    inherited = (*_INHERITED_VARIABLES, *_USER_SITE_VARIABLES)
    environ = {name: os.environ[name] for name in inherited if name in os.environ}
    # A relative entry would mean another folder there.
    if roots := list(filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        environ["PYTHONPATH"] = os.pathsep.join(roots)
    return environ
