"""Questions on the stdin channel: a cell's `input()`, and the host's own about a denial."""

import asyncio
from weakref import WeakValueDictionary

from pysb_kernel.jupyter.sockets import Channel, Request

_Client = tuple[bytes, ...]


class Prompts:
    """One at a time for a client, so that an answer for a cell is never taken for an acceptance."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turns: WeakValueDictionary[_Client, asyncio.Lock] = WeakValueDictionary()
        self._open: dict[_Client, tuple[str, asyncio.Future[str]]] = {}
        channel.listen(self._on_reply)

    async def read_line(self, request: Request, prompt: str, password: bool = False) -> str:
        client = tuple(request.idents)
        turn = self._turns.setdefault(client, asyncio.Lock())
        async with turn:
            self._channel.poll()  # Answers to abandoned prompts are dropped.
            content = {"prompt": prompt, "password": password}
            prompt_id = self._channel.send("input_request", content, request.header, request.idents)
            answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            self._open[client] = prompt_id, answer
            try:
                return await answer
            finally:
                del self._open[client]

    def _on_reply(self, reply: Request) -> None:
        if reply.kind != "input_reply" or tuple(reply.idents) not in self._open:
            return
        prompt_id, answer = self._open[tuple(reply.idents)]
        answered = reply.message["parent_header"]
        is_stale = answered.get("msg_type") == "input_request" and answered["msg_id"] != prompt_id
        if not is_stale and not answer.done():
            answer.set_result(str(reply.content.get("value", "")))
