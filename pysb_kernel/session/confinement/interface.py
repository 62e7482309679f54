"""What the host sees of a confined worker, on this machine or in a virtual one."""

from __future__ import annotations

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.wire.file_state import WORK_FOLDER
from pysb_providers.errors import ProviderError

if TYPE_CHECKING:
    from pathlib import Path

    from pysb_kernel.policy.profile import Profile
    from pysb_kernel.policy.protected import Protected
    from pysb_kernel.session.confinement.client import BrokerClient, OnBreach, OnExit, OnRefusal
    from pysb_kernel.session.confinement.fork_server import ForkServer

_CLOCK_TICK_NS = 20_000_000


class Launch(NamedTuple):
    provider: str
    folder: Path
    argv: Sequence[str]
    environ: Mapping[str, str]
    profile: Profile
    protected: Protected
    #: Whether closed paths are hidden.
    private: bool = False
    #: Whether `~/.cache` lasts for the next worker in this folder.
    keeps_cache: bool = True
    options: Mapping[str, str] = MappingProxyType({})
    #: A warm process to fork, if it fits this launch.
    fork_server: ForkServer | None = None
    #: The person's `home`, unless the worker is private, and their `passwd` and `group` lines.
    user: Mapping[str, str] = MappingProxyType({})
    #: The host's PYTHONPATH and LD_LIBRARY_PATH, whose modules and libraries are in the floor.
    search_paths: Mapping[str, str] = os.environ
    #: The folder that serves the project's package layer. It is in the floor.
    packages: str | None = None
    #: A folder of the host's to be `~/.cache`, even in a private worker.
    cache: str | None = None


class Ends(ExitStack):
    """Descriptors for a new process. Its own are closed at the exit; ours too, on a failure."""

    def __init__(self) -> None:
        super().__init__()
        self.given: dict[str, int] = {}

    def give(self, name: str, descriptor: int) -> int:
        self.callback(os.close, descriptor)
        return self.given.setdefault(name, descriptor)

    def on_failure(self, undo: Callable[[], object]) -> None:
        def at_exit(failure: object, *_: object) -> None:
            if failure:
                undo()

        self.push(at_exit)

    def pair(self, name: str, kind: int = socket.SOCK_STREAM) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
        self.give(name, theirs.detach())
        self.on_failure(ours.close)
        return ours

    def pipe(self, name: str) -> int:
        ours, theirs = os.pipe()
        self.give(name, theirs)
        self.on_failure(lambda: os.close(ours))
        return ours


