"""A function of the program that owns the session, as cell code sees it."""

from typing import Any

from pysb_kernel.worker import variables
from pysb_kernel.worker.outbox import Outbox
from pysb_kernel.worker.shell_guard import ShellGuard


class ToolError(Exception):
    """The host's function failed, or its arguments or result are not data."""


class HostTool:
    def __init__(self, name: str, doc: str, outbox: Outbox, guard: ShellGuard) -> None:
        self.__name__ = name
        self.__doc__ = doc
        self._outbox = outbox
        self._guard = guard

    def __repr__(self) -> str:
        return f"<host tool {self.__name__}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self._outbox.channel is None:
            raise ToolError("a child process cannot call a host tool")
        with self._guard.kernel_work():
            arguments, buffers = variables.encode((args, kwargs), "data")
            question = {"op": "tool", "name": self.__name__, "arguments": arguments}
            answer = self._outbox.channel.ask(question, buffers)
            if "error" in answer.message:
                raise ToolError(answer.message["error"])
            return variables.decode(answer.message["value"], answer.buffers, "data")
