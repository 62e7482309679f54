"""The data-only codec, for values that leave a less trusted worker.

A value becomes JSON and raw buffers, ready for one frame. None, booleans, short strings, 64-bit
integers and finite floats stand for themselves; all else is a list, `[tag, *parts]`. A tag picks a
builder from a fixed table, so decoding never calls or imports anything that the sender names.
The format has no references: each buffer is read once, and a value cannot outgrow its encoding.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from pysb_kernel.wire import values_python
from pysb_kernel.wire.frames import Buffer
from pysb_kernel.wire.values_stream import (
    Builder,
    Encoder,
    MalformedValue,
    Reader,
    Unencodable,
    Writer,
)

__all__ = ["MalformedValue", "Unencodable", "decode", "encode"]

VERSION = 1

# Imported only when a value or a tag belongs to them.
_LIBRARIES = {"numpy": "pysb_kernel.wire.values_numpy", "pandas": "pysb_kernel.wire.values_pandas"}


def encode(value: object) -> tuple[dict[str, Any], list[Buffer]]:
    """Return JSON and buffers. Large buffers are read-only views of the value's own memory."""
    writer = Writer(_encoder_for)
    try:
        node = writer.value(value)
    except RecursionError:
        raise Unencodable("it is nested too deeply for the stack that is left") from None
    return {"version": VERSION, "value": node}, writer.finish()


def decode(encoded: object, buffers: Sequence[Buffer] = ()) -> Any:
    """Rebuild a value from hostile input. An array may take over a buffer that is writable."""
    if not isinstance(encoded, dict) or encoded.keys() != {"version", "value"}:
        raise MalformedValue("the data is not an encoded value")
    if encoded["version"] != VERSION:
        raise MalformedValue(f"the value's format is not version {VERSION}")
    try:
        reader = Reader(_builder_for, buffers)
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


def _encoder_for(kind: type) -> Encoder:
    encoder = values_python.ENCODERS.get(kind)
    library = _LIBRARIES.get(str(kind.__module__).partition(".")[0])
    if encoder is None and library:
        encoder = importlib.import_module(library).encoder_for(kind)
    if encoder is not None:
        return encoder
    base = next((base for base in kind.__mro__ if base in values_python.ENCODERS), None)
    cure = f"a plain {base.__name__}" if base else "dicts, lists, strings, numbers or arrays"
    raise Unencodable(f"its type, {kind.__qualname__}, is not data; convert it to {cure}")


def _builder_for(tag: str) -> Builder:
    library = _LIBRARIES.get(tag.partition(".")[0])
    builders = importlib.import_module(library).BUILDERS if library else values_python.BUILDERS
    builder: Builder | None = builders.get(tag)
    if builder is None:
        raise MalformedValue(f"the value has an unknown tag, {tag[:40]!a}")
    return builder
