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
from pysb_kernel.session.confinement.handle import Handle
from pysb_kernel.vm import protocol
from pysb_providers.errors import ProviderError
from pysb_providers.linux import libc
from pysb_providers.qemu.hardware import check_usable

if TYPE_CHECKING:
    from pysb_kernel.policy.profile import Profile
    from pysb_kernel.policy.protected import Protected
    from pysb_kernel.session.confinement.interface import Launch, OnBreach, OnExit, OnRefusal

#: A guest that takes longer over a request is killed.
PATIENCE_SECONDS = 30

_CLEAN_UP_SECONDS = 10
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME")
_USER_SITE_VARIABLES = ("PYTHONUSERBASE", "PYTHONNOUSERSITE")


class VmConfinement(Handle):
    """Implements `Confinement`. `home` and `tmp`, like `pid`, are known after `attach`."""

    provider = "qemu"

    def __init__(self, launch: Launch) -> None:
        check_usable(launch.options, os.environ)
        super().__init__(launch)
        #: Told of each step while `attach` waits for the machine to be prepared.
        self.on_progress: Callable[[str], None] | None = None
        self.home = self.tmp = Path(protocol.GUEST_SCRATCH)
        self._cell = 0
        self._stream_numbers = count(protocol.FIRST_HOST_STREAM, 2)
        self._streams: WeakKeyDictionary[socket.socket, int] = WeakKeyDictionary()
        try:
            with ExitStack() as given_away, ExitStack() as on_failure:
                self._start(launch, given_away, on_failure)
                on_failure.pop_all()
        except (OSError, ValueError) as error:
            raise ProviderError(f"The virtual machine cannot be started: {error}") from error

    def _start(self, launch: Launch, given_away: ExitStack, on_failure: ExitStack) -> None:
        fds: dict[str, int] = {}

        def give(name: str, descriptor: int) -> int:
            given_away.callback(os.close, descriptor)
            return fds.setdefault(name, descriptor)

        def pair(name: str, kind: int = socket.SOCK_STREAM) -> socket.socket:
            ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
            give(name, theirs.detach())
            return on_failure.enter_context(ours)

        def pipe(name: str) -> int:
            ours, theirs = os.pipe()
            give(name, theirs)
            on_failure.callback(os.close, ours)
            return ours

        self._scratch = PrivateFolders.create(None)
        on_failure.callback(self._scratch.remove)
        self.stdout, self.stderr, self.channel = pipe("stdout"), pipe("stderr"), pair("channel")
        self.network = pair("network")
        self._progress = pair("progress", socket.SOCK_SEQPACKET)
        self._control, self._door = pair("control"), pair("door")
        give("host", libc.pidfd_open(os.getpid()))
        self._board = SharedUsage(give("board", libc.memfd_create("usage")))
        on_failure.callback(self._board.close)
        self._supervisor = _spawn_supervisor(launch, self._scratch, fds)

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

    def _show_progress(self, stop: Callable[[], object]) -> None:
        if not (step := self._progress.recv(2**16).decode()):
            stop()
        elif self.on_progress:
            self.on_progress(step)
        else:
            print(step, file=sys.stderr, flush=True)

    async def set_profile(
        self, profile: Profile, *, revoke: bool = False, protected: Protected | None = None
    ) -> None:
        hidden = protected and protected.to_json()
        await self._ask("set_profile", profile=profile.to_json(), revoke=revoke, protected=hidden)

    async def open_channel(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        stream = self._streams[ours] = next(self._stream_numbers)
        with ExitStack() as on_failure, theirs:
            on_failure.enter_context(ours)
            with suppress(OSError):  # Then the supervisor has gone, and asking says so.
                socket.send_fds(self._door, [b"."], [theirs.fileno()])
            await self._ask("open_channel", stream=stream)
            on_failure.pop_all()
        return ours

    async def claim(self, channel: socket.socket) -> int:
        return int(await self._ask("claim", stream=self._streams.pop(channel)) or 0)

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
    folder = os.path.realpath(launch.folder)
    settings = {
        "folder": folder,
        "argv": [str(word) for word in launch.argv],
        "environ": dict(launch.environ),
        "profile": launch.profile.to_json(),
        "protected": launch.protected.to_json(),
        "options": dict(launch.options),
        "cache": (launch.keeps_cache and not launch.private and lasting_cache(folder))
        or scratch.home,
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
