"""A backend of matplotlib that shows nothing, and remembers each figure for a teacher's test."""

import atexit
import os
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from pysb_kernel.wire import frames, values
from pysb_kernel.worker import figures


class _Manager(FigureManagerBase):
    def __init__(self, canvas: Any, num: Any) -> None:
        super().__init__(canvas, num)
        figures.made[:] = [*figures.made, canvas.figure][-figures.MAX_FIGURES :]

    def show(self) -> None:
        pass

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        """As after its window is closed, the next plot starts a new figure."""
        import matplotlib.pyplot

        matplotlib.pyplot.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class: Any = _Manager


def _write_descriptions(path: str) -> None:
    with open(path, "wb") as file:
        file.writelines(frames.encode(*values.encode(figures.describe_all())))


if path := os.environ.get(figures.FILE_VARIABLE):
    atexit.register(_write_descriptions, path)
