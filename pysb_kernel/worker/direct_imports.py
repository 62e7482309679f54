"""Reads installed modules without a trip to the broker, which is most of what it costs imports."""

import io
import os
from importlib.machinery import SourceFileLoader

#: The filter leaves an open with exactly these flags to Landlock, which allows only the floor.
DIRECT_READ = os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW | os.O_NOCTTY | os.O_DSYNC


def install() -> None:
    through_broker = SourceFileLoader.get_data

    def get_data(self: SourceFileLoader, path: str) -> bytes:
        try:
            with io.FileIO(path, opener=_open_directly) as file:
                return file.readall()
        except OSError:
            pass  # Not in the floor: the profile decides, and a refusal is shown.
        return through_broker(self, path)

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign,assignment]


def _open_directly(path: str, _flags: int) -> int:
    return os.open(path, DIRECT_READ)
