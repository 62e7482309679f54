"""What running code gives back."""

import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.api.outputs import Area, Displays, as_output
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import CellReply
from pysb_kernel.wire.frames import Buffer, Message

# Raised in the caller, these would end its loops or need arguments of their own.
_NOT_MIRRORED = (StopIteration, StopAsyncIteration, BaseExceptionGroup)
_NOT_DATA = ("TypeError",)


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
    """Gathers a cell's messages for its result."""

    def __init__(self, on_output: Callable[[Message], None] | None = None) -> None:
        self._on_output = on_output
        self._area = Area(Displays())
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._failure: Exception | None = None

    def publish(self, kind: str, content: Message, _: Message, __: Sequence[Buffer]) -> None:
        if self._on_output and not self._failure and (output := as_output(kind, content)):
            try:
                self._on_output(output)
            except Exception as error:  # The engine would take it for the worker's fault.
                self._failure = error
        if kind == "stream":
            self._streams[content["name"]].append(content["text"])
        self._area.publish(kind, content)

    def result(self, reply: CellReply) -> Result:
        if self._failure:
            raise self._failure
        content = reply.content
        value, problem = _decode(reply)
        error = None
        if content["status"] != "ok":
            error = Failure(content["ename"], content["evalue"], content["traceback"], reply.bases)
        return Result(
            value=value,
            stdout="".join(self._streams["stdout"]),
            stderr="".join(self._streams["stderr"]),
            outputs=self._area.to_json(),
            error=error,
            denials=reply.denials,
            usage=reply.usage,
            profile=reply.profile,
            provider=reply.provider,
            execution_count=content["execution_count"],
            value_problem=problem,
        )


def _decode(reply: CellReply) -> tuple[Any, str | None]:
    if reply.value is None:
        return None, reply.value_problem
    from pysb_kernel.wire import values

    try:
        return values.decode(reply.value.value, reply.value.buffers), None
    except ValueError as error:
        return None, str(error)
