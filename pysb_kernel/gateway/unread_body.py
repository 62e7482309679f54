"""Keeps a request from hiding in a body, for a server that leaves bodies unread."""

import re

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.relay import UNLIMITED, Stage

# HTTP/0.9 has no version. As text, since Python's servers split at more than ASCII's white space.
_REQUEST = re.compile(r"\s*+(?:GET\s|[A-Za-z_-]{1,32}+\s++\S++\s++(?i:HTTP)/)")
_IN_DOUBT = re.compile(r"\s*+[A-Za-z_-]{0,32}+(?:\s++\S*+(?:\s++\S{0,4})?)?")
_RUNS = re.compile(r"(\S{4})\S++|(\s)\s++")


class NotARequest(Stage):
    """Holds nothing back. A server closes the connection at a first line that is no request."""

    unseen = 0
    _start = ""

    def feed(self, data: bytes) -> bytes:
        if self.unseen:
            return data
        start = self._start + data.decode("latin-1")
        if _REQUEST.match(start):
            raise BadMessage(
                "its body begins like a request, which a server that left it unread would obey. "
                "To send it, add the header Connection: close"
            )
        if _IN_DOUBT.fullmatch(start):
            self._start = _RUNS.sub(r"\1\2", start)
        else:
            self.unseen = UNLIMITED
        return data
