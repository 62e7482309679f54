"""What running code gives back."""

import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import CellReply
from pysb_kernel.wire.frames import Buffer, Message

# Raised in the caller, these would end its loops or need arguments of their own.
_NOT_MIRRORED = (StopIteration, StopAsyncIteration, BaseExceptionGroup)


@dataclass(frozen=True)
class Failure:
    """An exception, as data. `bases` names the built-in classes that it derives from."""

    ename: str
    evalue: str
    traceback: Sequence[str] = ()
    bases: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.ename}: {self.evalue}" if self.evalue else self.ename


@dataclass(frozen=True)
class Result:
    value: Any = None
    """The last expression, if it is data. Otherwise None, and `value_problem` says why."""
    stdout: str = ""
    stderr: str = ""
    outputs: list[Message] = field(default_factory=list, repr=False)
    """As a notebook would hold them."""
    error: Failure | None = None
    denials: list[Denial] = field(default_factory=list)
    usage: Message = field(default_factory=dict, repr=False)
    profile: str | None = None
    provider: str | None = None
    execution_count: int | None = None
    value_problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None

    def unwrap(self) -> Any:
        """Return the value, or raise `SandboxError`."""
        if self.error is None and self.value_problem is None:
            return self.value
        raise _error_for(self)


class SandboxError(Exception):
    """Sandboxed code failed. If it raised a built-in kind of error, this is of that kind too."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self.error = result.error or Failure("TypeError", str(result.value_problem), (), _NOT_DATA)
        self.denials = result.denials
        self.args = (self.error.evalue,)
        self.msg = str(self)  # what a SyntaxError or an ImportError prints

    def __str__(self) -> str:
        untold = [d.message for d in self.denials if d.message not in self.error.evalue]
        return "\n".join([str(self.error), *untold])

    def __reduce__(self) -> tuple[Any, ...]:
        return _error_for, (self.result,)


_NOT_DATA = ("TypeError",)


def _error_for(result: Result) -> SandboxError:
    error = SandboxError(result).error
    for name in (*error.bases, error.ename):
        kind = getattr(builtins, name, None)
        is_error = isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception
        if is_error and not issubclass(kind, _NOT_MIRRORED):  # type: ignore[arg-type]
            return _mirror(kind)(result)
    return SandboxError(result)


@functools.cache
def _mirror(kind: type[Exception]) -> type[SandboxError]:
    return type("SandboxError", (SandboxError, kind), {"__module__": "pysb_kernel"})


class Recorder:
    """Gathers a cell's messages into outputs, as a notebook front end does."""

    def __init__(self, on_output: Callable[[Message], None] | None = None) -> None:
        self._on_output = on_output
        self._outputs: list[Message] = []
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._displays: dict[str, list[Message]] = {}
        self._updates: dict[str, tuple[int, Message]] = {}  # the latest, and how many it covers
        self._clears_at_next_output = False
        self._failure: Exception | None = None

    def publish(self, kind: str, content: Message, _: Message, __: Sequence[Buffer]) -> None:
        if kind == "clear_output":
            self._clears_at_next_output = True
            if not content.get("wait"):
                self._clear()
        elif kind == "update_display_data":
            if shown := self._displays.get(display_id := _display_id(content)):
                self._updates[display_id] = len(shown), content
        elif not kind.startswith("comm_"):
            self._add(kind, content)

    def _clear(self) -> None:
        self._outputs.clear()
        self._displays.clear()
        self._updates.clear()
        self._clears_at_next_output = False

    def _add(self, kind: str, content: Message) -> None:
        if self._clears_at_next_output:
            self._clear()
        output = {"output_type": kind, **content}
        output.pop("transient", None)
        if self._on_output and not self._failure:
            try:
                self._on_output(dict(output))
            except Exception as error:  # The engine would take it for the worker's fault.
                self._failure = error
        if display_id := _display_id(content):
            self._displays.setdefault(display_id, []).append(output)
        if kind == "stream":
            self._streams[content["name"]].append(content["text"])
            if self._outputs and self._outputs[-1].get("name") == content["name"]:
                self._outputs[-1]["text"].append(content["text"])
                return
            output["text"] = [content["text"]]
        self._outputs.append(output)

    def result(self, reply: CellReply) -> Result:
        if self._failure:
            raise self._failure
        for display_id, (count, update) in self._updates.items():
            for output in self._displays[display_id][:count]:
                output.update(data=update["data"], metadata=update["metadata"])
        content = reply.content
        value, problem = _decode(reply)
        error = None
        if content["status"] != "ok":
            error = Failure(content["ename"], content["evalue"], content["traceback"], reply.bases)
        return Result(
            value=value,
            stdout="".join(self._streams["stdout"]),
            stderr="".join(self._streams["stderr"]),
            outputs=[
                {**output, "text": "".join(output["text"])} if "name" in output else output
                for output in self._outputs
            ],
            error=error,
            denials=reply.denials,
            usage=reply.usage,
            profile=reply.profile,
            provider=reply.provider,
            execution_count=content["execution_count"],
            value_problem=problem,
        )


def _display_id(content: Message) -> str:
    return str((content.get("transient") or {}).get("display_id") or "")


def _decode(reply: CellReply) -> tuple[Any, str | None]:
    if reply.value is None:
        return None, reply.value_problem
    from pysb_kernel.wire import values

    try:
        return values.decode(reply.value.value, reply.value.buffers), None
    except ValueError as error:
        return None, str(error)
