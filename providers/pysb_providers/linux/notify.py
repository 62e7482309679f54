"""The listening end of seccomp user notification: a syscall that waits, and its answers."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from fcntl import ioctl

from pysb_providers.linux.libc import pidfd_open, syscall

PATH_MAX = 4096

_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x40082102
_ADD_FD, _SET_FLAGS = 0x40182103, 0x40082104
_CONTINUE, _AT_NUMBER, _AND_ANSWER, _WAKE_ON_THIS_CPU = 1, 1, 2, 1
_NOTIFICATION = struct.Struct("QI4xi12x6Q")
_pack_answer = struct.Struct("QqiI").pack
_pack_descriptor = struct.Struct("QIIII").pack

# Nearly every call has a path to read, so that buffer and its description are made once.
_path_bytes = bytearray(PATH_MAX)
_path_buffer = (ctypes.c_char * PATH_MAX).from_buffer(_path_bytes)
_local = (ctypes.c_size_t * 2)(ctypes.addressof(_path_buffer), PATH_MAX)
_remote = (ctypes.c_size_t * 2)()
_ONE, _ZERO = ctypes.c_ulong(1), ctypes.c_ulong(0)
_process_vm_readv = ctypes.PyDLL(None).process_vm_readv


def as_int(argument: int) -> int:
    """The value of an argument that the kernel takes as a C int."""
    return (argument + 2**31) % 2**32 - 2**31


class Call:
    """One waiting syscall. Answering it twice, or after its thread has died, does nothing.

    The caller's other threads run on, and may change its memory and descriptors at any time.
    """

    __slots__ = ("_listener", "args", "id", "number", "tid", "waived")

    def __init__(self, listener: "Listener", notification: bytearray) -> None:
        self._listener = listener
        self.id, self.tid, self.number, *self.args = _NOTIFICATION.unpack(notification)
        #: What a person has allowed for this call only.
        self.waived: tuple[object, ...] = ()

    def is_waiting(self) -> bool:
        """While this holds, `tid` still names the caller."""
        try:
            ioctl(self._listener.fd, _IS_VALID, struct.pack("Q", self.id))
        except FileNotFoundError:
            return False
        return True

    def hold(self) -> None:
        """From now on, no signal ends its wait. Only before Linux 5.19 does that take work."""

    def held_signal(self) -> int:
        """A signal that is no longer pending, but is kept from a held caller; else 0."""
        return 0

    def succeed(self, value: int = 0) -> None:
        self._answer(value, 0, 0)

    def fail(self, code: int) -> None:
        self._answer(0, -code, 0)

    def proceed(self) -> bool:
        """Let the kernel run the call. It reads each pointer and descriptor anew.

        False: the caller has died, or will make the call again.
        """
        return self._answer(0, 0, _CONTINUE)

    def repeat(self, change: Callable[[int], Mapping[int, int]]) -> bool:
        """Have a traced caller make its call again, as `restarts` does. False: it is not traced."""
        return False

    def succeed_with(self, fd: int, *, close_on_exec: bool) -> None:
        """Return a copy of the broker's `fd`."""
        self._listener.share_cpu(False)
        try:
            self._add(fd, _AND_ANSWER, 0, close_on_exec)
        except OSError as error:
            self.fail(error.errno or errno.EMFILE)

    def install(self, fd: int, *, close_on_exec: bool, at: int | None = None) -> int:
        """Give the caller a copy of `fd` without answering. Return its number there."""
        return self._add(fd, 0 if at is None else _AT_NUMBER, at or 0, close_on_exec)

    def borrow(self, fd: int) -> int:
        """Copy a descriptor of the caller's. A container's own filter may refuse this."""
        process = pidfd_open(int(self.status("Tgid")))
        try:
            return syscall("pidfd_getfd", process, fd, 0)
        finally:
            os.close(process)

    def status(self, field: str) -> str:
        """A field of the calling thread's /proc status."""
        with open(f"/proc/{self.tid}/status", "rb", buffering=0) as file:
            text = file.read()
        return text.partition(f"\n{field}:\t".encode())[2].partition(b"\n")[0].decode()

    def read_text(self, address: int) -> str:
        """Read a path or a name."""
        # Most paths are short, and a read that stops at the page's end cannot fault part-way.
        size = min(256, PATH_MAX - address % PATH_MAX)
        _remote[0], _remote[1] = address, size
        copied = _process_vm_readv(self.tid, _local, _ONE, _remote, _ONE, _ZERO)
        end = _path_bytes.find(0, 0, size) if copied == size else -1
        if end >= 0:
            return _path_bytes[:end].decode("utf-8", "surrogateescape")
        text, ended, _ = self._read_up_to(address, PATH_MAX).partition(b"\0")
        if not ended:
            raise OSError(errno.ENAMETOOLONG if len(text) == PATH_MAX else errno.EFAULT, "")
        return text.decode("utf-8", "surrogateescape")

    def read(self, address: int, size: int) -> bytes:
        data = self._read_up_to(address, size) if size else b""
        if len(data) < size:
            raise OSError(errno.EFAULT, "")
        return data

    def write(self, address: int, data: bytes) -> None:
        memory = self._open_memory(os.O_WRONLY)
        try:
            written = os.pwrite(memory, data, address)
        except (OSError, OverflowError):
            written = -1
        finally:
            os.close(memory)
        if written < len(data):
            raise OSError(errno.EFAULT, "")

    def _read_up_to(self, address: int, size: int) -> bytes:
        memory = self._open_memory(os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            return b""
        finally:
            os.close(memory)

    def _open_memory(self, flags: int) -> int:
        memory = os.open(f"/proc/{self.tid}/mem", flags)
        if not self.is_waiting():
            os.close(memory)
            raise ProcessLookupError(errno.ESRCH, "")
        return memory

    def _answer(self, value: int, error: int, flags: int) -> bool:
        self._listener.share_cpu(True)
        try:
            ioctl(self._listener.fd, _SEND, _pack_answer(self.id, value, error, flags))
        except OSError:
            return False
        return True

    def _add(self, fd: int, flags: int, number: int, close_on_exec: bool) -> int:
        request = _pack_descriptor(self.id, flags, fd, number, os.O_CLOEXEC * close_on_exec)
        number_there: int = ioctl(self._listener.fd, _ADD_FD, bytearray(request))
        return number_there


class Listener:
    call_class: type[Call] = Call

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._shares_cpu = False
        self.share_cpu(True)

    def share_cpu(self, shares: bool) -> None:
        """Have caller and listener wake each other on the same CPU, which saves time.

        A caller that is given a descriptor wakes on another CPU regardless. In a run of such
        calls, the two would then swap CPUs each time, and lose their caches.
        """
        if shares != self._shares_cpu:
            self._shares_cpu = shares
            with suppress(OSError):  # Linux 6.6 added this.
                ioctl(self.fd, _SET_FLAGS, _WAKE_ON_THIS_CPU * shares)

    def receive(self) -> Call | None:
        """Call it when `fd` is readable. None: the caller has gone since.

        Once no process is left under the filter, `fd` hangs up, and on older kernels this blocks.
        """
        notification = bytearray(_NOTIFICATION.size)
        try:
            ioctl(self.fd, _RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):
            return None
        return self.call_class(self, notification)
