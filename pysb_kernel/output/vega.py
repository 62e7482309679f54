"""Vega-Lite under `safe`: charts that carry their own data, and only compute with it.

Vega draws in the page. It fetches addresses, takes text for colours and tooltips' images, and
binds signals to elements with any attributes. Vega-Lite also pastes a chart's strings into the
expressions that it generates. So each string is checked for the place where it stands.
"""

import re
from typing import Any

from pysb_kernel.output import vega_expressions
from pysb_kernel.output.review import OutputRefused, Review, words
from pysb_kernel.output.vega_keys import KEYS

Path = tuple[str, ...]

_SCHEMA = re.compile(r"https?://vega\.github\.io/schema/vega-lite/v[\d.]+\.json")
_EMBED_OPTIONS = words("actions downloadFileName padding renderer scaleFactor theme")
_SCALARS = frozenset({str, int, float, bool, type(None)})

# Harmless wherever it is pasted. Any key that is not in a group below takes only this.
_WORD = re.compile(r"[\w #-]*+|(?:rgb|hsl)a?\([\d\s.,%/]*+\)")
# Pasted between either kind of quote.
_FIELD = re.compile(r"""(?:[^"'\\]|\\[.:\[\]])*+""")
_FIELD_KEYS = words("argmax argmin as field fields flatten fold groupby key")
_FORMAT_KEYS = words("format normalizedNumberFormat numberFormat timeFormat")
# Pasted between double quotes.
_LABEL = re.compile(r"""(?:[^"\\]|\\[.:])*+""")
_LABEL_KEYS = words("countTitle description ellipsis lineBreak subtitle text title tooltip")
# Encoded as JSON, unless a time unit makes Vega-Lite take it for a part of a date.
_DATA_KEYS = words(
    """datum default domain equal gt gte keyvals lt lte oneOf range shape sort symbolType unionWith
    values"""
)
_TEXT_CHANNELS = words("description params shape text tooltip")
_EXPRESSION_KEYS = words("calculate expr filter labelExpr test")
_VIEWS = words("concat hconcat layer spec vconcat")
_PAINT = re.compile(r"[Cc]olor$|^(?:fill|stroke|background|range|scheme)$")
_PAINT_CHANNELS = {("encoding", name) for name in ("color", "fill", "stroke")}
# A style's name must not pass for a key that has rules of its own here.
_STYLES = words(
    """arc area bar circle geoshape group-subtitle group-title guide-label guide-title line point
    rect rule square text tick trail"""
)
# Pasted bare, these could call a function, open a string or a pattern, or reach the scene.
_CODE = re.compile(
    r"""["'()\[\]{}]|(?<!\w)/|(?:in|instanceof)/|\b(?:datum|event|facet|item|parent|unit)\s*+\."""
)
# Where the nearest mark is selected, `datum` may be an item of the scene. These lead to the page.
_SCENE = re.compile(r"(?:\A|[.\[\]])(?:mark|_svg)(?:[.\[\]]|\Z)")

_EVENT_KEYS = words("clear on toggle translate zoom")
_EVENTS = re.compile(r"[\w ,]*+|(?:wheel!?\[)?!?event\.(?:alt|ctrl|meta|shift)Key\]?")
_BIND_KEYS = words("debounce input labels max min name options placeholder step")
_INPUTS = words("checkbox color date month number radio range search select text time week")
_RESERVED = words("background cursor datum event facet item parent unit")
# A tooltip shows a member called "image" as one. The others lead to functions, or call them.
_MEANINGFUL = re.compile(
    r"\W*+(?:image|toString|valueOf|toJSON|constructor)\W*+\Z"
    r"|.*?(?:[.\[]constructor|constructor[.\[]|__(?:proto|define|lookup))",
    re.DOTALL,
)

