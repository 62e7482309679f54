"""Long strings of a MIME bundle cross as raw buffers, which saves a JSON pass on each side."""

from collections.abc import Sequence
from typing import Any

from pysb_kernel.wire.frames import Buffer, FrameError

LONG_TEXT = 2**16


def lift(content: dict[str, Any]) -> tuple[dict[str, Any], list[str], list[Buffer]]:
    """Return the content without its long texts, their MIME types, and the texts as bytes."""
    data = content.get("data")
    if not isinstance(data, dict):
        return content, [], []
    types = [key for key, text in data.items() if isinstance(text, str) and len(text) > LONG_TEXT]
    texts: list[Buffer] = [data[key].encode("utf-8", "surrogatepass") for key in types]
    return {**content, "data": data | dict.fromkeys(types)}, types, texts


def restore(content: dict[str, Any], types: Sequence[Any], texts: Sequence[Buffer]) -> None:
    """Undo `lift` in place."""
    try:
        for key, text in zip(types, texts, strict=True):
            content["data"][str(key)] = str(text, "utf-8", "surrogatepass")
    except (KeyError, TypeError, ValueError):
        raise FrameError("a display's buffers do not match its data") from None
