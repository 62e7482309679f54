"""What the host's handles on a worker have in common: the requests that they only pass on."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import socket

    from pysb_kernel.session.confinement.client import BrokerClient
    from pysb_kernel.session.confinement.interface import Launch

_CLOCK_TICK_NS = 20_000_000


class Handle(ABC):
    """The part of `Confinement` that is the same on this machine and in a virtual one."""

    pid = 0
    _client: BrokerClient | None = None
    _killed = False

    def __init__(self, launch: Launch) -> None:
        self._user = dict(launch.user)
        self._viewed: object = None

    async def update_view(self, *, whole: bool = False) -> bool:
        wanted = (whole, self._mounted(), _last_change(self._user.get("home", "")))
        if changed := wanted != self._viewed:
            await self._ask("update_view", whole=whole, user=self._user)
            self._viewed = wanted
        return changed

    def _mounted(self) -> object:
        """The files that the worker sees by a mount, which does not follow a replacement."""
        return None

    async def park(self, pids: Sequence[int] | None = None, *, spare: Sequence[int] = ()) -> int:
        chosen = None if pids is None else list(pids)
        # A guest is not trusted to answer with a number.
        return int(await self._ask("park", pids=chosen, spare=list(spare)) or 0)

    async def unpark(self, token: int) -> None:
        await self._ask("unpark", token=token)

    async def discard(self, token: int) -> None:
        await self._ask("discard", token=token)

    async def kill_running(self) -> None:
        await self._ask("kill_running")

    async def kill_started(self) -> None:
        await self._ask("kill_started")

    def send_signal(self, signum: int, pid: int | None = None) -> None:
        if self._client and self.pid:
            self._client.tell("signal", signum=int(signum), pid=pid)

    @abstractmethod
    def kill(self) -> None: ...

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

    async def _ask(self, operation: str, **arguments: object) -> Any:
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
