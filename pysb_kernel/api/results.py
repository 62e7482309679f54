"""What running code gives back."""

import asyncio
import builtins
import collections
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.api import text
from pysb_kernel.api.outputs import Area, Displays, as_output
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.requests import CellReply, EncodedVariables
from pysb_kernel.store.journal.changes import Change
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


class _Value:
    """Decoded when it is first read, which for a large table takes a while."""

    def __init__(self, encoded: EncodedVariables | None = None, problem: str | None = None) -> None:
        self._encoded = encoded
        self._decoded: tuple[Any, str | None] = None, problem
        self._lock = threading.Lock()

    @property
    def may_be_slow(self) -> bool:
        """Its size does not tell: a few bytes can describe much work."""
        encoded = self._encoded and self._encoded.value
        return isinstance(encoded, dict) and isinstance(encoded.get("value", []), list)

    def read(self) -> tuple[Any, str | None]:
        with self._lock:
            if encoded := self._encoded:
                from pysb_kernel.wire import values

                try:
                    self._decoded = values.decode(encoded.value, encoded.buffers), None
                except ValueError as error:
                    self._decoded = None, str(error)
                self._encoded = None
        return self._decoded

    def __reduce__(self) -> tuple[Any, ...]:
        return _Value, (), {"_decoded": self.read()}


@dataclass(frozen=True)
class Result:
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
    changes: list[Change] = field(default_factory=list)
    """The files that it created, modified or deleted."""
    pages: list[Message] = field(default_factory=list, repr=False)
    _value: _Value = field(default_factory=_Value, repr=False, compare=False)

    @property
    def value(self) -> Any:
        """The last expression, if it is data. Otherwise None, and `value_problem` says why."""
        return self._value.read()[0]

    @property
    def value_problem(self) -> str | None:
        return self._value.read()[1]

    @property
    def text(self) -> str:
        """All that a model should read: the outputs in order, the error and the refusals."""
        shown = [*text.output_text(self.outputs), *map(text.display_text, self.pages)]
        parts = [
            text.plain("\n".join(part.removesuffix("\n") for part in shown)),
            failure_text(self),
        ]
        return "\n".join(filter(None, parts))

    @property
    def images(self) -> list[tuple[str, bytes]]:
        """The type and the bytes of each picture that it showed."""
        return list(filter(None, map(text.image_in, text.bundles(self.outputs))))

    @property
    def ok(self) -> bool:
        return self.error is None

    def unwrap(self) -> Any:
        """Return the value, or raise `SandboxError`."""
        if self.error is None and self.value_problem is None:
            return self.value
        raise _error_for(self)


def failure_text(result: Result) -> str:
    """The error, and the denials, including those that the code caught."""
    error = result.error
    parts = [
        text.error_text(error.ename, error.evalue, error.traceback) if error else "",
        text.denial_text(text.worth_telling(result.denials, result.outputs)),
    ]
    return "\n".join(map(text.plain, filter(None, parts)))


async def unwrapped(result: Result) -> Any:
    """`unwrap`, for code on an event loop."""
    if result._value.may_be_slow:
        await asyncio.to_thread(result._value.read)
    return result.unwrap()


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

    def __init__(self, on_output: Callable[[Message], object] | None = None) -> None:
        self._on_output = on_output
        self._area = Area(Displays())
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._failure: Exception | None = None
        self._unsent: collections.deque[Message] = collections.deque()
        self._sending: asyncio.Task[None] | None = None

    def publish(self, kind: str, content: Message, _: Message, __: Sequence[Buffer]) -> None:
        if self._on_output and not self._failure and (output := as_output(kind, content)):
            self._unsent.append(output)
            if not self._sending or self._sending.done():
                self._sending = asyncio.ensure_future(self._send(self._on_output))
        if kind == "stream":
            self._streams[content["name"]].append(content["text"])
        self._area.publish(kind, content)

    async def _send(self, on_output: Callable[[Message], object]) -> None:
        try:
            while self._unsent:
                if inspect.isawaitable(sent := on_output(self._unsent.popleft())):
                    await sent
        except Exception as error:
            self._failure = error

    async def drain(self) -> None:
        """Wait until `on_output` has seen every output, and raise what it raised."""
        if self._sending:
            await self._sending
        if self._failure:
            raise self._failure

    def result(self, reply: CellReply) -> Result:
        content = reply.content
        error = None
        if content["status"] != "ok":
            error = Failure(content["ename"], content["evalue"], content["traceback"], reply.bases)
        payloads = content.get("payload") or ()
        return Result(
            stdout="".join(self._streams["stdout"]),
            stderr="".join(self._streams["stderr"]),
            outputs=self._area.to_json(),
            error=error,
            denials=reply.denials,
            usage=reply.usage,
            profile=reply.profile,
            provider=reply.provider,
            execution_count=content["execution_count"],
            changes=list(reply.changes),
            pages=[one["data"] for one in payloads if one.get("source") == "page"],
            _value=_Value(reply.value, reply.value_problem),
        )
