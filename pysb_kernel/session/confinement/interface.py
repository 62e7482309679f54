"""What the host sees of a confined worker. `start` imports little and returns at once."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pysb_providers.errors import ProviderError
from pysb_providers.provider import find_providers

if TYPE_CHECKING:
    import socket
    from pathlib import Path

    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.profile import Profile
    from pysb_kernel.policy.protected import Protected
    from pysb_kernel.session.confinement.fork_server import ForkServer

__all__ = ["Confinement", "Launch", "OnBreach", "OnExit", "OnRefusal", "ProviderError", "start"]

#: (refusal, may it be allowed?) -> allow it now? Its syscall waits for the answer.
OnRefusal = Callable[["Refusal", bool], Awaitable[bool]]
#: (the limit's key, a sentence). The running processes are frozen until `kill_running`.
OnBreach = Callable[[str, str], None]
#: (pid, status as `Popen.returncode` has it). Pid 0: the broker died, and all is killed.
OnExit = Callable[[int, int], None]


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


class Confinement(Protocol):
    """A worker and all that it starts. Once the broker has died, requests raise ProviderError."""

    #: Where there is a choice, it is "auto" until `attach`.
    provider: str
    #: As the worker sees them.
    home: Path
    tmp: Path
    #: The other ends of the worker's descriptors 3, 1 and 2. `kill` closes none of the three.
    channel: socket.socket
    stdout: int
    stderr: int
    #: The gateway's line to the broker.
    network: socket.socket
    #: The first worker. Known after `attach`.
    pid: int

    async def attach(self, on_refusal: OnRefusal, on_breach: OnBreach, on_exit: OnExit) -> None:
        """Join the running loop. Until then, refused calls wait."""

    async def set_profile(
        self, profile: Profile, *, revoke: bool = False, protected: Protected | None = None
    ) -> None:
        """With `revoke`, a process loses the files it could not open now at its next syscall."""

    async def update_view(self, *, whole: bool = False) -> bool:
        """Before a cell: show the files that were made or replaced since. Was there a change?

        With `whole`, nothing is hidden, so that code which looks before it opens can be learned.
        """

    async def open_channel(self) -> socket.socket:
        """Make a socket pair, and send its other end to the worker's descriptor 4."""

    async def claim(self, channel: socket.socket) -> int:
        """Take one byte from the channel, and track the process that wrote it."""

    async def park(self, pids: Sequence[int] | None = None, *, spare: Sequence[int] = ()) -> int:
        """Stop those processes, or all but `spare`, and put them out of the others' reach."""

    async def unpark(self, token: int) -> None: ...

    async def discard(self, token: int) -> None: ...

    async def kill_running(self) -> None:
        """Kill every process that is not parked."""

    async def kill_started(self) -> None:
        """Kill the running, untracked processes that began since `begin_cell`."""

    def send_signal(self, signum: int, pid: int | None = None) -> None:
        """Without `pid`, signal the process groups of the running tracked processes."""

    async def finish_signalling(self) -> None:
        """After this, nothing written to the worker can overtake an earlier `send_signal`."""

    def begin_cell(self) -> None: ...

    def usage(self) -> tuple[float, int]:
        """CPU seconds and peak bytes of memory since `begin_cell`."""

    async def close(self) -> None: ...

    def kill(self) -> None:
        """End every process and remove the private folders. It may be called at any time."""


def start(launch: Launch) -> Confinement:
    if launch.provider == "qemu" and sys.platform == "linux":
        from pysb_kernel.vm.handle import VmConfinement

        return VmConfinement(launch)
    providers = find_providers(launch.provider, launch.options)
    from pysb_kernel.session.confinement.local import LocalConfinement

    return LocalConfinement(launch, *providers)
