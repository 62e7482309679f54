"""Functions that a session's owner exposes to cell code. Only data crosses, both ways."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Frame, Message


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    profiles: Collection[str] | None  # None opens it to every profile

    @functools.cached_property
    def description(self) -> Message:
        """For `help`. A default's value stays here unless it is a number: it may be a key."""
        told = {"doc": inspect.getdoc(self.function) or "", "parameters": None}
        try:
            signature = inspect.signature(self.function)
        except (TypeError, ValueError):
            return told
        parameters = [
            [one.name, int(one.kind), _default(one.default), _annotation(one.annotation)]
            for one in signature.parameters.values()
        ]
        return told | {
            "parameters": parameters,
            "returns": _annotation(signature.return_annotation),
        }


def _default(value: object) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if value is None or type(value) in (bool, int, float) else "..."


def _annotation(value: object) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    return value if isinstance(value, str) else inspect.formatannotation(value)


class Tools:
    def __init__(self, log: DecisionLog) -> None:
        self._log = log
        self._tools: dict[str, Tool] = {}
        #: That of whoever asked for the running cell. Each call gets a copy.
        self.context = contextvars.Context()

    def add(self, name: str, tool: Tool) -> None:
        self._tools[name] = tool

    def open_to(self, profile: str, pin: str | None) -> dict[str, Message]:
        """The tools' names and descriptions. Pinned text gains none by naming another profile."""
        return {
            name: tool.description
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
            calling = _call(self._tools[name].function, args, kwargs)
            result = await asyncio.create_task(calling, context=self.context.copy())
            value, buffers = values.encode(result)
        except Exception as error:
            return Frame({"error": f"{name} failed: {type(error).__name__}: {error}"})
        return Frame({"value": value}, buffers)


async def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        if inspect.iscoroutinefunction(function):
            result = function(*args, **kwargs)
        else:
            result = await asyncio.to_thread(function, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:  # It would stop the loop of the session.
        raise RuntimeError(f"it exited with {error.code!r}") from None
