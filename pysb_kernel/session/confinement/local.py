"""The host's handle on a worker that shares this machine's kernel."""

from __future__ import annotations

import os
import socket
import struct
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pysb_kernel.broker.folders import PrivateFolders, lasting_cache
from pysb_kernel.broker.usage import UsageMeter
from pysb_kernel.session.confinement.interface import Confinement, Ends, Launch
from pysb_kernel.session.confinement.spawn import spawn_reaper
from pysb_providers.errors import ProviderError
from pysb_providers.linux import libc

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.profile import Profile
    from pysb_kernel.policy.protected import Protected
    from pysb_kernel.session.confinement.client import OnBreach, OnExit, OnRefusal
    from pysb_providers.provider import Provider

_CREDENTIALS = struct.Struct("iII")
_CLEAN_UP_SECONDS = 30


class LocalConfinement(Confinement):
    def __init__(self, launch: Launch, *providers: Provider) -> None:
        self.provider = providers[0].name if len(providers) == 1 else "auto"
        self._providers = providers
        self._hiding = {each.name for each in providers if each.hides and launch.private}
        self._mounted_in = launch.profile.files.by_folder
        super().__init__(launch)

    def _start(self, launch: Launch, ends: Ends) -> None:
        lasts = launch.keeps_cache and not launch.private
        cache = lasting_cache(str(launch.folder)) if lasts else launch.cache
        self._folders = PrivateFolders.create(cache)
        ends.on_failure(self._folders.remove)
        self.home, self.tmp = Path(self._folders.home), Path(self._folders.tmp)
        self._lifeline = ends.pair("lifeline")
        # A forked copy of the host would keep that socket open, so the process is watched too.
        ends.give("host", libc.pidfd_open(os.getpid()))
        self._meter = UsageMeter(ends.give("board", libc.memfd_create("usage")))
        ends.on_failure(self._meter.close)
        self._reaper = spawn_reaper(launch, self._providers, self._folders, cache, ends.given)

    async def attach(self, on_refusal: OnRefusal, on_breach: OnBreach, on_exit: OnExit) -> None:
        from pysb_kernel.session.confinement.client import BrokerClient

        def exited(pid: int, status: int) -> None:
            self._meter.forget(pid)
            on_exit(pid, status)

        async def refused(refusal: Refusal, held: bool) -> bool:
            if (allowed := await on_refusal(refusal, held)) and self.provider in self._hiding:
                self._viewed = None  # The broker shows that file until the next cell.
            return allowed

        self._client = BrokerClient(self._control, refused, on_breach, exited)
        self.pid = await self._client.ready
        self.provider = self._client.provider
        self._meter.watch(self.pid)

    async def set_profile(
        self, profile: Profile, *, revoke: bool = False, protected: Protected | None = None
    ) -> None:
        self._mounted_in = profile.files.by_folder
        if self.provider in self._hiding:
            self._viewed = None
        await super().set_profile(profile, revoke=revoke, protected=protected)

    def _watched(self) -> Collection[str]:
        return self._mounted_in if self.provider in self._hiding else super()._watched()

    async def open_channel(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
        with theirs:
            try:
                self._door.sendmsg([b"."], [rights], socket.MSG_DONTWAIT)
            except OSError as error:
                ours.close()
                raise ProviderError(f"The worker takes no new channel: {error}") from None
        return ours

    async def claim(self, channel: socket.socket) -> int:
        from pysb_kernel.session.confinement.client import readable

        await readable(channel.fileno())
        try:
            # There is room for the credentials only, so descriptors that ride along are dropped.
            byte, extras, _, _ = channel.recvmsg(1, socket.CMSG_LEN(_CREDENTIALS.size))
        except OSError:
            byte, extras = b"", []
        if not byte or not extras:
            raise ProviderError("The forked process ended before it could be claimed.")
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        pid: int = _CREDENTIALS.unpack(extras[0][2])[0]
        await self.ask("track", pid=pid)
        self._meter.watch(pid)
        return pid

    async def finish_signalling(self) -> None:
        await self.ask("signal", signum=0, pid=self.pid)  # The broker obeys in order.

    def begin_cell(self) -> None:
        self._meter.begin_cell()

    def usage(self) -> tuple[float, int]:
        return self._meter.usage()

    async def close(self) -> None:
        # The broker has closed its copy, so the lifeline ends when the reaper does.
        await self._close(self._lifeline, _CLEAN_UP_SECONDS)

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        self._hang_up()
        self._lifeline.settimeout(_CLEAN_UP_SECONDS)
        with suppress(OSError, subprocess.TimeoutExpired):
            self._lifeline.recv(1)
            if not self._reaper or self._reaper.wait(_CLEAN_UP_SECONDS):
                self._folders.remove()  # The reaper may have been killed, and the broker too.
        for end in (self._lifeline, self._control, self._door, self.network):
            end.close()
        self._meter.close()

    def _hang_up(self) -> None:
        if self._client:
            self._client.close()
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
