"""One confined worker. It does the I/O for each step of `lifecycle`, which has the table."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable
from pysb_kernel.session import questions
from pysb_kernel.session.copies import COPY_SECONDS, Copies, Parked
from pysb_kernel.session.enforcement import Enforcement
from pysb_kernel.session.import_guard import distrust
from pysb_kernel.session.launch import Launched
from pysb_kernel.session.lifecycle import TRANSITIONS, Event, State, next_state
from pysb_kernel.session.limits import raised_limit
from pysb_kernel.session.output_stream import OutputStream
from pysb_kernel.session.overruns import Overruns
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.requests import CellError
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.wire.frames import Buffer, Frame, Message
from pysb_providers.errors import ProviderError

# After its time is spent, a cell has this long to raise, and then this long to report.
GRACE_SECONDS = 0.25
REPORT_SECONDS = 2.0
EXIT_SECONDS = 1.0
# How long a copy that only undo wants waits for native threads to come to rest.
UNDO_PATIENCE = 0.5
# The broker's report of an exit, which says more, is usually this far behind the channel's end.
_EXIT_REPORT_SECONDS = 0.2
_HUNG_UP = "closed its channel to the host"


class Worker:
    def __init__(self, launched: Launched, scope: ProfileScope) -> None:
        self.confinement, self.launch = launched
        self.output = OutputStream(scope, (self.confinement.stdout, self.confinement.stderr))
        self.process = self._connect(self.confinement.channel)
        self.copies = Copies(
            self.confinement,
            self._connect,
            self.lose,
            lambda: scope.services.notify({"event": "timeline"}),
        )
        self.time_limit: float | None = None  # the running cell's own, below its profile's
        self._tools_called: set[str] = set()
        self._comms_used: dict[str, float] = {}  # when each last carried a message
        self.state = State.STARTING
        self._enforcement = Enforcement(scope.services, launched, self._on_refusal)
        self._overruns = Overruns(self.confinement)
        self._switching = asyncio.Lock()
        self._killing: asyncio.Future[None] | None = None
        self._kill_timer: asyncio.TimerHandle | None = None
        self._signal_in_flight = False  # The broker may not have passed it on yet.

    @property
    def scope(self) -> ProfileScope:
        return self.output.scope

    @property
    def loss(self) -> WorkerLost | None:
        """Why it is `LOST` or `CLOSED`. None in every other state."""
        return self.process.lost

    def _advance(self, event: Event) -> None:
        self.state = next_state(self.state, event)

    def _advance_alive(self, event: Event) -> None:
        """For a step that needs the process, which may have died at any `await` before."""
        if self.loss:
            raise self.loss
        self._advance(event)

    def _connect(self, channel: socket.socket) -> Process:
        return Process(channel, self._on_frame, self._on_link_end)

    async def boot(self) -> None:
        await self.confinement.attach(self._on_refusal, self._on_breach, self._on_exit)
        if self.launch.provider == "auto" and not self.launch.private:
            self.scope.services.notify({"event": "changed"})  # Only now is the provider known.
        self.process.pid = self.confinement.pid
        self.process.link.resume()
        await self.process.next_reply()
        folder, environ = str(self.launch.folder), dict(self.launch.environ)
        self.process.link.send({"op": "settle", "folder": folder, "environ": environ})
        self._advance_alive(Event.READY)

    async def enter(self, scope: ProfileScope) -> None:
        """Put the worker under the scope's profile, and record there what it does."""
        if scope is not self.scope:
            self.scope.finish()
            self.output.switch(scope)
        await self.enforce()

    async def enforce(self) -> None:
        async with self._switching:
            profile = self.scope.profile
            if await self._enforcement.apply(profile, is_resting=self.scope.purpose.is_rest):
                self.process.told = None
            if self.process.told is not profile and not self.process.is_dormant:
                self._tell(profile)

    def _tell(self, profile: Profile) -> None:
        try:
            variables = self._enforcement.network_variables(profile)
            self.process.told = profile
        except ValueError as missing:
            if self.scope.purpose.count is not None:
                raise CellError(type(missing).__name__, str(missing)) from None
            # It can rest without; a cell of this profile is refused.
            variables, self.process.told = {}, None
        self.process.link.send(self._enforcement.briefing(profile, variables))

    async def request(self, message: Message, buffers: Sequence[Buffer] = ()) -> Frame:
        """Send a request and return its reply, within the profile's time budget."""
        scope = self.scope
        self._advance_alive(Event.REQUEST)
        if (seconds := self.time_limit or scope.profile.language.effective().timeout) is not None:
            self._give_time(seconds)
        try:
            if self._signal_in_flight:  # One that was meant for the last request must not hit this.
                self._signal_in_flight = False
                await self.confinement.finish_signalling()
            reply = await self.process.request(message, buffers)
            is_late = self.state in (State.OVERDUE, State.REPORTING)
            if is_late and reply.message["content"].get("left_threads"):
                raise self.lose("was killed, because the cell's threads outlived its time")
            return reply
        finally:
            scope.deadline.clear()
            await self._overruns.finish(is_lost=bool(self.loss))
            self._kill_after(None)
            self._advance(Event.FINISH)
            self.output.drain()

    def filter_reply(self, kind: str, content: Message) -> Message:
        try:
            return self.output.reply(kind, content)
        except (ValueError, RecursionError):
            raise self.lose("was ended, because its reply is malformed") from None

    def interrupt(self) -> None:
        self._advance(Event.INTERRUPT)
        if self.state is not State.INTERRUPT_WAITS:
            self._signal(signal.SIGINT)
        else:
            self.scope.stop_waiting()  # It may be paused at its budget, and never begin.
        # A cell that stopped itself would never see the signal.
        self.confinement.send_signal(signal.SIGCONT, self.process.pid)

    def _give_time(self, seconds: float) -> None:
        self.scope.deadline.set(seconds, self._on_timeout, lambda: self.confinement.usage()[0])

    def _on_timeout(self) -> None:
        self.output.drain()
        if self.time_limit:
            self._time_out()
        else:
            self._overruns.ask(self.scope, "eval-timeout", "", self._time_out, self._give_time)

    def _time_out(self) -> None:
        self._advance(Event.TIME_OUT)
        if self.time_limit:  # No rule would lift it.
            self.output.drain()
            detail = f"This run was given {self.time_limit:g} s"
            self.scope.deny("budget", "exceed", "eval-timeout", None, detail)
        else:
            self._spend("eval-timeout")
        self._signal(signal.SIGXCPU, self.process.pid)
        self._kill_after(GRACE_SECONDS)

    def _signal(self, signum: int, pid: int | None = None) -> None:
        self._signal_in_flight = True
        self.confinement.send_signal(signum, pid)
        self.scope.stop_waiting()

    def _kill_after(self, seconds: float | None) -> None:
        """No prompt can put this off. None calls it off."""
        if self._kill_timer:
            self._kill_timer.cancel()
        reason = "was killed, because the cell did not stop when its time was spent"
        loop = asyncio.get_running_loop()
        self._kill_timer = None if seconds is None else loop.call_later(seconds, self.lose, reason)

    def _on_breach(self, key: str, detail: str) -> None:
        def kill() -> None:
            self._spend(key, detail)
            self.lose(f"was killed, because it passed {key}")

        self.output.drain()
        if self.state is State.RUNNING:
            self._overruns.ask(self.scope, key, detail, kill)
        else:
            kill()

    def _spend(self, key: str, detail: str = "") -> None:
        self.output.drain()
        self.scope.deny("budget", "exceed", key, raised_limit(self.scope.profile, key), detail)

    def _on_frame(self, op: str, frame: Frame, size: int) -> None:
        if op == "stream":
            self.output.stream(frame.message)
        elif op == "publish":
            self.output.publish(frame, size)
            self.note_comm(frame.message["content"].get("comm_id"))
        elif op in ("started", "unwound"):
            self._on_progress(Event[op.upper()])
        else:
            self.output.drain()
            if op == "tool" and frame.message["name"] in self.process.tools:
                self._tools_called.add(frame.message["name"])
            questions.receive(op, frame, size, self.scope, self.process.link)

    def note_comm(self, comm_id: object) -> None:
        """The front end's widget may now differ from the one in each older copy."""
        if isinstance(comm_id, str):
            self._comms_used[comm_id] = time.monotonic()
            if comm_id not in self.output.comms:
                del self._comms_used[comm_id]

    def take_effects(self) -> list[str]:
        """What it has done outside the sandbox since the last call, but for changing files."""
        tools, self._tools_called = sorted(self._tools_called), set()
        places = sorted(self._enforcement.take_reached())
        return [
            f"{what} {printable(', '.join(names), 300)} are not taken back."
            for what, names in (("Requests sent to", places), ("Calls of the tool", tools))
            if names
        ]

    def _on_progress(self, event: Event) -> None:
        """Out of turn it means nothing, so a worker cannot gain time by saying it again."""
        if event in TRANSITIONS[before := self.state]:
            self._advance(event)
            if before is State.INTERRUPT_WAITS:
                self.interrupt()
            elif self.state is State.REPORTING:
                self._kill_after(REPORT_SECONDS)

    async def _on_refusal(self, refusal: Refusal, held: bool) -> bool:
        scope = self.scope
        if self.state is State.COPYING and refusal.kind == "budget":
            return False  # The fork was ours. Whoever needs the copy says that there is none.
        if refusal.notice:
            setup, project = self._enforcement.own_setup, scope.services.resolver.project
            if not (reworded := await setup.reword(refusal, scope.profile, project)):
                return False
            refusal = reworded

        async def locate() -> int | None:
            is_cell = scope.purpose.count is not None
            line = await self.process.locate(self.confinement.slowness) if is_cell else None
            self.output.drain()
            return line

        allowed = await scope.judge([refusal], held=held, locate=locate)
        self._enforcement.has_let_through |= allowed
        if allowed and str(refusal.rule).startswith("expose-rw="):
            distrust([refusal.target], self.launch.protected)
        if not allowed and scope is self.scope:
            await self._enforcement.repeats.note(scope, refusal)
        return allowed and scope is self.scope

    def _on_link_end(self, process: Process, fault: str | None) -> None:
        if process is not self.process:
            process.lose(WorkerLost(_HUNG_UP))
        elif fault:
            self.lose(f"was ended, because {fault}")
        else:
            patience = _EXIT_REPORT_SECONDS * self.confinement.slowness
            asyncio.get_running_loop().call_later(patience, self._lose_if_current, process)

    def _lose_if_current(self, process: Process) -> None:
        if process is self.process:
            self.lose(_HUNG_UP)

    def _on_exit(self, pid: int, status: int) -> None:
        self.copies.note_exit(pid, status, WorkerLost(_describe_exit(status)))
        if pid == 0:
            self.lose("was killed, because its broker died")
        elif pid == self.process.pid:
            self.process.link.drain()
            self.lose(_describe_exit(status))

    def lose(self, reason: str) -> WorkerLost:
        """Kill the running process and all that it started. Parked processes live on."""
        if not (loss := self.loss):
            self.output.drain()
            self.scope.stop_waiting()
            self._advance(Event.LOSE)
            self.process.lose(loss := WorkerLost(reason))
            self._killing = asyncio.ensure_future(self.confinement.kill_running())
        return loss

    async def _finish_killing(self) -> None:
        if killing := self._killing:
            self._killing = None
            await killing

    def must_be_suspended(self, resting: ProfileScope) -> bool:
        """Else its threads would have time without limit between two requests."""
        is_awake = self.launch.private and self.state is State.IDLE
        return is_awake and bool(resting.profile.language.effective().timeout)

    async def suspend(self) -> None:
        if self.state is State.IDLE:
            self.process.parking = await self.confinement.park()
            if not self.loss:
                self._advance(Event.SUSPEND)

    async def wake(self, comms: Sequence[str] = (), *, is_undo: bool = False) -> None:
        """A dormant copy sends the state of those `comms` anew. `is_undo` has restored files."""
        process = self.process
        if self.state is State.SUSPENDED and (parking := process.parking) is not None:
            self._advance(Event.WAKE)
            process.parking = None
            await self.confinement.unpark(parking)
            process.link.resume()
            if process.is_dormant:
                stuck = asyncio.get_running_loop().call_later(
                    COPY_SECONDS, self.lose, f"did not wake within {COPY_SECONDS:.0f} s"
                )
                try:
                    await process.request({"op": "wake", "is_undo": is_undo, "comms": comms})
                finally:
                    stuck.cancel()
                process.is_dormant = False

    async def make_copy(
        self, patience: float | None = None, *, lasting: bool = False, is_hurried: bool = True
    ) -> Parked:
        """Raises OSError if there can be none."""
        self._advance_alive(Event.COPY)
        try:
            return await self.copies.make(
                self.process, patience, lasting=lasting, is_hurried=is_hurried
            )
        finally:
            self._advance(Event.FINISH)

    async def copy_ahead(self) -> None:
        """Make the next cell's copy now, unless a thread or a task would leave it behind."""
        if self.needs_copy_ahead:
            await self.make_copy(UNDO_PATIENCE)
            # After a fork, the first write to each page is slow. Have the usual ones written now.
            self.process.link.send({"op": "warm"})

    @property
    def needs_copy_ahead(self) -> bool:
        is_wanted = self.copies.wanted and not self.copies.is_current
        return is_wanted and self.state is State.IDLE and self.process.quiet

    def _replace(self, process: Process) -> None:
        self._advance(Event.REPLACE)
        self.process = process
        if process.lost:  # It hung up while another process served.
            self._advance(Event.LOSE)

    async def stop(self, reason: str) -> None:
        """Return when only parked copies are left."""
        self.lose(reason)
        await self._finish_killing()
        if (parking := self.process.parking) is not None:  # It was suspended, which spared it.
            self.process.parking = None
            await self.confinement.discard(parking)

    async def go_back_to(
        self, parked: Parked, copy: Process, resting: ProfileScope, *, is_undo: bool
    ) -> None:
        """Carry on in `copy`, which `copies.take` gave for `parked`."""
        await self.stop("was replaced by a copy")
        self._replace(copy)
        await self.enter(resting)
        # The profile may have narrowed since the copy opened its files.
        await self.confinement.set_profile(resting.profile, revoke=True)
        comms = [name for name, when in self._comms_used.items() if when >= parked.made_at]
        await self.wake(comms, is_undo=is_undo)
        await self.enforce()
        self.copies.has_taken_over(parked, copy)

    @asynccontextmanager
    async def forked(self, rest: Callable[[], ProfileScope]) -> AsyncIterator[None]:
        """Serve requests in a copy while all else is parked; then go back under `rest()`."""
        parked = await self.make_copy()
        await self.suspend()
        original = self.process
        original.link.drain()
        original.link.pause()
        if self.loss or not (copy := await self.copies.take(parked)):
            raise self.lose("lost its copy before the cell began")
        self._replace(copy)
        try:
            try:
                await self.wake()
            except WorkerLost as loss:
                raise OSError(f"The copy of the worker {loss}. No variable has changed.") from None
            yield
        finally:
            self.lose("finished its fork cell")
            # If the broker has died, the original must still come back, to be lost in its turn.
            # Else nobody would answer what subshells and the debugger have asked of it.
            with suppress(ProviderError):
                await self._finish_killing()
            if self.state is State.LOST:  # Else the session was closed meanwhile.
                self._replace(original)
                await self.enter(rest())
                await self.wake()
            if original.link.closed:  # The news of its end came while it was not the running one.
                self.lose(_HUNG_UP)

    async def close(self) -> None:
        """Give exit handlers and open files a moment, then end every process."""
        try:
            with suppress(Exception):
                if self.state in (State.IDLE, State.SUSPENDED):
                    await asyncio.wait_for(self._exit(), EXIT_SECONDS * self.confinement.slowness)
            await self._enforcement.close()
        finally:
            await self._release()

    async def _exit(self) -> None:
        await self.wake()
        self._advance_alive(Event.EXIT)
        await self.process.request({"op": "exit"})

    async def _release(self) -> None:
        self.scope.finish()
        if not self.loss:  # Closing the confinement kills it, even if the broker is stuck.
            self._advance(Event.LOSE)
            self.process.lose(WorkerLost("was shut down"))
        self._advance(Event.CLOSE)
        self.output.close()
        with suppress(Exception):
            await self._finish_killing()
        await self.copies.close()
        await self.confinement.close()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
