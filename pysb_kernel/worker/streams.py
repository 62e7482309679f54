"""`sys.stdout` and `sys.stderr`, with ipykernel's rule for whose output a write is."""

import io
from contextvars import ContextVar, Token
from typing import Any
from weakref import WeakValueDictionary

from jupyter_client.session import extract_header

from pysb_kernel.worker.outbox import BATCH_WRITES, DESCRIPTORS, SHORT_TEXT, Address, Outbox


class OutStream(io.TextIOBase):
    """A task's output goes to the cell that made it; a thread's goes to the latest cell."""

    encoding = "UTF-8"

    def __init__(self, name: str, outbox: Outbox) -> None:
        self.name = name
        self.parent_header: dict[str, Any] = {}
        self._outbox = outbox
        self._latest = Address("", name)
        self._address: ContextVar[Address] = ContextVar(name)
        self._in_use: WeakValueDictionary[str, Address] = WeakValueDictionary()
        self._unflushed = False

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text)}")
        self._unflushed = True
        address, size = self._address.get(self._latest), len(text)
        # A flood of prints spends most of its time here, so the usual case makes no call.
        if address.is_batching and size < SHORT_TEXT and len(address.texts) < BATCH_WRITES:
            address.texts.append(text)
            if not address.is_batching:  # The batch ended just now.
                self._outbox.write(address, "")
        else:
            self._outbox.write(address, text)
        return size

    def flush(self) -> None:
        if self._unflushed:
            self._unflushed = False
            self._outbox.drain(flushed=self._address.get(self._latest))

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return DESCRIPTORS[self.name]

    def close(self) -> None:
        """Stay open: later cells still have to report."""

    def set_parent(self, parent: dict[str, Any]) -> None:
        self.parent_header = extract_header(parent)
        self.set_thread_parent(parent)
        self._latest = self._address.get()

    def set_thread_parent(self, parent: dict[str, Any]) -> Token[Address]:
        request = extract_header(parent).get("msg_id", "")
        # One address for each request, since text keeps its order only within an address.
        return self._address.set(self._in_use.setdefault(request, Address(request, self.name)))

    def reset_thread_parent(self, token: Token[Address]) -> None:
        self._address.reset(token)
