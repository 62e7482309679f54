"""The life of one confined worker: its requests, its time, its rollbacks and its end."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session import questions
from pysb_kernel.session.budgets import raised_limit
from pysb_kernel.session.copies import Copies
from pysb_kernel.session.enforcement import Enforcement
from pysb_kernel.session.import_guard import distrust
from pysb_kernel.session.launch import Launched
from pysb_kernel.session.output_stream import OutputStream
from pysb_kernel.session.postponed import Postponed
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.requests import CellError
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.services import Services
from pysb_kernel.wire.frames import Buffer, Frame, Message

# After its time is spent, a cell has this long to raise, and then this long to report.
GRACE_SECONDS = 0.25
REPORT_SECONDS = 2.0
EXIT_SECONDS = 1.0
_EMULATION_SLOWNESS = 15
_HUNG_UP = "closed its channel to the host"


class Worker:
    def __init__(self, services: Services, launched: Launched, scope: ProfileScope) -> None:
        self.confinement, self.launch = launched
        self.output = OutputStream(scope, (self.confinement.stdout, self.confinement.stderr))
        self.process = self._connect(self.confinement.channel)
        self.copies = Copies(self.confinement, self._connect, self.lose)
        self.timed_out = False
        self.wants_copy = False  # Its last cell needed one, so the next probably will.
        self.lingering: Postponed | None = None
        self.last_loss: WorkerLost | None = None
        self.on_progress: Callable[[str], None] = scope.say
        self._booted = False
        self._slowness = _EMULATION_SLOWNESS if self.confinement.provider == "qemu" else 1
        self._services = services
        self._enforcement = Enforcement(services, launched, self._on_refusal)
        self._switching = asyncio.Lock()
        self._suspension: int | None = None
        self._killing: asyncio.Future[None] | None = None
        self._overdue: asyncio.TimerHandle | None = None
        self._hears_signals = self._has_signalled = False
        self._interrupt_waits = False
        self._unwound = False

    @property
    def scope(self) -> ProfileScope:
        return self.output.scope

    @property
    def is_running(self) -> bool:
        return self._booted and self.process.lost is None

    @property
    def is_idle(self) -> bool:
        """Awake, with no thread or task of its own at work."""
        return self.is_running and self.process.quiet and self._suspension is None

    def _connect(self, channel: socket.socket) -> Process:
        return Process(channel, self._on_frame, self._on_link_end)

    async def boot(self) -> None:
        if hasattr(self.confinement, "on_progress"):
            self.confinement.on_progress = lambda step: self.on_progress(step)
        await self.confinement.attach(self._on_refusal, self._on_breach, self._on_exit)
        if self.launch.provider == "auto" and not self.launch.private:
            self._services.notify({"event": "changed"})  # Only now is the provider known.
        self.process.pid = self.confinement.pid
        self.process.link.resume()
        await self.process.next_reply()
        folder, environ = str(self.launch.folder), dict(self.launch.environ)
        self.process.link.send({"op": "settle", "folder": folder, "environ": environ})
        self._booted = True

    async def enter(self, scope: ProfileScope) -> None:
        """Put the worker under the activity's profile, and record there what it does."""
        if scope is not self.scope:
            self.scope.finish()
            self.output.switch(scope)
        await self.enforce()

    async def enforce(self) -> None:
        async with self._switching:
            profile = self.scope.profile
            if await self._enforcement.apply(profile, is_resting=self.scope.is_rest):
                self.process.told = None
            if self.process.told is not profile:
                self._tell(profile)

    def _tell(self, profile: Profile) -> None:
        try:
            variables = self._enforcement.network_variables(profile)
            self.process.told = profile
        except ValueError as missing:
            if self.scope.count is not None:
                raise CellError("MissingSecret", str(missing)) from None
            # It can rest without; a cell of this profile is refused.
            variables, self.process.told = {}, None
        self.process.link.send(self._enforcement.briefing(profile, variables))

    async def request(self, message: Message, buffers: Sequence[Buffer] = ()) -> Frame:
        """Send a request and return its reply, within the profile's time budget."""
        scope = self.scope
        self.timed_out = self._unwound = False
        if (seconds := scope.profile.language.effective().timeout) is not None:
            scope.deadline.set(seconds, self._on_timeout, lambda: self.confinement.usage()[0])
        try:
            if self._has_signalled:  # One that was meant for the last request must not hit this.
                self._has_signalled = False
                await self.confinement.finish_signalling()
            return await self.process.request(message, buffers)
        finally:
            scope.deadline.clear()
            self._kill_after(None)
            self._hears_signals = self._interrupt_waits = False
            self.output.drain()

    def filter_reply(self, kind: str, content: Message) -> Message:
        try:
            return self.output.reply(kind, content)
        except (ValueError, RecursionError):
            self.lose("was ended, because its reply is malformed")
            raise self.process.lost or WorkerLost() from None

    def interrupt(self) -> None:
        self._interrupt_waits = not self._hears_signals
        if self._hears_signals:
            self._has_signalled = True
            self.confinement.send_signal(signal.SIGINT)
            self.scope.stop_waiting()
        # A cell that stopped itself would never see the signal.
        self.confinement.send_signal(signal.SIGCONT, self.process.pid)

    def _on_timeout(self) -> None:
        self.timed_out = self._has_signalled = True
        self._spend("eval-timeout")
        self.confinement.send_signal(signal.SIGXCPU, self.process.pid)
        self.scope.stop_waiting()
        self._kill_after(GRACE_SECONDS)

    def _kill_after(self, seconds: float | None) -> None:
        """No prompt can put this off. None calls it off."""
        if self._overdue:
            self._overdue.cancel()
        reason = "was killed, because the cell did not stop when its time was spent"
        loop = asyncio.get_running_loop()
        self._overdue = None if seconds is None else loop.call_later(seconds, self.lose, reason)

    def _on_breach(self, key: str, detail: str) -> None:
        self._spend(key, detail)
        self.lose(f"was killed, because it passed {key}")

    def _spend(self, key: str, detail: str = "") -> None:
        self.output.drain()
        self.scope.deny("budget", "exceed", key, raised_limit(self.scope.profile, key), detail)

    def _on_frame(self, op: str, frame: Frame, size: int) -> None:
        if op == "stream":
            self.output.stream(frame.message)
        elif op == "publish":
            self.output.publish(frame, size)
        elif op == "started":
            self._hears_signals = True
            if self._interrupt_waits:
                self.interrupt()
        elif op == "unwound":
            if self._overdue and not self._unwound:
                self._unwound = True
                self._kill_after(REPORT_SECONDS)
        else:
            self.output.drain()
            questions.receive(op, frame, size, self.scope, self.process.link)

    async def _on_refusal(self, refusal: Refusal, held: bool) -> bool:
        scope = self.scope

        async def locate() -> int | None:
            line = await self.process.locate() if scope.count is not None else None
            self.output.drain()
            return line

        allowed = await scope.judge([refusal], held=held, locate=locate)
        self._enforcement.has_let_through |= allowed
        if allowed and str(refusal.rule).startswith("expose-rw="):
            distrust([refusal.target], self.launch.protected)
        return allowed and scope is self.scope

    def _on_link_end(self, process: Process, fault: str | None) -> None:
        if process is not self.process:
            process.lose(WorkerLost(_HUNG_UP))
        elif fault:
            self.lose(f"was ended, because {fault}")
        else:
            # The broker's report of the exit, which says more, is usually a moment behind.
            asyncio.get_running_loop().call_later(
                0.2 * self._slowness, self._lose_if_current, process
            )

    def _lose_if_current(self, process: Process) -> None:
        if process is self.process:
            self.lose(_HUNG_UP)

    def _on_exit(self, pid: int, status: int) -> None:
        if (copy := self.copies.parked) and pid in (0, copy.process.pid):
            copy.process.lose(WorkerLost(_describe_exit(status)))
        if pid == 0:
            self.lose("was killed, because its broker died")
        elif pid == self.process.pid:
            self.process.link.drain()
            self.lose(_describe_exit(status))

    def lose(self, reason: str) -> None:
        """Kill the running process and all that it started. Parked processes live on."""
        if self.process.lost is None:
            self.output.drain()
            self.scope.stop_waiting()
            self.last_loss = WorkerLost(reason)
            self.process.lose(self.last_loss)
            self._killing = asyncio.ensure_future(self.confinement.kill_running())

    async def roll_back(self) -> bool:
        """After a loss, carry on in the parked copy. Return False if there is none."""
        await self._finish_killing()
        if (copy := self.copies.take()) is None:
            return False
        self.process, self._suspension = copy.process, None
        await self.confinement.unpark(copy.parking)
        self.process.link.resume()
        return True

    async def _finish_killing(self) -> None:
        if killing := self._killing:
            self._killing = None
            await killing

    def warm_up(self) -> None:
        """After a fork, the first write to each page is slow. Have the usual ones written now."""
        self.process.link.send({"op": "warm"})

    @asynccontextmanager
    async def forked(self, rest: Callable[[], ProfileScope]) -> AsyncIterator[None]:
        """Serve requests in a copy while all else is parked; then go back under `rest()`."""
        await self.copies.park(self.process)
        parent = self.process
        parking = await self.confinement.park()
        parent.link.drain()
        parent.link.pause()
        try:
            if parent.lost or not await self.roll_back():
                raise parent.lost or WorkerLost("lost its copy before the cell began")
            yield
        finally:
            if self.process is not parent:
                self.lose("finished its fork cell")
            await self._finish_killing()
            self.process = parent
            await self.enter(rest())
            await self.confinement.unpark(parking)
            parent.link.resume()
            if parent.link.closed:  # The news of its end came while it was not the running one.
                self.lose(_HUNG_UP)

    async def suspend(self) -> None:
        if self._suspension is None and not self.process.lost:
            self._suspension = await self.confinement.park()

    async def stop_lingering(self) -> None:
        if lingering := self.lingering:
            self.lingering = None
            await lingering.call_off()

    async def wake(self) -> None:
        if (suspension := self._suspension) is not None:
            self._suspension = None
            await self.confinement.unpark(suspension)

    async def close(self) -> None:
        """Give exit handlers and open files a moment, then end every process."""
        try:
            with suppress(Exception):
                if self.is_running:
                    await asyncio.wait_for(self._ask_to_exit(), EXIT_SECONDS * self._slowness)
            await self._enforcement.close()
        finally:
            await self._release()

    async def _ask_to_exit(self) -> None:
        await self.stop_lingering()
        await self.wake()
        await self.process.request({"op": "exit"})

    async def _release(self) -> None:
        self.scope.finish()
        self.process.lose(self.process.lost or WorkerLost("was shut down"))
        self.output.close()
        with suppress(Exception):
            await self._finish_killing()
        await self.copies.close()
        await self.confinement.close()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
