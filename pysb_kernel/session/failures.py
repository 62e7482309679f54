"""Turns what can go wrong around a cell into that cell's error."""

from pysb_kernel.policy.errors import ProfileError, SelectionRefused, UnknownProfile
from pysb_kernel.session.requests import CellError
from pysb_kernel.session.selector import SelectorError
from pysb_kernel.wire.frames import FrameError, Message
from pysb_providers.errors import ProviderError

EXPECTED = (
    CellError,
    FrameError,
    OSError,
    ProfileError,
    ProviderError,
    SelectionRefused,
    SelectorError,
    UnknownProfile,
)


def as_cell_error(error: Exception) -> CellError:
    if isinstance(error, CellError):
        return error
    name = "UsageError" if isinstance(error, SelectorError) else type(error).__name__
    return CellError(name, str(error))


def error_content(error: CellError) -> Message:
    text = f"\x1b[31m{error.ename}\x1b[39m: {error}"
    return {"ename": error.ename, "evalue": str(error), "traceback": [text]}
