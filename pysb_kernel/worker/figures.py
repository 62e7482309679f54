"""Describes matplotlib's figures as data, for a teacher's test."""

import io
import sys
from typing import Any, NamedTuple

BACKEND = f"module://{__package__}.figure_backend"
#: In a program, it names the file that gets the descriptions as the program ends.
FILE_VARIABLE = "PYSB_FIGURES"
MAX_FIGURES = 50

#: Closed ones too, if our backend made them.
made: list[Any] = []


class Line(NamedTuple):
    label: str
    x: list[float]
    y: list[float]


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Axes(NamedTuple):
    title: str
    xlabel: str
    ylabel: str
    legend: list[str]
    lines: list[Line]
    bars: list[Bar]
    points: list[list[float]]


class Figure(NamedTuple):
    title: str
    axes: list[Axes]
    png: bytes


def describe_all() -> list[Figure]:
    pyplot = sys.modules.get("matplotlib._pylab_helpers")
    still_open = [one.canvas.figure for one in pyplot.Gcf.get_all_fig_managers()] if pyplot else []
    return [_describe(figure) for figure in list(dict.fromkeys(made + still_open))[-MAX_FIGURES:]]


def _describe(figure: Any) -> Figure:
    figure.savefig(png := io.BytesIO(), format="png")
    return Figure(figure.get_suptitle(), list(map(_describe_axes, figure.axes)), png.getvalue())


def _describe_axes(axes: Any) -> Axes:
    from matplotlib.collections import PathCollection
    from matplotlib.patches import Rectangle

    legend = axes.get_legend()
    bars = [one for one in axes.patches if isinstance(one, Rectangle)]
    scatters: list[Any] = [one for one in axes.collections if isinstance(one, PathCollection)]
    return Axes(
        axes.get_title(),
        axes.get_xlabel(),
        axes.get_ylabel(),
        [text.get_text() for text in legend.get_texts()] if legend else [],
        [Line(str(line.get_label()), *line.get_xydata().T.tolist()) for line in axes.lines],
        [Bar(*map(float, (*bar.get_xy(), bar.get_width(), bar.get_height()))) for bar in bars],
        [point for scatter in scatters for point in scatter.get_offsets().tolist()],
    )
