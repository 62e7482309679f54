"""The data-only codec, for values that leave a less trusted worker.

A value becomes JSON and raw buffers, ready for one frame. None, booleans, short strings, 64-bit
integers and finite floats stand for themselves; all else is a list, `[tag, *parts]`. A tag picks a
builder from a fixed table, so decoding never calls or imports anything that the sender names.
The format has no references: each buffer is read once, and a value cannot outgrow its encoding.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from pysb_kernel.wire import frames, values_python, values_records
from pysb_kernel.wire.frames import Buffer
from pysb_kernel.wire.values_stream import (
    Builder,
    Encoder,
    MalformedValue,
    Reader,
    Unencodable,
    Writer,
    exactly,
)

__all__ = ["MalformedValue", "Unencodable", "decode", "encode"]

VERSION = 1

# Imported only when a value or a tag belongs to them.
_LIBRARIES = {"numpy": "numpy", "pandas": "pandas", "pyarrow": "arrow", "polars": "polars"}
# JSON with more items travels in a buffer, so that nobody parses it who only passes it on.
_MAX_INLINE_ITEMS = 20_000


def encode(
    value: object, refer: Callable[[Any], int] | None = None
) -> tuple[dict[str, Any], list[Buffer]]:
    """Return JSON and buffers. Large buffers are read-only views of the value's own memory.

    With `refer`, an object that would not come back as itself crosses as the number that it gives.
    """
    writer = Writer(functools.partial(_encoder_for, refer))
    try:
        encoded = {"version": VERSION, "value": writer.value(value)}
        if writer.items <= _MAX_INLINE_ITEMS:
            return encoded, writer.finish()
        return {"version": VERSION}, [*frames.encode(encoded), *writer.finish()]
    except RecursionError:
        raise Unencodable("it is nested too deeply for the stack that is left") from None
    except frames.FrameError as error:
        raise Unencodable(f"{error}; send it in parts, or as an array") from None


def decode(
    encoded: object, buffers: Sequence[Buffer] = (), resolve: Callable[[int], Any] | None = None
) -> Any:
    """Rebuild a value from hostile input. An array may take over a buffer that is writable.

    `resolve` gives what stands for a number of the sender's `refer`.
    """
    try:
        if encoded == {"version": VERSION}:
            encoded, buffers = frames.decode(buffers[0]).message, buffers[1:]
        if not isinstance(encoded, dict) or encoded.keys() != {"version", "value"}:
            raise MalformedValue("the data is not an encoded value")
        if encoded["version"] != VERSION:
            raise MalformedValue(f"the value's format is not version {VERSION}")
        reader = Reader(functools.partial(_builder_for, resolve), buffers)
        value = reader.value(encoded["value"])
        reader.finish()
    except MalformedValue:
        raise
    except ImportError as error:
        raise MalformedValue(f"the value needs a package that is missing: {error}") from None
    except Exception as error:  # Each constructor refuses bad parts in its own way.
        reason = f"{type(error).__name__}: {str(error)[:200]!a}"
        raise MalformedValue(f"the value is damaged ({reason})") from None
    return value


def _rows_for(library: str) -> Any:
    return importlib.import_module(f"pysb_kernel.wire.values_{library}")


def _encoder_for(refer: Callable[[Any], int] | None, kind: type) -> Encoder:
    encoder = values_python.encoder_for(kind)
    library = _LIBRARIES.get(str(kind.__module__).partition(".")[0])
    if encoder is None and library:
        encoder = _rows_for(library).encoder_for(kind)
    if encoder is None and refer and not _is_bare_named_tuple(kind):
        return lambda writer, value: ["reference", refer(value)]
    if encoder := encoder or values_records.encoder_for(kind):
        return encoder
    base = next((base for base in kind.__mro__ if base in values_python.ENCODERS), None)
    cure = f"a plain {base.__name__}" if base else "dicts, lists, strings, numbers or arrays"
    raise Unencodable(f"its type, {kind.__qualname__}, is not data; convert it to {cure}")


def _is_bare_named_tuple(kind: type) -> bool:
    names = values_records.field_names(kind)
    return bool(names) and all(name[0] == "_" or name in (names or ()) for name in vars(kind))


def _builder_for(resolve: Callable[[int], Any] | None, tag: str) -> Builder:
    if tag == "reference" and resolve:
        return lambda reader, number: resolve(exactly(int, number))
    library = tag.partition(".")[0]
    own = values_python.BUILDERS | values_records.BUILDERS
    builders = _rows_for(library).BUILDERS if library in _LIBRARIES.values() else own
    builder: Builder | None = builders.get(tag)
    if builder is None:
        raise MalformedValue(f"the value has an unknown tag, {tag[:40]!a}")
    return builder
