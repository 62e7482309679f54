"""The life of one confined worker: its profile, its requests, its copies and its end."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.environment import worker_environment
from pysb_kernel.policy.exposure import READ
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session import questions
from pysb_kernel.session.activity import Activity
from pysb_kernel.session.budgets import raised_limit
from pysb_kernel.session.launch import Launched
from pysb_kernel.session.outlet import Outlet
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.requests import CellError
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.wire.frames import Buffer, Frame, Message
from pysb_kernel.wire.messages import text_of
from pysb_providers.errors import ProviderError

if TYPE_CHECKING:
    from pysb_kernel.gateway.gateway import Gateway

# After its time is spent, a cell has this long to raise, and then this long to report.
GRACE_SECONDS = 0.25
REPORT_SECONDS = 2.0
# A worker that takes longer over a request of the host's own is taken to be stuck.
COPY_SECONDS = 30.0
EXIT_SECONDS = 1.0
DISCARD_SECONDS = 0.005
_EMULATION_SLOWNESS = 15


class Copy(NamedTuple):
    process: Process
    parking: Any


class Worker:
    def __init__(self, services: Services, launched: Launched, activity: Activity) -> None:
        self.confinement, self.launch = launched
        self.outlet = Outlet(activity, (self.confinement.stdout, self.confinement.stderr))
        self.process = Process(self.confinement.channel, self._on_frame, self._on_link_end)
        self.timed_out = False
        self.wants_copy = False  # Its last cell needed one, so the next probably will.
        self.last_loss: WorkerLost | None = None
        self.on_progress: Callable[[str], None] = activity.say
        self._booted = False
        self._slowness = _EMULATION_SLOWNESS if self.confinement.provider == "qemu" else 1
        self._services = services
        self._tasks = Tasks()
        self._switching = asyncio.Lock()
        self._enforced = self.launch.profile
        self._gateway: Gateway | None = None
        self._copy: Copy | None = None
        self._suspension: Any = None
        self._killing: asyncio.Future[None] | None = None
        self._overdue: asyncio.TimerHandle | None = None
        self._hears_signals = False
        self._interrupt_waits = False
        self._unwound = False

    @property
    def activity(self) -> Activity:
        return self.outlet.activity

    @property
    def is_running(self) -> bool:
        return self._booted and self.process.lost is None

    @property
    def is_idle(self) -> bool:
        """Awake, with no thread or task of its own at work."""
        return self.is_running and self.process.quiet and self._suspension is None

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

    async def enter(self, activity: Activity) -> None:
        """Put the worker under the activity's profile, and record there what it does."""
        if activity is not self.activity:
            self.activity.finish()
            self.outlet.switch(activity)
        await self.enforce()

    async def enforce(self) -> None:
        async with self._switching:
            profile = self.activity.profile
            await self._enforce_network(profile)
            if profile is not self._enforced and profile != self._enforced:
                narrows = not within(self._enforced, profile)
                await self.confinement.set_profile(profile, revoke=narrows)
            self._enforced = profile
            if await self.confinement.update_view(whole=self._services.approvals.learning):
                self.process.told = None
            if self.process.told is not profile:
                self._tell(profile)

    async def _enforce_network(self, profile: Profile) -> None:
        may_gain_rules = profile.on_denial == "ask" or self._services.approvals.learning
        if self._gateway is None and (profile.net or profile.secrets or may_gain_rules):
            from pysb_kernel.gateway.gateway import Gateway

            self._gateway = Gateway(self._services.environ, self._on_refusal)
            await self._gateway.attach(self.confinement)
            await self._gateway.set_profile(profile)
            self.process.told = None
        elif self._gateway and profile is not self._enforced:
            await self._gateway.set_profile(profile)

    def _tell(self, profile: Profile) -> None:
        environ = worker_environment(profile, self._services.environ)
        try:
            environ |= self._gateway.environment(profile) if self._gateway else {}
            self.process.told = profile
        except ValueError as missing:
            if self.activity.count is not None:
                raise CellError("MissingSecret", str(missing)) from None
            self.process.told = None  # It can rest without; a cell of this profile is refused.
        self.process.link.send(
            {
                "op": "profile",
                "language": profile.language.to_json(),
                "environ": environ,
                "folder_is_readable": profile.files.access(str(self.launch.folder), ()).level
                >= READ,
            }
        )

    async def request(self, message: Message, buffers: Sequence[Buffer] = ()) -> Frame:
        """Send a request and return its reply, within the profile's time budget."""
        activity = self.activity
        self.timed_out = self._unwound = False
        if (seconds := activity.profile.language.effective().timeout) is not None:
            activity.deadline.set(seconds, self._on_timeout, lambda: self.confinement.usage()[0])
        try:
            return await self.process.request(message, buffers)
        finally:
            activity.deadline.clear()
            self._kill_after(None)
            self._hears_signals = self._interrupt_waits = False
            self.outlet.drain()

    def filter_reply(self, kind: str, content: Message) -> Message:
        try:
            return self.outlet.reply(kind, content)
        except (ValueError, RecursionError):
            self.lose("was ended, because its reply is malformed")
            raise self.process.lost or WorkerLost() from None

    def interrupt(self) -> None:
        self._interrupt_waits = not self._hears_signals
        if self._hears_signals:
            self.confinement.send_signal(signal.SIGINT)
            self.activity.stop_waiting()
        # A cell that stopped itself would never see the signal.
        self.confinement.send_signal(signal.SIGCONT, self.process.pid)

    def _on_timeout(self) -> None:
        self.timed_out = True
        self._spend("eval-timeout")
        self.confinement.send_signal(signal.SIGXCPU, self.process.pid)
        self.activity.stop_waiting()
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
        self.outlet.drain()
        self.activity.deny(
            "budget", "exceed", key, raised_limit(self.activity.profile, key), detail
        )

    def _on_frame(self, op: str, frame: Frame, size: int) -> None:
        if op == "stream":
            self.outlet.stream(frame.message)
        elif op == "publish":
            self.outlet.publish(frame, size)
        elif op == "started":
            self._hears_signals = True
            if self._interrupt_waits:
                self.interrupt()
        elif op == "unwound":
            if self._overdue and not self._unwound:
                self._unwound = True
                self._kill_after(REPORT_SECONDS)
        else:
            self.outlet.drain()
            questions.receive(op, frame, size, self.activity, self.process.link)

    async def _on_refusal(self, refusal: Refusal, held: bool) -> bool:
        activity = self.activity

        async def locate() -> int | None:
            line = await self.process.locate() if activity.count is not None else None
            self.outlet.drain()
            return line

        allowed = await activity.judge([refusal], held=held, locate=locate)
        return allowed and activity is self.activity

    def _on_link_end(self, process: Process, fault: str | None) -> None:
        if process is not self.process:
            process.lose(WorkerLost("closed its channel"))
        elif fault:
            self.lose(f"was ended, because {fault}")
        else:
            # The broker's report of the exit, which says more, is usually a moment behind.
            asyncio.get_running_loop().call_later(
                0.2 * self._slowness, self._lose_if_current, process
            )

    def _lose_if_current(self, process: Process) -> None:
        if process is self.process:
            self.lose("closed its channel to the host")

    def _on_exit(self, pid: int, status: int) -> None:
        if self._copy and pid in (0, self._copy.process.pid):
            self._copy.process.lose(WorkerLost(_describe_exit(status)))
        if pid == 0:
            self.lose("was killed, because its broker died")
        elif pid == self.process.pid:
            self.process.link.drain()
            self.lose(_describe_exit(status))

    def lose(self, reason: str) -> None:
        """Kill the running process and all that it started. Parked processes live on."""
        if self.process.lost is None:
            self.outlet.drain()
            self.activity.stop_waiting()
            self.last_loss = WorkerLost(reason)
            self.process.lose(self.last_loss)
            self._killing = asyncio.ensure_future(self.confinement.kill_running())

    async def roll_back(self) -> bool:
        """After a loss, carry on in the parked copy. Return False if there is none."""
        await self._finish_killing()
        copy, self._copy = self._copy, None
        if copy is None or copy.process.lost:
            return False
        self.process, self._suspension = copy.process, None
        await self.confinement.unpark(copy.parking)
        self.process.link.resume()
        return True

    async def _finish_killing(self) -> None:
        if killing := self._killing:
            self._killing = None
            await killing

    async def park_copy(self) -> None:
        """Have a copy of the process as it is now, stopped and out of the worker's reach."""
        if self._copy and not self._copy.process.lost and self.process.quiet:
            return
        self.drop_copy()
        try:
            connection = await self.confinement.open_channel()
        except ProviderError as error:  # The worker itself is well, and keeps its variables.
            raise OSError(f"The worker cannot be copied. {error}") from None
        stuck = asyncio.get_running_loop().call_later(
            COPY_SECONDS, self.lose, f"did not fork within {COPY_SECONDS:.0f} s"
        )
        try:
            content = (await self.process.request({"op": "copy"})).message["content"]
            if content.get("status") != "ok":
                raise OSError(text_of(content.get("evalue"), 200))
            pid = await asyncio.wait_for(self.confinement.claim(connection), COPY_SECONDS)
            parking = await self.confinement.park([pid])
        except BaseException:
            connection.close()
            raise
        finally:
            stuck.cancel()
        process = Process(connection, self._on_frame, self._on_link_end)
        process.pid, process.tools, process.told = pid, self.process.tools, self.process.told
        self._copy = Copy(process, parking)

    def warm_up(self) -> None:
        """After a fork, the first write to each page is slow. Have the usual ones written now."""
        self.process.link.send({"op": "warm"})

    def drop_copy(self) -> None:
        """Call this whenever the copy may have fallen behind the process."""
        if copy := self._copy:
            self._copy = None
            self._tasks.start(self._discard(copy))

    async def _discard(self, copy: Copy) -> None:
        try:
            # The broker waits for it to die, which must not hold up the cell's reply.
            await asyncio.sleep(DISCARD_SECONDS)
            await self.confinement.discard(copy.parking)
        finally:
            copy.process.link.close()

    @asynccontextmanager
    async def forked(self, rest: Callable[[], Activity]) -> AsyncIterator[None]:
        """Serve requests in a copy while all else is parked; then go back under `rest()`."""
        await self.park_copy()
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

    async def suspend(self) -> None:
        if self._suspension is None and not self.process.lost:
            self._suspension = (await self.confinement.park(),)

    async def wake(self) -> None:
        if suspension := self._suspension:
            self._suspension = None
            await self.confinement.unpark(*suspension)

    async def close(self) -> None:
        """Give exit handlers and open files a moment, then end every process."""
        try:
            with suppress(Exception):
                if self.is_running:
                    await asyncio.wait_for(self._ask_to_exit(), EXIT_SECONDS * self._slowness)
            if self._gateway:
                await self._gateway.close()
        finally:
            await self._release()

    async def _ask_to_exit(self) -> None:
        await self.wake()
        await self.process.request({"op": "exit"})

    async def _release(self) -> None:
        self.activity.finish()
        self.process.lose(self.process.lost or WorkerLost("was shut down"))
        self.drop_copy()
        self.outlet.close()
        with suppress(Exception):
            await self._finish_killing()
        await self._tasks.finish()
        await self.confinement.close()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
