from typing import Any

from pysb_kernel.wire import frames, values


def cross(value: object) -> Any:
    """Send a value as a worker does: encoded, framed, read and decoded."""
    stream = b"".join(frames.encode(*values.encode(value)))
    [frame] = frames.FrameReader().feed(stream)
    return values.decode(frame.message, frame.buffers)


def decode_node(node: object, *buffers: bytes) -> Any:
    return values.decode({"version": 1, "value": node}, buffers)
