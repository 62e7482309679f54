"""A worker's parked copy: the checkpoint to go back to, or the state for a fork cell."""

import asyncio
import socket
from collections.abc import Callable
from typing import NamedTuple

from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.process import Process
from pysb_kernel.session.services import Tasks
from pysb_kernel.wire.messages import text_of
from pysb_providers.errors import ProviderError

# A worker that takes longer to fork is taken to be stuck.
COPY_SECONDS = 30.0
_DISCARD_SECONDS = 0.005


class Copy(NamedTuple):
    process: Process
    parking: int


class Copies:
    def __init__(
        self,
        confinement: Confinement,
        connect: Callable[[socket.socket], Process],
        on_stuck: Callable[[str], None],
    ) -> None:
        self.parked: Copy | None = None
        self._confinement = confinement
        self._connect = connect
        self._on_stuck = on_stuck
        self._discarding = Tasks()

    async def park(self, original: Process) -> None:
        """Have a copy of the process as it is now, stopped and out of the worker's reach."""
        if self.parked and not self.parked.process.lost and original.quiet:
            return
        self.drop()
        try:
            connection = await self._confinement.open_channel()
        except ProviderError as error:  # The worker itself is well, and keeps its variables.
            raise OSError(f"The worker cannot be copied. {error}") from None
        try:
            pid = await self._fork(original, connection)
            parking = await self._confinement.park([pid])
        except BaseException:
            connection.close()
            raise
        process = self._connect(connection)
        process.pid, process.tools, process.told = pid, original.tools, original.told
        self.parked = Copy(process, parking)

    async def _fork(self, original: Process, connection: socket.socket) -> int:
        stuck = asyncio.get_running_loop().call_later(
            COPY_SECONDS, self._on_stuck, f"did not fork within {COPY_SECONDS:.0f} s"
        )
        try:
            content = (await original.request({"op": "copy"})).message["content"]
            if content.get("status") != "ok":
                raise OSError(text_of(content.get("evalue"), 200))
            return await asyncio.wait_for(self._confinement.claim(connection), COPY_SECONDS)
        finally:
            stuck.cancel()

    def take(self) -> Copy | None:
        """Hand the copy over, still parked, if there is one and it lives."""
        copy, self.parked = self.parked, None
        return None if copy is None or copy.process.lost else copy

    def drop(self) -> None:
        """Call this whenever the copy may have fallen behind the process."""
        if copy := self.parked:
            self.parked = None
            self._discarding.start(self._discard(copy))

    async def _discard(self, copy: Copy) -> None:
        try:
            # The broker waits for it to die, which must not hold up the cell's reply.
            await asyncio.sleep(_DISCARD_SECONDS)
            await self._confinement.discard(copy.parking)
        finally:
            copy.process.link.close()

    async def close(self) -> None:
        self.drop()
        await self._discarding.finish()
