"""A function of the program that owns the session, as cell code sees it."""

import asyncio
import dis
import inspect
import sys
from types import FrameType
from typing import Any

from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import variables
from pysb_kernel.worker.outbox import Outbox
from pysb_kernel.worker.shell_guard import ShellGuard

_AWAIT, _CACHE = dis.opmap["GET_AWAITABLE"], dis.opmap["CACHE"]


class ToolError(Exception):
    """The host's function failed, or its arguments or result are not data."""


class _Shown(str):
    """An annotation or a default, which crosses only as its text."""

    __repr__ = str.__str__


def bind(shell: Any, tools: Message, outbox: Outbox, guard: ShellGuard) -> None:
    """They are hidden, as the shell's own names are, so no snapshot tries to hold them."""
    names = {name: _tool(name, told, outbox, guard) for name, told in tools.items()}
    shell.push({"ToolError": ToolError} | names, interactive=False)


def _tool(name: str, told: Message, outbox: Outbox, guard: ShellGuard) -> Any:
    def ask(args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if outbox.channel is None:
            raise ToolError("a child process cannot call a host tool")
        with guard.kernel_work():
            arguments, buffers = variables.encode((args, kwargs), "data")
            question = {"op": "tool", "name": name, "arguments": arguments}
            answer = outbox.channel.ask(question, buffers)
            if "error" in answer.message:
                raise ToolError(answer.message["error"])
            return variables.decode(answer.message["value"], answer.buffers, "data")

    def tool(*args: object, **kwargs: object) -> Any:
        with guard.kernel_work():
            is_awaited = _awaits_the_result(sys._getframe(1))
        return asyncio.to_thread(ask, args, kwargs) if is_awaited else ask(args, kwargs)

    vars(tool)["__signature__"] = _signature(told)
    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = told["doc"]
    return tool


def _awaits_the_result(caller: FrameType) -> bool:
    """Both `tool()` and `await tool()` must work, and a result such as None cannot be awaited."""
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    return following.lstrip(bytes([_CACHE]))[:1] == bytes([_AWAIT])


def _signature(told: Message) -> inspect.Signature | None:
    def shown(text: str | None) -> Any:
        return inspect.Parameter.empty if text is None else _Shown(text)

    if told["parameters"] is None:
        return None
    parameters = [
        inspect.Parameter(name, kind, default=shown(default), annotation=shown(annotation))
        for name, kind, default, annotation in told["parameters"]
    ]
    return inspect.Signature(parameters, return_annotation=shown(told["returns"]))
