"""The host's end of the line to the broker: requests, their replies, and the broker's events."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.link import Link
from pysb_providers.errors import ProviderError

#: (refusal, may it be allowed?) -> allow it now? Its syscall waits for the answer.
OnRefusal = Callable[[Refusal, bool], Awaitable[bool]]
#: (the limit's key, a sentence). The running processes are frozen until `kill_running`.
OnBreach = Callable[[str, str], None]
#: (pid, status as `Popen.returncode` has it). Pid 0: the broker died, and all is killed.
OnExit = Callable[[int, int], None]

_GONE = "The broker has ended, and the worker with it."


class BrokerClient:
    def __init__(
        self, control: socket.socket, on_refusal: OnRefusal, on_breach: OnBreach, on_exit: OnExit
    ) -> None:
        self._on_refusal, self._on_breach, self._on_exit = on_refusal, on_breach, on_exit
        self._loop = asyncio.get_running_loop()
        #: The first worker's pid. It is the reply to a request numbered 0 that is never sent.
        self.ready: asyncio.Future[int] = self._loop.create_future()
        self._replies: dict[int, asyncio.Future[Any]] = {0: self.ready}
        self.provider = ""
        self._numbers = count(1)
        self._deciding: dict[int, asyncio.Future[bool]] = {}
        self._started = self._closed = self._has_touched_files = False
        self._link = Link(control.dup(), self._loop, self._receive, self._lost)
        self._link.resume()

    async def ask(self, operation: str, **arguments: object) -> Any:
        if self._closed:
            raise ProviderError(_GONE)
        number = next(self._numbers)
        reply = self._replies[number] = self._loop.create_future()
        self._link.send({"op": operation, "number": number, "arguments": arguments})
        return await reply

    def tell(self, operation: str, **arguments: object) -> None:
        self._link.send({"op": operation, "arguments": arguments})

    def take_news_of_files(self) -> bool:
        """Whether the broker has touched a file since the last time, or has ended."""
        # That news was sent before the worker's reply, but on another socket.
        while self._link.poll():
            pass
        has_touched, self._has_touched_files = self._has_touched_files, False
        return has_touched or self._closed

    def close(self) -> None:
        self._closed = True
        if self._loop.is_closed():
            return
        self._link.close()
        for decision in self._deciding.values():
            decision.cancel()
        while self._replies:
            if not (reply := self._replies.popitem()[1]).done():
                reply.set_exception(ProviderError(_GONE))

    def _lost(self, fault: str | None) -> None:
        self.close()
        if self._started:
            self._on_exit(0, -signal.SIGKILL)

    def _receive(self, frame: Frame) -> None:
        message = frame.message
        match message["event"]:
            case _ if self._closed:
                pass
            case "reply":
                self._settle(message)
            case "refusal":
                self._decide(message["hold"], Refusal(**message["refusal"]), message["held"])
            case "withdrawn":
                if decision := self._deciding.get(message["hold"]):
                    decision.cancel()
            case "files":
                self._has_touched_files = True
            case "breach":
                self._loop.call_soon(self._on_breach, message["key"], message["detail"])
            case "exit":
                # After the replies that came first, so that the pid is known to its listener.
                self._loop.call_soon(self._on_exit, message["pid"], message["status"])

    def _settle(self, message: Message) -> None:
        reply = self._replies.pop(message["number"])
        self._started |= "error" not in message
        self.provider = message.get("provider", self.provider)
        if reply.done():
            return
        if "error" in message:
            reply.set_exception(ProviderError(message["error"]))
        else:
            reply.set_result(message["value"])

    def _decide(self, hold: int, refusal: Refusal, held: bool) -> None:
        decision = self._deciding[hold] = asyncio.ensure_future(self._on_refusal(refusal, held))
        decision.add_done_callback(partial(self._decided, hold))

    def _decided(self, hold: int, decision: "asyncio.Future[bool]") -> None:
        del self._deciding[hold]
        allowed: bool | None = False
        try:
            allowed = None if decision.cancelled() else bool(decision.result())
        finally:
            self.tell("decide", hold=hold, allowed=allowed)


async def readable(fd: int, timeout: float | None = None) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    timer = loop.call_later(timeout, ready.set) if timeout else None
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)
        if timer:
            timer.cancel()
