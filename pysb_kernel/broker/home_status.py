"""Answers `lstat` for the links in $HOME as for the person's files that they stand for.

Otherwise `mv`, `cp`, `tar` and `find` would take each of those files for a symlink.
"""

import ctypes
import os

from pysb_kernel.broker.home import Home
from pysb_kernel.broker.opening import Handlers
from pysb_kernel.broker.paths import Paths
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, syscall
from pysb_providers.linux.notify import Call

_STAT_BYTES = 144 if os.uname().machine == "x86_64" else 128
_STATX_BYTES = 256


def handlers(paths: Paths, home: Home) -> Handlers:
    """They judge nothing: the worker may ask Linux for the status of any path."""

    def answer(call: Call, address: int, buffer: int, mask: int | None) -> None:
        text = call.read_text(address)
        if not home.may_be_link(text):
            call.proceed()
            return
        path = paths.absolute(call, AT_FDCWD, text)
        if not path.startswith(f"{home.private}/"):
            call.proceed()
            return
        status = ctypes.create_string_buffer(_STAT_BYTES if mask is None else _STATX_BYTES)
        with paths.find(call, path, follow=False) as place:
            if mask is None:
                syscall("newfstatat", place.existing(), b"", status, AT_EMPTY_PATH)
            else:
                syscall("statx", place.existing(), b"", AT_EMPTY_PATH, mask, status)
        call.write(buffer, status.raw)
        call.succeed()

    return {
        "lstat": lambda call, path, buffer, *_: answer(call, path, buffer, None),
        "newfstatat": lambda call, _fd, path, buffer, *_: answer(call, path, buffer, None),
        "statx": lambda call, _fd, path, _flags, mask, buffer, _: answer(call, path, buffer, mask),
    }
