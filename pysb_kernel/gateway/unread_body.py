"""Keeps a request from hiding in a body, for a server that leaves bodies unread."""

import re
from collections.abc import Callable

from pysb_kernel.gateway.relay import UNLIMITED, Stage

# HTTP/0.9 has no version. As text, since Python's servers split at more than ASCII's white space.
_REQUEST = re.compile(r"\s*+(?:GET\s|[A-Za-z_-]{1,32}+\s++\S++\s++(?i:HTTP)/)")
_IN_DOUBT = re.compile(r"\s*+[A-Za-z_-]{0,32}+(?:\s++\S*+(?:\s++\S{0,4})?)?")
_RUNS = re.compile(r"(\S{4})\S++|(\s)\s++")


class NotARequest(Stage):
    """Holds nothing back. A server closes the connection at a first line that is no request."""

    unseen = 0

    def __init__(self, on_found: Callable[[], None]) -> None:
        """`on_found` comes before each piece of a body that begins like a request."""
        self._on_found = on_found
        self._start = ""
        self._is_found = False

    def feed(self, data: bytes) -> bytes:
        if not (self.unseen or self._is_found):
            start = self._start + data.decode("latin-1")
            if _REQUEST.match(start):
                self._is_found = True
            elif _IN_DOUBT.fullmatch(start):
                self._start = _RUNS.sub(r"\1\2", start)
            else:
                self.unseen = UNLIMITED
        if self._is_found:
            self._on_found()
        return data