# Each is harmless without the rest of its group.
_CONFLICTS: dict[tuple[str, ...], str] = {
    ("computed text", "raw colour"): "it could compute a colour that the browser would fetch",
    ("computed text", "named by data"): "it could compute the name of a column",
    ("meaningful value", "named by data"): "its data could give a column a name that Vega acts on",
    ("image", "pivot"): "its data could make a column that a tooltip loads as an image",
    ("time unit", "code in a value"): "with a time unit, a value could become an expression",
    ("time unit", "repeated datum", "code in a repeat"): "a value could become an expression",
    ("label expression", "replaced text"): "with a labelExpr, it could become an expression",
    ("imputing", "odd field"): "with imputing, a field could become an expression",
    ("nearest", "scene"): "with a nearest selection, this name could lead to the page",
}


def check(review: Review, mime: str, chart: object) -> tuple[str, Any]:
    if not isinstance(chart, dict):
        raise OutputRefused("it is not a chart")
    _Chart(review).check(chart)
    # The extension confines a chart with this mark. Metadata would not reach the pager.
    return mime, chart | {"usermeta": chart.get("usermeta", {}) | {"sandboxed": True}}


def is_plain_embedding(options: object) -> bool:
    """Vega's other embedding options name documents to fetch."""
    return isinstance(options, dict) and options.keys() <= _EMBED_OPTIONS


