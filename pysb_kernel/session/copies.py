"""A worker's parked copies. Checkpoints, fork cells, steps of undo and marks all use these."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.services import Tasks
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import text_of
from pysb_providers.errors import ProviderError

# A worker that takes longer to fork is taken to be stuck.
COPY_SECONDS = 30.0
GAVE_WAY = "its copy of the variables was dropped to free memory"
# Freeing a copy's memory must not hold up the reply to the cell.
_DISCARD_SECONDS = 0.005
# Forks earn this share of the time that passes, and can save up so many seconds of it. All else
# that a copy takes is about twice its fork.
_FORK_SHARE, _MOST_CREDIT = 0.03, 0.05
_LONGEST_GAP_SECONDS = 1.0


class Parked:
    """The variables at one moment, in a stopped process. It lasts while anyone holds it."""

    def __init__(self, copies: "Copies", process: Process, said: Message) -> None:
        self.process = process
        self.gone: str | None = None  # completes "This cannot be undone, because ..."
        #: How many sockets the worker had that this copy has not. It is the worker's own word.
        self.connections = _count(said.get("connections"))
        #: The cells that have begun since, with no newer copy: their numbers, and whom to tell
        #: if a crash takes them back.
        self.cells_since: list[tuple[int, Callable[[], None]]] = []
        self.holders = 0
        self.made_at = time.monotonic()
        self._copies = copies

    def hold(self) -> "Parked":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._copies.discard(self, "its copy of the variables was dropped")


class Copies:
    def __init__(
        self,
        confinement: Confinement,
        connect: Callable[[socket.socket], Process],
        on_stuck: Callable[[str], object],
        on_gone: Callable[[], None],
    ) -> None:
        self.latest: Parked | None = None  # what a crash goes back to
        self.is_current = False  # Nothing has changed since `latest`.
        self.wanted = False  # The last cell needed one, so the next probably will.
        #: Undo is on, so `latest` stays when it falls behind, and copies last for many cells.
        self.serve_undo = False
        self.failure: str | None = None  # why the last cell got none
        self._confinement = confinement
        self._connect = connect
        self._on_stuck, self._on_gone = on_stuck, on_gone
        self._shares_connections = False  # of `latest`
        self._credit, self._made_at = _MOST_CREDIT, 0.0
        self._all: set[Parked] = set()
        self._discarding = Tasks()

    @property
    def are_held(self) -> bool:
        return bool(self._all)

    @property
    def take_too_long(self) -> bool:
        """Whether forks have had more than their share of late."""
        return self._earned() < 0 and time.monotonic() < self._made_at + _LONGEST_GAP_SECONDS

    def _earned(self) -> float:
        return min(self._credit + _FORK_SHARE * (time.monotonic() - self._made_at), _MOST_CREDIT)

    async def make(
        self, original: Process, patience: float | None, *, lasting: bool, is_hurried: bool
    ) -> Parked:
        """Have a copy of the process as it is now, stopped and out of the worker's reach.

        A `lasting` one has no connections, since it would keep open those that a cell closes.
        If it `is_hurried`, a worker that is slow to answer is killed.
        Raises OSError if none can be made. The worker is then as it was.
        """
        lasting |= self.serve_undo
        if self.latest and self.is_current and not (lasting and self._shares_connections):
            return self.latest
        if not self.serve_undo:
            self.drop()
        was_quiet = original.quiet
        request = {"op": "copy", "patience": patience, "keeps_connections": not lasting}
        copy, said = await self._fork(
            original, request, self._on_stuck if is_hurried else lambda _: None
        )
        self._all.add(parked := Parked(self, copy, said))
        self._make_latest(parked, is_current=was_quiet and original.quiet)
        self._shares_connections = not lasting
        seconds = said.get("seconds")
        cost = seconds if isinstance(seconds, float) and 0 < seconds < COPY_SECONDS else 0.0
        self._credit, self._made_at = max(self._earned(), 0) - cost, time.monotonic()
        return parked

    def _make_latest(self, parked: Parked, *, is_current: bool) -> None:
        parked.hold()
        self.drop()
        self.latest, self.is_current = parked, is_current

    async def take(self, parked: Parked) -> Process | None:
        """Return a stopped process with those variables, or None if they are gone.

        It is a copy of the copy if anyone else holds that. Nothing else may be running.
        """
        if not parked.gone and parked.holders > (parked is self.latest):
            with suppress(OSError, WorkerLost):
                return await self._copy_dormant(parked)
        if parked.gone or parked.process.lost:
            return None
        self._forget(parked, "its copy of the variables could not be copied again, and is in use")
        return parked.process

    def has_taken_over(self, parked: Parked, process: Process) -> None:
        """The running process is now that copy's equal."""
        if parked.gone:
            self.drop()
        else:
            self._make_latest(parked, is_current=process.quiet)
            self._shares_connections = False
            parked.cells_since.clear()

    async def _copy_dormant(self, parked: Parked) -> Process:
        dormant = parked.process
        assert dormant.parking is not None
        await self._confinement.unpark(dormant.parking)
        dormant.link.resume()
        try:
            copy, _ = await self._fork(
                dormant, {"op": "copy"}, lambda reason: dormant.lose(WorkerLost(reason))
            )
        finally:
            dormant.link.pause()
            dormant.parking = await self._park(dormant.pid)
        return copy

    async def _fork(
        self, original: Process, request: Message, on_stuck: Callable[[str], object]
    ) -> tuple[Process, Message]:
        stuck = asyncio.get_running_loop().call_later(
            COPY_SECONDS, on_stuck, f"did not fork within {COPY_SECONDS:.0f} s"
        )
        connection = None
        try:
            connection = await self._confinement.open_channel()
            said = (await original.request(request)).message["content"]
            if said.get("status") != "ok":
                raise OSError(text_of(said.get("evalue"), 200))
            async with asyncio.timeout(COPY_SECONDS):
                pid = await self._confinement.claim(connection)
            parking = await self._park(pid)
            copy, connection = self._connect(connection), None
        except ProviderError as error:  # If the broker has died, the next request finds out.
            raise OSError(f"The worker cannot be copied. {error}") from None
        finally:
            stuck.cancel()
            if connection:
                connection.close()
        copy.pid, copy.parking, copy.is_dormant = pid, parking, True
        copy.tools, copy.told = original.tools, original.told
        return copy, said

    async def _park(self, pid: int) -> int:
        return int(await self._confinement.ask("park", pids=[pid], spare=[], is_copy=True) or 0)

    def fall_behind(self, *, is_needed: bool = False) -> None:
        """Call this whenever the variables may change. `is_needed` keeps it as a checkpoint."""
        self.is_current = False
        if not (is_needed or self.serve_undo):
            self.drop()

    def drop(self) -> None:
        if latest := self.latest:
            self.latest, self.is_current = None, False
            latest.release()

    def note_exit(self, pid: int, status: int, loss: WorkerLost) -> None:
        """Pid 0 is the broker. Only it and Linux can kill a parked process, both for memory."""
        gave_way = pid and status == -signal.SIGKILL
        for parked in [one for one in self._all if pid in (0, one.process.pid)]:
            parked.process.lose(loss)
            self.discard(parked, GAVE_WAY if gave_way else f"its copy of the worker {loss}")
            self._on_gone()

    def discard(self, parked: Parked, why: str) -> None:
        if not parked.gone:
            self._forget(parked, why)
            self.discard_process(parked.process)

    def discard_process(self, process: Process) -> None:
        self._discarding.start(self._discard(process))

    def _forget(self, parked: Parked, why: str) -> None:
        parked.gone = why
        self._all.remove(parked)
        if parked is self.latest:
            self.latest, self.is_current = None, False

    async def _discard(self, copy: Process) -> None:
        try:
            await asyncio.sleep(_DISCARD_SECONDS)
            assert copy.parking is not None
            with suppress(ProviderError):
                await self._confinement.discard(copy.parking)
        finally:
            copy.link.close()

    async def close(self) -> None:
        """Closing the confinement kills them."""
        for parked in list(self._all):
            self._forget(parked, "its worker has ended")
            parked.process.link.close()
        await self._discarding.finish()


def _count(said: object) -> int:
    return said if type(said) is int and 0 <= said < 2**31 else 0
