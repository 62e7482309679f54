"""Keeps the frames of the worker and its guards out of the tracebacks that the shell shows."""

import os
import re
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = tuple(f"{_PACKAGE}/{folder}/" for folder in ("worker", "language", "policy", "wire"))
_DEBUGGER = re.compile(r"/debugpy/_vendored/|_pydevd_(bundle|sys_monitoring)")


def install(shell: Any, on_traceback: Callable[[], None]) -> None:
    """`on_traceback` is called before each is formatted, which takes a while."""
    find = shell._get_exc_info

    def get_exc_info(exc_tuple: Any = None) -> Any:
        on_traceback()
        kind, error, traceback = find(exc_tuple)
        _prune(traceback)
        _prune_chain(error)
        return kind, error, traceback

    shell._get_exc_info = get_exc_info


def past_our_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_code.co_filename.startswith(_OURS):
        entry = entry.tb_next
    return entry


def _prune_chain(error: object) -> None:
    pending, seen = [error], set()
    while pending:
        linked = pending.pop()
        if isinstance(linked, BaseException) and id(linked) not in seen:
            seen.add(id(linked))
            if linked is not error:  # The shell skips no frame of these.
                linked.__traceback__ = past_our_frames(linked.__traceback__)
            _prune(linked.__traceback__)
            pending += [linked.__cause__, linked.__context__]
            pending += linked.exceptions if isinstance(linked, BaseExceptionGroup) else ()


def _prune(first: TracebackType | None) -> None:
    """The first entry stays: it is whatever ran the cell, which the shell skips by itself."""
    kept, entry = first, first and first.tb_next
    is_ours = False
    while kept and entry:
        filename = entry.tb_frame.f_code.co_filename
        is_ours = filename.startswith(_OURS) or (is_ours and filename == threading.__file__)
        # An interrupt came during a pause. Some of pydevd's compiled functions have no file.
        is_ours |= bool(_DEBUGGER.search(filename + entry.tb_frame.f_code.co_name))
        if is_ours:
            kept.tb_next = entry.tb_next
        else:
            kept = entry
        entry = entry.tb_next
