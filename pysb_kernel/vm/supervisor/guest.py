"""A running machine in the supervisor's loop: its files are served, and its agent can be asked."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from pysb_kernel.vm.streams import Streams
from pysb_kernel.vm.supervisor import claims, fuse
from pysb_kernel.vm.supervisor.file_service import FileService
from pysb_kernel.wire.frames import Frame, FrameError, Message
from pysb_providers.errors import ProviderError
from pysb_providers.qemu.machine import Machine

#: Gets {"value": a whole number or None} or {"error": a sentence}.
Then = Callable[[Message], None]

# A flood of slow file requests must leave time for deadlines and for the host's word.
_TURN_SECONDS = 0.05


class GuestEnded(ProviderError):
    """The machine has stopped, or has been stopped for what it did or failed to do."""


class Guest:
    """`on_event` gets each frame that is neither a reply nor part of a stream."""

    def __init__(
        self, machine: Machine, service: FileService, on_event: Callable[[Frame], None]
    ) -> None:
        self.machine, self._service, self._on_event = machine, service, on_event
        self._loop = asyncio.get_running_loop()
        #: Gets the reason, once QEMU is dead.
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._numbers = count(1)
        self._replies: dict[int, tuple[Then, asyncio.TimerHandle | None]] = {}
        self._reader = fuse.RequestReader()
        self._requests: Iterator[fuse.FuseRequest] = iter(())
        self._unsent = memoryview(b"")
        self._late_answers: deque[bytes] = deque()
        service.on_ready = self._answer_late
        self._clock_byte = asyncio.Event()
        self.streams = Streams(machine.agent, self._receive, self.end)
        machine.files.setblocking(False)
        self._loop.add_reader(machine.files, self._read_requests)
        self._loop.add_reader(machine.clock, self._read_clock)

    async def wait(self, seconds: float, what: str, event: asyncio.Event) -> None:
        """End the machine unless `event` is set in time. `what` follows "it did not"."""
        waiting: asyncio.Future[Any] = asyncio.create_task(event.wait())
        try:
            await asyncio.wait(
                [waiting, self.ended], timeout=seconds, return_when="FIRST_COMPLETED"
            )
        finally:
            waiting.cancel()
        if not event.is_set():
            self.end(f"it did not {what} within {seconds} s")
            raise GuestEnded(self.ended.result())

    async def hear_init(self, seconds: float) -> None:
        await self.wait(seconds, "start", self._clock_byte)
        self._clock_byte.clear()

    async def refresh(self, seconds: float) -> None:
        """Return when the guest has a new seed and the time."""
        with suppress(OSError):
            self.machine.send_time_and_seed(first=True)
        await self.hear_init(seconds)
        self.correct_clock()  # That time has waited while QEMU was loading.

    def correct_clock(self) -> None:
        with suppress(OSError):
            self.machine.send_time_and_seed(first=False)

    def ask(self, operation: str, arguments: Message, seconds: float | None, then: Then) -> None:
        """Call `then` with the outcome, in its place among the events, or else end the machine."""
        number = next(self._numbers)
        overdue = f"it did not answer within {seconds} s"
        timer = self._loop.call_later(seconds, self.end, overdue) if seconds else None
        self._replies[number] = (then, timer)
        self.streams.port.send({"op": operation, "number": number, "arguments": arguments})

    def tell(self, operation: str, arguments: Message) -> None:
        self.streams.port.send({"op": operation, "arguments": arguments})

    @property
    def is_idle(self) -> bool:
        """No part of a file request or of its answer is on its way."""
        return self._reader.idle and not self._unsent and self.machine.has_quiet_ports()

    def end(self, reason: str | None = None) -> None:
        if self.ended.done():
            return
        self.streams.port.close()
        self._loop.remove_reader(self.machine.clock)
        self._loop.remove_reader(self.machine.files)
        self._loop.remove_writer(self.machine.files)
        self.machine.kill()
        said = self.machine.last_words()
        self.machine.close()
        self.ended.set_result((reason or "QEMU ended") + (f". It said:\n{said}" if said else "."))
        for number in list(self._replies):
            self._settle(number, {"error": f"The virtual machine ended: {self.ended.result()}"})

    def _receive(self, frame: Frame) -> None:
        message = frame.message
        if message.get("event") != "reply":
            return self._on_event(frame)
        outcome: Message = {"value": None}
        if "error" in message:
            outcome = {"error": claims.sentence(message, "error")}
        elif message.get("value") is not None:
            outcome = {"value": claims.number(message, "value")}
        if (number := claims.number(message, "number")) not in self._replies:
            raise FrameError("a reply answers no request")
        return self._settle(number, outcome)

    def _settle(self, number: int, outcome: Message) -> None:
        then, timer = self._replies.pop(number)
        if timer:
            timer.cancel()
        then(outcome)

    def _read_clock(self) -> None:
        with suppress(OSError):
            if self.machine.clock.recv(4096):
                return self._clock_byte.set()
        return self.end()

    def _read_requests(self) -> None:
        try:
            data = self.machine.files.recv(2**18)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            return self.end()
        self._requests = self._reader.feed(data)
        if not self._answer_requests() and not self.ended.done():
            self._write_before_reading()
        return None

    def _write_before_reading(self) -> None:
        """Nothing more is read until the answers that are held have gone."""
        self._loop.remove_reader(self.machine.files)
        self._loop.add_writer(self.machine.files, self._write_answers)

    def _answer_late(self, request: fuse.FuseRequest) -> None:
        if not self.ended.done():
            self._late_answers.append(self._service.answer(request))
            self._write_before_reading()

    def _write_answers(self) -> None:
        if self._answer_requests():
            self._loop.remove_writer(self.machine.files)
            self._loop.add_reader(self.machine.files, self._read_requests)

    def _answer_requests(self) -> bool:
        """Return whether all that has arrived is answered."""
        deadline = self._loop.time() + _TURN_SECONDS
        try:
            while self._loop.time() < deadline:
                while self._unsent:
                    self._unsent = self._unsent[self.machine.files.send(self._unsent) :]
                if self._late_answers:
                    self._unsent = memoryview(self._late_answers.popleft())
                elif request := next(self._requests, None):
                    self._unsent = memoryview(self._service.answer(request))
                else:
                    return True
        except BlockingIOError:
            pass
        except OSError:
            self.end()
        except fuse.ProtocolError as error:
            self.end(str(error))
        return False
