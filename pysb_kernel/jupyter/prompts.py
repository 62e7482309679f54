"""Questions on the stdin channel: a cell's `input()`, and the host's own about a denial."""

import asyncio

from pysb_kernel.jupyter.sockets import Channel, Request
from pysb_kernel.policy.denial import Denial

_SCOPES = {"once": "once", "session": "session", "save": "saved", "saved": "saved"}


class Prompts:
    """One at a time, so that an answer meant for a cell is never taken for an acceptance."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._one_at_a_time = asyncio.Lock()
        self._open: tuple[Request, str, asyncio.Future[str]] | None = None
        channel.listen(self._on_reply)

    async def read_line(self, request: Request, prompt: str, password: bool) -> str:
        async with self._one_at_a_time:
            self._channel.poll()  # Answers to abandoned prompts are dropped.
            content = {"prompt": prompt, "password": password}
            prompt_id = self._channel.send("input_request", content, request.header, request.idents)
            answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            self._open = request, prompt_id, answer
            try:
                return await answer
            finally:
                self._open = None

    async def ask(self, request: Request, denial: Denial) -> str | None:
        prompt = (
            f"{denial.message}. Risk: {denial.risk}.\n"
            "Type once, session or save to allow it; anything else refuses: "
        )
        return _SCOPES.get((await self.read_line(request, prompt, False)).strip().lower())

    def _on_reply(self, reply: Request) -> None:
        if self._open is None or reply.kind != "input_reply":
            return
        request, prompt_id, answer = self._open
        answered = reply.message["parent_header"]
        is_stale = answered.get("msg_type") == "input_request" and answered["msg_id"] != prompt_id
        if reply.idents == request.idents and not is_stale and not answer.done():
            answer.set_result(str(reply.content.get("value", "")))
