"""Functions that a session's owner exposes to cell code. Only data crosses, both ways."""

import asyncio
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Frame


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    profiles: Collection[str] | None  # None opens it to every profile


class Tools:
    def __init__(self, log: DecisionLog) -> None:
        self._log = log
        self._tools: dict[str, Tool] = {}

    def add(self, name: str, tool: Tool) -> None:
        self._tools[name] = tool

    def open_to(self, profile: str, pin: str | None) -> dict[str, str]:
        """The tools' names and descriptions. Pinned text gains none by naming another profile."""
        return {
            name: inspect.getdoc(tool.function) or ""
            for name, tool in self._tools.items()
            if tool.profiles is None or {profile, pin or profile}.issubset(tool.profiles)
        }

    async def call(self, profile: str, pin: str | None, question: Frame) -> Frame:
        from pysb_kernel.wire import values

        name = question.message["name"][:200]
        allowed = name in self.open_to(profile, pin)
        if name in self._tools:  # Or any worker could push the older records out of the log.
            self._log.write("tool", profile=profile, target=name, allowed=allowed)
        if not allowed:
            return Frame({"error": f'Profile "{profile}" has no tool {name!r}.'})
        try:
            # A large value takes seconds to decode, and the loop keeps the cell's deadline.
            encoded = question.message["arguments"], question.buffers
            args, kwargs = await asyncio.to_thread(values.decode, *encoded)
            function = self._tools[name].function
            if inspect.iscoroutinefunction(function):
                result = function(*args, **kwargs)
            else:
                result = await asyncio.to_thread(function, *args, **kwargs)
            if inspect.isawaitable(result):
                result = await result
            value, buffers = values.encode(result)
        except (Exception, SystemExit) as error:  # An exit would stop the loop of the session.
            return Frame({"error": f"{name} failed: {type(error).__name__}: {error}"})
        return Frame({"value": value}, buffers)
