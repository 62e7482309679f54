"""Takes variables out of the namespace and puts them in: all of them, or none."""

import contextvars
import ctypes
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pysb_kernel.wire.frames import Buffer, Message
from pysb_kernel.worker.cells import describe
from pysb_kernel.worker.snapshot_reader import load_snapshot


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


# Restored functions must see the receiver's variables, not a copy of the sender's.
_RECEIVERS_NAMESPACE = Call(vars, Call(importlib.import_module, "__main__"))


class CannotCross(Exception):
    """Says which variable, and why."""


def require(namespace: dict[str, Any], names: Sequence[str], label: str = "") -> None:
    if missing := [name for name in names if name not in namespace]:
        raise CannotCross(f"{label}there is no variable {', '.join(map(repr, missing))}")


def export(namespace: dict[str, Any], names: Sequence[str], codec: str) -> tuple[Any, list[Buffer]]:
    require(namespace, names)
    chosen = {name: namespace[name] for name in names}
    try:
        return encode(chosen, codec)
    except Exception as error:
        found = problems(chosen, codec)
        reasons = [f"{name!r} cannot cross: {why}" for name, why in found.items()]
        raise CannotCross("; ".join(reasons) or describe(error)) from None


def _reduce_context_variable(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    """A library's is found again by its name there. A cell's is made anew."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is variable and module_name not in ("__main__", "__mp_main__", "builtins"):
                return getattr, (Call(importlib.import_module, module_name), name)
    make: Callable[..., object] = functools.partial(contextvars.ContextVar, variable.name)
    with suppress(LookupError):
        make = functools.partial(make, default=contextvars.Context().run(variable.get))
    return make, ()


def problems(variables: dict[str, Any], codec: str) -> dict[str, str]:
    found = {}
    for name, value in variables.items():
        try:
            encode(value, codec)
        except Exception as error:
            found[name] = describe(error)
    return found


def encode(value: object, codec: str) -> tuple[Any, list[Buffer]]:
    if codec == "data":
        from pysb_kernel.wire import values

        tree, buffers = values.encode(value)
        return tree, list(buffers)
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            # cloudpickle would silently turn an open file into a copy of its text.
            if isinstance(obj, io.TextIOWrapper):
                raise pickle.PicklingError("an open file cannot be pickled")
            if isinstance(obj, ctypes.CDLL):  # It would be saved, and then fail the whole restore.
                raise pickle.PicklingError("a loaded library cannot be pickled")
            if codec == "snapshot" and type(obj) is contextvars.ContextVar:
                return _reduce_context_variable(obj)
            return super().reducer_override(obj)

    large: list[Buffer] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        stays_inline = buffer.raw().nbytes < 2**20
        if not stays_inline:
            large.append(buffer.raw())
        return stays_inline

    stream = io.BytesIO()
    pickler = Pickler(stream, protocol=5, buffer_callback=set_aside)
    if codec == "snapshot":
        pickler.globals_ref[id(vars(sys.modules["__main__"]))] = _RECEIVERS_NAMESPACE
    pickler.dump(value)
    return None, [stream.getbuffer(), *large]


def decode(value: Any, buffers: Sequence[Buffer], codec: str) -> Any:
    """The host names the codec; what a less trusted worker wrote is only ever read as data."""
    if codec == "data":
        from pysb_kernel.wire import values

        return values.decode(value, buffers)
    return pickle.loads(buffers[0], buffers=buffers[1:])


def absorb(namespace: dict[str, Any], request: Message, buffers: Sequence[Buffer]) -> Message:
    """Bind the names that the host asked for, and no others. With none, read a snapshot."""
    before, context = dict(namespace), contextvars.copy_context()
    skipped: dict[str, str] = {}

    def put_back(names: Iterable[str]) -> None:
        """Unpickling a snapshot's functions binds their globals as it goes."""
        for name in list(names):
            namespace.pop(name, None)
            namespace.update({name: before[name]} if name in before else {})

    try:
        if request["names"] is None:
            chosen, skipped = context.run(load_snapshot, buffers)
        else:
            found = context.run(decode, request["value"], buffers, request["codec"])
            chosen = {name: found[name] for name in request["names"]}
    except BaseException as error:
        put_back(namespace.keys() | before.keys())
        reason = f"{type(error).__name__}: {describe(error)}"
        raise CannotCross(f"the values could not be read ({reason})") from None
    put_back(skipped)
    namespace.update(chosen)
    for variable, value in context.items():  # A snapshot's settings.
        variable.set(value)
    return {"names": list(chosen), "skipped": skipped}
