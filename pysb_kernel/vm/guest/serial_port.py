"""The guest's end of its port to the supervisor, as the socket that `Link` expects."""

import io
import os

from pysb_kernel.wire.frames import Buffer

_PAGE = 4096


class SerialPort(io.FileIO):
    def setblocking(self, blocks: bool) -> None:
        os.set_blocking(self.fileno(), blocks)

    def send(self, data: Buffer, flags: int) -> int:
        return os.write(self.fileno(), data)

    def recv_into(self, space: memoryview) -> int:
        # The driver fills one vector with each page that has arrived.
        starts = range(0, min(len(space), 32 * _PAGE), _PAGE)
        return os.readv(self.fileno(), [space[at : at + _PAGE] for at in starts])