class _Chart:
    def __init__(self, review: Review) -> None:
        self._review = review
        self._has: dict[str, Path] = {}  # The members of `_CONFLICTS`, and where each was met.
        self._declared: set[str] = set()
        self._used: dict[str, Path] = {}
        self._columns: set[str] = set()

    def check(self, chart: dict[str, Any]) -> None:
        for key, value in chart.items():
            if key == "datasets" and isinstance(value, dict):
                for rows in value.values():
                    self._rows(rows, (key,))
            elif key != "usermeta" or not _is_plain_usermeta(value):
                self._member(value, (key,))
        for name, path in self._used.items():
            _require(name in self._declared, path, "its expression names more than its parameters")
        for group, reason in _CONFLICTS.items():
            _require(not self._has.keys() >= set(group), self._has.get(group[-1], ()), reason)

    def _member(self, value: Any, path: Path) -> None:
        key, parent = path[-1], path[-2] if len(path) > 1 else ""
        _require(key not in ("url", "href"), path, "the browser would load it")
        is_listed = key in KEYS
        if path[:-1] == ("config", "style"):
            is_listed = key in _STYLES or bool(not is_listed and _WORD.fullmatch(key))
        _require(is_listed, path, "this option is not listed")
        _require((parent, key) != ("data", "format"), path, "Vega would parse its data anew")
        joins = key == "offset" and parent != "stops" and _is_in_paint(path)
        _require(not joins, path, "Vega would join it to a colour")
        is_pasted = (parent, key) == ("datum", "repeat") and _is_coordinate(path)
        _require(not is_pasted, path, "its text could become a part of an expression")
        self._note(key, value, path)
        if key == "bind" and isinstance(value, dict) and "input" in value:
            self._binding(value, path)
        elif (parent, key) in (("data", "values"), ("params", "value")):
            self._rows(value if isinstance(value, list) or parent == "data" else [value], path)
        elif key == "cursor" or key.endswith("ormatType"):
            is_plain = isinstance(value, str) and _WORD.fullmatch(value)
            is_known = key == "cursor" or value in ("number", "time", "utc")
            _require(is_plain and is_known, path, "it is not one of the usual names")
        else:
            self._value(value, path)

    def _note(self, key: str, value: object, path: Path) -> None:
        found = []
        if (key == "scale" and not value and value != {}) or (key, value) == ("type", "identity"):
            found = ["raw colour"]
        elif key in ("expr", "field") and any(map(_PAINT.search, path[:-1])):
            # An axis or a legend can take a colour from a field of its labels.
            found = ["raw colour"] if key == "expr" or _is_in_paint(path) else []
        elif path[-2:] == ("datum", "repeat"):
            found = ["repeated datum"]
        elif key == "nearest" and value is not False:
            found = ["nearest"]
        elif key == "pivot":
            found = ["named by data", "pivot"]
        elif key == "labelExpr":
            found = ["label expression"]
        elif key == "timeUnit":
            found = ["time unit"]
        elif key in ("xError", "yError") or (key in _FORMAT_KEYS and "(" in str(value)):
            found = ["computed text"]  # by the expressions that Vega-Lite makes of these
        elif key == "impute":
            found = ["imputing", "computed text"]
        for name in found:
            self._has.setdefault(name, path)

    def _value(self, value: object, path: Path) -> None:
        self._review.spend(3 + len(path))
        if isinstance(value, dict):
            for key, member in value.items():
                self._member(member, (*path, key))
        elif isinstance(value, list):
            for item in value:
                self._value(item, path)
        elif isinstance(value, str):
            self._review.spend(len(value))
            self._string(value, path)

    def _string(self, text: str, path: Path) -> None:
        key = next((key for key in reversed(path) if key not in ("and", "not", "or")), "")
        parent = path[-2] if len(path) > 1 else ""
        if key in _EXPRESSION_KEYS:
            self._expression(text, path)
            return
        if _is_heading(path):
            return
        self._constant(text, path)
        if key not in _LABEL_KEYS and re.search(r"\$(?:[`&]|\Z)|datum", text):
            # JavaScript's `replace` gives these a meaning, and "datum.value" is replaced by code.
            self._has.setdefault("replaced text", path)
        if key == "$schema":
            is_safe = bool(_SCHEMA.fullmatch(text))  # Any other has the chart read as Vega.
        elif key in _EVENT_KEYS and parent != "transform":
            is_safe = bool(_EVENTS.fullmatch(text))
        elif (parent, key) == ("params", "name"):
            is_safe = bool(_WORD.fullmatch(text)) and text not in _RESERVED
            self._declared.add(text)
        elif key in _FIELD_KEYS or "repeat" in path[-2:] or _is_field_of_a_transform(parent, key):
            is_safe = bool(_FIELD.fullmatch(text))
            if not _WORD.fullmatch(text):
                self._has.setdefault("odd field", path)
            if "repeat" in path[-2:]:
                self._note_code(text, "code in a repeat", path)
        elif key in _FORMAT_KEYS or key.lower().endswith("font"):
            is_safe = bool((_FIELD if key in _FORMAT_KEYS else _LABEL).fullmatch(text))
        elif key in _LABEL_KEYS:
            is_safe = bool(_LABEL.fullmatch(text))
        elif _is_coordinate(path):
            is_safe = bool(_WORD.fullmatch(text))
        elif key in _DATA_KEYS or (key == "value" and not _TEXT_CHANNELS.isdisjoint(path)):
            is_safe = True
            self._note_code(text, "code in a value", path)
        else:
            is_safe = bool(_WORD.fullmatch(text))
        _require(is_safe, path, "its text could become a part of an expression")

    def _note_code(self, text: str, name: str, path: Path) -> None:
        if _CODE.search(text) and not _WORD.fullmatch(text):
            self._has.setdefault(name, path)

    def _constant(self, text: str, path: Path) -> None:
        _require(not _may_name_paint(text), path, "used as a colour, it would be fetched")
        if _SCENE.search(text):
            self._has.setdefault("scene", path)
        if _MEANINGFUL.match(text):
            is_value = path[-1] in _DATA_KEYS or path[-1] in ("filter", "options", "test")
            is_value = is_value and text == "image"
            _require(is_value, path, "Vega acts on this name")
            self._has.setdefault("image", path)

    def _expression(self, source: str, path: Path) -> None:
        try:
            expression = vega_expressions.read(source)
        except OutputRefused as refusal:
            raise OutputRefused(str(refusal), _target(path)) from None
        for text in expression.texts:
            # Vega-Lite replaces "datum.label" with code, inside a string too.
            _require(path[-1] != "labelExpr" or "datum" not in text, path, "a string names datum")
            self._constant(text, path)
        self._used |= dict.fromkeys(expression.parameters, path)
        if expression.builds_text and path[-1] in ("calculate", "expr"):
            self._has.setdefault("computed text", path)
        if expression.picks_column:
            self._has.setdefault("named by data", path)
            if path[-1] not in ("calculate", "filter"):  # Those two only ever see the data's rows.
                self._has.setdefault("scene", path)

    def _binding(self, binding: dict[str, Any], path: Path) -> None:
        """Vega gives the input element every other key as an attribute."""
        is_plain = binding.keys() <= _BIND_KEYS and str(binding["input"]) in _INPUTS
        _require(is_plain, path, "it binds a parameter to more than a plain input")
        for key, value in binding.items():
            self._cell(value, (*path, key))

    def _rows(self, rows: object, path: Path) -> None:
        if not isinstance(rows, list):
            raise OutputRefused("its data is not a list of rows", _target(path))
        for row in rows:
            if not isinstance(row, dict):
                self._cell(row, path)
                continue
            self._review.spend(2 + len(row) // 4)
            for name in row.keys() - self._columns:
                is_plain = name not in ("expr", "signal") and not _MEANINGFUL.match(name)
                _require(
                    is_plain and not _may_name_paint(name), path, "Vega acts on a column's name"
                )
                self._columns.add(name)
            if path[-1] == "value" and any(map(_SCENE.search, row)):  # A selection's fields.
                self._has.setdefault("scene", path)
            for name, value in row.items():
                if type(value) is not float and type(value) is not int:
                    self._cell(value, (*path, name))

    def _cell(self, value: object, path: Path) -> None:
        """A value of the data, or a list of them. A parameter's may be a date's part."""
        for item in value if isinstance(value, list) else [value]:
            self._review.spend(2)
            if path[-3:-1] == ("params", "value") and isinstance(item, dict):
                self._value(item, (*path[:-1], "datum"))
            elif type(item) not in _SCALARS:
                raise OutputRefused("its data is nested", _target(path))
            elif isinstance(item, str):
                self._review.spend(len(item) // 10)
                _require(not _may_name_paint(item), path, "used as a colour, it would be fetched")
                if _MEANINGFUL.match(item):
                    self._has.setdefault("image" if item == "image" else "meaningful value", path)
                if "params" in path and "value" in path:
                    self._note_code(item, "code in a value", path)


def _is_heading(path: Path) -> bool:
    """A view's own title goes to Vega as it is, and is only ever drawn as text."""
    rest = tuple(key for key in path if key not in _VIEWS)
    return rest in (("title",), ("title", "text"), ("title", "subtitle"), ("description",))


def _is_coordinate(path: Path) -> bool:
    return any(step.startswith(("latitude", "longitude")) for step in path)


def _is_in_paint(path: Path) -> bool:
    """Whether it is a part of a colour that goes to Vega as it is, which a channel's does not."""
    last = max((at for at, step in enumerate(path[:-1]) if _PAINT.search(step)), default=None)
    return last is not None and path[last - 1 : last + 1] not in _PAINT_CHANNELS


def _is_field_of_a_transform(parent: str, key: str) -> bool:
    return parent == "transform" and key in (
        *("density", "extent", "impute", "loess", "lookup", "on", "pivot", "quantile"),
        *("regression", "stack", "value"),
    )


def _is_plain_usermeta(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() <= {"embedOptions", "sandboxed"}  # An Output widget sends it back.
        and is_plain_embedding(value.get("embedOptions", {}))
    )


def _may_name_paint(text: str) -> bool:
    """With no scale, a value goes to SVG's `fill` as it is. CSS escapes can spell `url`."""
    return "(" in text and bool(re.search(r"(?i:url|image-set)\(|\\(?![.:\[\]'\"])", text))


def _require(condition: object, path: Path, reason: str) -> None:
    if not condition:
        raise OutputRefused(reason, _target(path))


def _target(path: Path) -> str:
    return f"the chart's {'.'.join(path)}"