class Confinement(ABC):
    """A worker and all that it starts. Once the broker has died, requests raise ProviderError."""

    #: Where there is a choice, it is "auto" until `attach`.
    provider: str
    #: As the worker sees them, and known after `attach`.
    home: Path
    tmp: Path
    pid = 0
    #: How many times longer than usual the worker may take, and how long it may take to start.
    slowness = 1
    boot_seconds: float | None = 60
    #: Told of each step of a long start.
    on_progress: Callable[[str], None] | None = None
    _client: BrokerClient | None = None
    _killed = False
    #: Whether a `devices` rule can reach the host's devices.
    has_devices = True
    #: Whether the host may believe the broker on which program connects.
    names_programs = True

    def __init__(self, launch: Launch) -> None:
        """Start the processes, and return at once."""
        self._user, self._protected = dict(launch.user), launch.protected
        self._viewed: object = None
        try:
            with Ends() as ends:
                #: The other ends of the worker's descriptors 1, 2 and 3. `kill` leaves them open.
                self.stdout, self.stderr = ends.pipe("stdout"), ends.pipe("stderr")
                self.channel = ends.pair("channel")
                #: The gateway's line to the broker.
                self.network = ends.pair("network")
                self._control, self._door = ends.pair("control"), ends.pair("door")
                self._start(launch, ends)
        except (OSError, ValueError) as error:
            raise ProviderError(f"The worker cannot be started: {error}") from error

    @abstractmethod
    def _start(self, launch: Launch, ends: Ends) -> None: ...

    @abstractmethod
    async def attach(self, on_refusal: OnRefusal, on_breach: OnBreach, on_exit: OnExit) -> None:
        """Join the running loop. Until then, refused calls wait."""

    async def set_profile(
        self, profile: Profile, *, revoke: bool = False, protected: Protected | None = None
    ) -> None:
        """With `revoke`, a process loses the files it could not open now at its next syscall."""
        self._protected = protected or self._protected
        await self.ask("set_rules", rules=compile_rules(profile, self._protected), revoke=revoke)

    @property
    def work_folder(self) -> Path:
        """Where a private worker's cells may start. Undo covers no other private folder."""
        return self.home / WORK_FOLDER

    def take_news_of_files(self) -> bool:
        """Whether the broker has recorded a change since this was last asked, or has ended."""
        return self._client is not None and self._client.take_news_of_files()

    async def update_view(self, *, whole: bool = False) -> bool:
        """Before a cell: show the files that were made or replaced since. Was there a change?

        With `whole`, nothing is hidden, so that code which looks before it opens can be learned.
        """
        wanted = (whole, {folder: _last_change(folder) for folder in self._watched()})
        if changed := wanted != self._viewed:
            await self.ask("update_view", whole=whole, user=self._user)
            self._viewed = wanted
        return changed

    def _watched(self) -> Collection[str]:
        """The folders whose names the worker sees by a link or a mount, which can fall behind."""
        return [self._user["home"]] if "home" in self._user else []

    @abstractmethod
    async def open_channel(self) -> socket.socket:
        """Make a socket pair, and send its other end to the worker's descriptor 4."""

    @abstractmethod
    async def claim(self, channel: socket.socket) -> int:
        """Take one byte from the channel, and track the process that wrote it."""

    async def park(self, pids: Sequence[int] | None = None, *, spare: Sequence[int] = ()) -> int:
        """Stop those processes, or all but `spare`, and put them out of the others' reach."""
        chosen = None if pids is None else list(pids)
        # A guest is not trusted to answer with a number.
        return int(await self.ask("park", pids=chosen, spare=list(spare)) or 0)

    async def unpark(self, token: int) -> None:
        await self.ask("unpark", token=token)

    async def discard(self, token: int) -> None:
        await self.ask("discard", token=token)

    async def kill_running(self) -> None:
        """Kill every process that is not parked."""
        await self.ask("kill_running")

    async def kill_started(self) -> None:
        """Kill the running, untracked processes that began since `begin_cell`."""
        await self.ask("kill_started")

    def send_signal(self, signum: int, pid: int | None = None) -> None:
        """Without `pid`, signal the process groups of the running tracked processes."""
        if self._client and self.pid:
            self._client.tell("signal", signum=int(signum), pid=pid)

    @abstractmethod
    async def finish_signalling(self) -> None:
        """After this, nothing written to the worker can overtake an earlier `send_signal`."""

    @abstractmethod
    def begin_cell(self) -> None: ...

    @abstractmethod
    def usage(self) -> tuple[float, int]:
        """CPU seconds and peak bytes of memory since `begin_cell`."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """End every process and remove the private folders. It may be called at any time."""

    @abstractmethod
    def _hang_up(self) -> None:
        """Tell the other side to end every process."""

    async def _close(self, ending: socket.socket, patience: float) -> None:
        """Hang up, let the loop run until the other side has closed `ending`, and tidy up."""
        from pysb_kernel.session.confinement.client import readable

        try:
            if not self._killed:
                self._hang_up()
                with ending.dup() as watched:  # `kill` may close the original meanwhile.
                    await readable(watched.fileno(), timeout=patience)
        finally:
            self.kill()

    async def ask(self, operation: str, **arguments: object) -> Any:
        if not self._client:
            raise RuntimeError("attach() must come first")
        return await self._client.ask(operation, **arguments)


def _last_change(folder: str) -> int | None:
    try:
        changed, now = os.stat(folder).st_ctime_ns, time.time_ns()
    except OSError:
        return None
    # A second change within one tick of the file system's clock would leave the same time.
    return now if abs(now - changed) < _CLOCK_TICK_NS else changed
