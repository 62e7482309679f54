"""Vega-Lite under `safe`: charts that carry their own data and hold no expression.

Vega draws in the page. It fetches addresses that an expression or the data can compute, and binds
signals to elements with any attributes, so only a declarative subset passes.
"""

import re
from typing import Any

from pysb_kernel.output.review import OutputRefused, Review, words

_KEYS = words(
    """$schema aggregate align anchor angle as autosize axis axisX axisY background bandwidth base
    baseline bin bind binned color column columns concat condition config contains continuousHeight
    continuousWidth cornerRadius count data density description detail direction domain domainMax
    domainMid domainMin dx dy empty encoding encodings equal extent facet field fields fill filled
    fillOpacity filter fold font fontSize fontStyle fontWeight format frame grid groupby gt gte
    hconcat header height innerRadius interpolate joinaggregate labelAngle labelColor labelFontSize
    labelLimit labels layer legend line loess lt lte mark maxbins method name nearest nice offset
    on oneOf op opacity order orient outerRadius padding param params point radius range regression
    repeat resolve reverse row scale scheme select shape size sort spacing spec stack step stroke
    strokeDash strokeOpacity strokeWidth subtitle text theta tickCount tickMinStep ticks timeUnit
    title titleColor titleFontSize tooltip transform type value values vconcat view views width
    window x x2 xOffset y y2 yOffset zero"""
)
# Vega-Lite pastes strings into the expressions that it generates. A tooltip shows a field that is
# called "image" as one.
_UNSAFE_TEXT = re.compile(r"""["'\\`<]|url\s*\(|image""", re.IGNORECASE)
_EMBED_OPTIONS = {"actions", "scaleFactor", "theme"}
_WORD = re.compile(r"[\w -]*")
_SCALARS = frozenset({str, int, float, bool, type(None)})


def check(review: Review, mime: str, chart: object) -> tuple[str, Any]:
    if not isinstance(chart, dict):
        raise OutputRefused("it is not a chart")
    for key, value in chart.items():
        if key == "datasets" and isinstance(value, dict):
            for rows in value.values():
                _check_rows(review, rows)
        elif key != "usermeta" or not _is_plain_usermeta(value):
            _check_member(review, key, value)
    return mime, chart


def is_plain_embedding(options: object) -> bool:
    """Vega's other embedding options name documents to fetch."""
    return isinstance(options, dict) and options.keys() <= _EMBED_OPTIONS


def _is_plain_usermeta(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() <= {"embedOptions"}
        and is_plain_embedding(value.get("embedOptions", {}))
    )


def _check_member(review: Review, key: str, value: Any) -> None:
    if key not in _KEYS:
        raise OutputRefused(
            "it fetches data, or uses an expression or an option that is not listed"
        )
    if key == "filter" and not isinstance(value, dict):
        raise OutputRefused("it holds an expression")
    if key in ("bind", "on") and not (isinstance(value, str) and _WORD.fullmatch(value)):
        raise OutputRefused("it binds a parameter to the page")
    if key == "values":
        _check_rows(review, value)
    else:
        _check_value(review, value)


def _check_value(review: Review, value: object) -> None:
    review.spend(2)
    if isinstance(value, dict):
        for key, member in value.items():
            _check_member(review, key, member)
    elif isinstance(value, list):
        for item in value:
            _check_value(review, item)
    elif isinstance(value, str):
        review.spend(len(value) // 10)
        if _UNSAFE_TEXT.search(value):
            raise OutputRefused("it names an image, or has text that could become an expression")


def _check_rows(review: Review, rows: object) -> None:
    if not isinstance(rows, list):
        raise OutputRefused("its data is not a list of rows")
    review.spend(len(rows))
    for row in rows:
        if not isinstance(row, dict):
            _check_value(review, row)
        elif (
            not _SCALARS.issuperset(map(type, row.values()))
            or "image" in row
            or "expr" in row
            or "signal" in row
        ):
            raise OutputRefused("its data is nested, or has a column that Vega gives a meaning")
        elif any(type(value) is str and _may_name_paint(value) for value in row.values()):
            raise OutputRefused("its data has text that, used as a colour, would be fetched")


def _may_name_paint(text: str) -> bool:
    """With no scale, a value goes to SVG's `fill` as it is. CSS escapes can spell `url`."""
    return "(" in text and ("\\" in text or "url(" in text.lower())
