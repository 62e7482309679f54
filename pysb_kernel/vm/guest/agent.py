"""Runs in the guest: confines the worker there, and does to it what the supervisor asks.

It speaks the broker's own protocol. The host believes none of what it says unchecked.
"""

import asyncio
import gc
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pysb_kernel.broker.folders import lasting_cache
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.session.confinement.client import readable
from pysb_kernel.session.confinement.interface import Launch
from pysb_kernel.session.confinement.local import LocalConfinement
from pysb_kernel.vm import protocol
from pysb_kernel.vm.guest.open_files import flush_open_files
from pysb_kernel.vm.guest.provider import GuestProvider
from pysb_kernel.vm.guest.serial_port import SerialPort
from pysb_kernel.vm.packets import Packets
from pysb_kernel.vm.streams import Streams
from pysb_kernel.wire.frames import Frame, Message
from pysb_providers.errors import ProviderError
from pysb_providers.qemu.guest_init import AGENT_FD

_NO_RULES = Profile("start")
_USAGE_SECONDS = 0.5


class Agent:
    _confinement: LocalConfinement
    _packets: Packets

    def __init__(self) -> None:
        self._streams = Streams(
            SerialPort(AGENT_FD, "r+"), self._receive, lambda _: os._exit(1), max_frame=None
        )
        self._send = self._streams.port.send
        self._tasks: set[asyncio.Task[None]] = set()
        self._holds = count(1)
        self._verdicts: dict[int, asyncio.Future[bool]] = {}
        self._unclaimed: dict[int, socket.socket] = {}
        self._serving = False
        self._cell = 0
        self._usage = (0.0, 0)
        self._orders: dict[str, Callable[..., None]] = {
            "begin_cell": self._begin_cell,
            "decide": self._decide,
            "signal": self._signal,
        }
        self._requests: dict[str, Callable[..., Awaitable[object]]] = {
            "warm_up": self._warm_up,
            "adopt": self._adopt,
            "replace": self._replace,
            "open_channel": self._open_channel,
            "claim": self._claim,
            "flush_files": self._flush_files,
        }
        self._send({"event": "listening"})

    def _receive(self, frame: Frame) -> None:
        message = frame.message
        if "packet" in message:
            self._packets.receive(frame)
        elif message["op"] in self._orders:
            self._orders[message["op"]](**message["arguments"])
        else:
            self._start_task(self._answer(message))

    def _start_task(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, request: Message) -> None:
        name = request["op"]
        handler = self._requests.get(name) or partial(self._confinement.ask, name)
        try:
            outcome = {"value": await handler(**request["arguments"])}
        except (ProviderError, OSError) as error:
            outcome = {"error": str(error)}
        self._report_usage()
        self._send({"event": "reply", "number": request["number"], **outcome})

    # Starting

    async def _warm_up(self, environ: dict[str, str]) -> None:
        """Start a worker, and leave the first thing that it says unread, for after the restore."""
        await self._start("/", (*protocol.WARM_COMMAND[:-1], f"{__package__}.warm_worker"), environ)
        confinement = self._confinement
        await readable(confinement.channel.fileno())
        if not confinement.channel.recv(1, socket.MSG_PEEK):
            said = os.read(confinement.stderr, 2**16).decode(errors="replace")
            raise ProviderError(f"the worker did not start: {said[-1000:]}")
        await confinement.set_profile(_NO_RULES)  # loads what that needs
        gc.freeze()

    async def _adopt(self, rules: Message) -> int:
        await self._confinement.ask("set_rules", rules=rules, revoke=False)
        return self._serve()

    async def _replace(self, rules: Message, folder: str, argv: list[str], environ: Message) -> int:
        await self._confinement.close()
        await self._start(folder, argv, environ)
        return await self._adopt(rules)

    async def _start(self, folder: str, argv: Sequence[str], environ: dict[str, str]) -> None:
        launch = Launch("", Path(folder), argv, environ, _NO_RULES, Protected())
        launch = launch._replace(packages=protocol.GUEST_PACKAGES)
        # The host decides which of its folders is the cache, and whether it lasts.
        if (cache := lasting_cache(str(launch.folder))) not in (None, protocol.GUEST_CACHE):
            os.rmdir(str(cache))
            os.symlink(protocol.GUEST_CACHE, str(cache))
        self._confinement = LocalConfinement(launch, GuestProvider({}))
        await self._confinement.attach(self._on_refusal, self._on_breach, self._on_exit)

    def _serve(self) -> int:
        confinement, streams = self._confinement, self._streams
        self._serving = True
        self._send({"event": "folders", "home": str(confinement.home), "tmp": str(confinement.tmp)})
        streams.join(protocol.STDOUT, confinement.stdout, writes=False)
        streams.join(protocol.STDERR, confinement.stderr, writes=False)
        streams.join(protocol.CHANNEL, confinement.channel.detach(), after=protocol.PRINTED)
        streams.catch_up = self._report_usage
        self._packets = Packets(confinement.network, streams, in_guest=True)
        self._start_task(self._keep_reporting_usage())
        return confinement.pid

    # Requests

    async def _open_channel(self, stream: int) -> None:
        channel = self._unclaimed[stream] = await self._confinement.open_channel()
        self._streams.join(stream, os.dup(channel.fileno()), after=protocol.PRINTED, paused=True)

    async def _claim(self, stream: int) -> int:
        try:
            with self._unclaimed.pop(stream) as channel:
                return await self._confinement.claim(channel)
        finally:
            self._streams.resume(stream)

    async def _flush_files(self) -> None:
        flush_open_files()

    def _begin_cell(self, cell: int) -> None:
        self._cell, self._usage = cell, (0.0, 0)
        self._confinement.begin_cell()

    def _signal(self, signum: int, pid: int | None) -> None:
        """It goes by way of the broker, so the next cell could overtake it and be hit instead."""

        async def deliver() -> None:
            try:
                with suppress(ProviderError):
                    await self._confinement.ask("signal", signum=signum, pid=pid)
            finally:
                self._streams.release()

        self._streams.hold()
        self._start_task(deliver())

    def _decide(self, hold: int, allowed: bool | None) -> None:
        verdict = self._verdicts.get(hold)
        if verdict and not verdict.done():
            if allowed is None:
                verdict.cancel()
            else:
                verdict.set_result(allowed)

    # Events

    async def _on_refusal(self, refusal: Refusal, held: bool) -> bool:
        if not self._serving:
            return False
        hold = next(self._holds)
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._verdicts[hold] = verdict
        self._tell({"event": "refusal", "hold": hold, "refusal": vars(refusal), "held": held})
        try:
            return await verdict
        except asyncio.CancelledError:
            self._send({"event": "withdrawn", "hold": hold})
            raise
        finally:
            del self._verdicts[hold]

    def _on_breach(self, key: str, detail: str) -> None:
        self._tell({"event": "breach", "key": key, "detail": detail})

    def _on_exit(self, pid: int, status: int) -> None:
        self._tell({"event": "exit", "pid": pid, "status": status})

    def _tell(self, event: Message) -> None:
        """What the worker wrote before the event goes first."""
        if self._serving:
            self._streams.flush()
            self._report_usage()
            self._send(event)

    def _report_usage(self) -> None:
        if self._serving and (usage := self._confinement.usage()) != self._usage:
            self._usage = cpu, peak = usage
            self._send({"event": "usage", "cell": self._cell, "cpu": float(cpu), "peak": peak})

    async def _keep_reporting_usage(self) -> None:
        while True:
            await asyncio.sleep(_USAGE_SECONDS)
            self._report_usage()


async def main() -> None:
    os.set_inheritable(AGENT_FD, False)
    Agent()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
