"""The text of a profile file, however an editor saved it."""

import codecs
import os
import re
import stat
from dataclasses import dataclass

from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.store.trust import sha256

MAX_BYTES = 2_000_000

_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
# These would make a file read differently by a person than by the parser.
_HIDDEN = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufeff\ufffe\uffff]"


@dataclass(frozen=True)
class Source:
    """`text` has `\\n` line ends and no byte-order mark; `encode` restores both."""

    path: str
    text: str
    mark: str = ""
    encoding: str = "utf-8"
    newline: str = "\n"

    def encode(self) -> bytes:
        return (self.mark + self.text.replace("\n", self.newline)).encode(self.encoding)

    @property
    def content_hash(self) -> str:
        return sha256(self.encode())


def read_source(path: str) -> Source | None:
    """Return None if there is no such file."""
    try:
        # Without O_NONBLOCK, a FIFO of this name would hang the host.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ProfileError.at(path, None, "This is not a regular file. Name a text file.")
            with open(descriptor, "rb", closefd=False) as file:
                return decode(path, file.read(MAX_BYTES + 1))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ProfileError.at(path, None, f"This file cannot be read: {error.strerror}.") from None


def decode(path: str, data: bytes) -> Source:
    if len(data) > MAX_BYTES:
        message = f"A profile file may hold {MAX_BYTES:,} bytes. Expose folders, not single files."
        raise ProfileError.at(path, None, message)
    encoding = _UTF16.get(data[:2], "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ProfileError.at(path, line, "This is not UTF-8. Save the file as UTF-8.") from None
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    first_end = re.search(r"\r\n?|\n", text)
    text = text.removeprefix(mark).replace("\r\n", "\n").replace("\r", "\n")
    if hidden := re.search(_HIDDEN, text):
        fix = "Save the file as UTF-8." if hidden[0] == "\0" else "Remove it."
        message = f"The invisible character U+{ord(hidden[0]):04X} is not allowed. {fix}"
        raise ProfileError.at(path, text.count("\n", 0, hidden.start()) + 1, message)
    return Source(path, text, mark, encoding, first_end[0] if first_end else "\n")
