"""plotly figures under `safe`. They are drawn in the page, so they must name nothing to load."""

import json
import re
from typing import Any

from pysb_kernel.output import css, tex, urls
from pysb_kernel.output.review import LOADS, OutputRefused, Review, words

# Maps are missing: they fetch tiles or outlines.
_TRACES = words(
    """bar barpolar box candlestick carpet cone contour contourcarpet funnel funnelarea heatmap
    histogram histogram2d histogram2dcontour icicle image indicator isosurface mesh3d ohlc parcats
    parcoords pie quiver sankey scatter scatter3d scattercarpet scattergl scatterpolar
    scatterpolargl scattersmith scatterternary scatterternarygl splom streamtube sunburst surface
    table treemap violin volume waterfall"""
)
_MAP_TRACE = re.compile(r"choropleth\w*|(?:scatter|density)(?:geo|map)\w*")
_CONFIG = words(
    """autosizable displayModeBar displaylogo doubleClick doubleClickDelay editable edits fillFrame
    locale modeBarButtonsToAdd modeBarButtonsToRemove plotGlPixelRatio responsive scrollZoom
    showAxisDragHandles showAxisRangeEntryBoxes showLink showTips staticPlot
    toImageButtonOptions"""
)
_OWN_SERVERS = ("https://plot.ly", "https://plotly.com")
_PARTS = ("data", "layout", "frames", "config")

_HARMLESS_TAG = re.compile(
    r"""</?(?:b|br|em|extra|i|s|span|sub|sup|u|a) ?/?>
    | <span\ style=(?P<q>["'])(?P<style>[\w\ \#.,:;-]{0,300})(?P=q)>
    | <a\ href=(?P<r>["'])https?://[\w./?=&\#~:+-]{1,500}(?P=r)(?:\ target=(?P=r)_blank(?P=r))?>
    | (?P<stray><)""",
    re.VERBOSE | re.IGNORECASE,
)
_TAG_WITH_ATTRIBUTES = re.compile(r"<(?:a|span)\s", re.IGNORECASE)
_COLOUR = re.compile(r"[\w\s#%.,()/+-]*")
_NUMBERS = frozenset({int, float, bool, type(None)})
_NODE_STEPS = 3
_SHORT_TEXT = 50


def check(review: Review, mime: str, figure: object) -> tuple[str, Any]:
    if not isinstance(figure, dict) or not isinstance(figure.get("data", []), list):
        raise OutputRefused("it is not a figure")
    for trace in figure.get("data", []):
        kind = trace.get("type", "scatter") if isinstance(trace, dict) else None
        if not isinstance(kind, str) or kind not in _TRACES:
            raise OutputRefused(
                "it has a map or an unknown trace, which could fetch from the network"
            )
    cleaner = _Cleaner(review, figure)
    cleaned = {key: cleaner.clean(figure[key], (key,)) for key in _PARTS if key in figure}
    if "config" in figure:
        cleaned["config"] = _config(review, cleaned["config"])
    return mime, cleaned


def _config(review: Review, config: object) -> dict[str, Any]:
    kept = {}
    for key, value in config.items() if isinstance(config, dict) else ():
        is_own_server = key == "plotlyServerURL" and value in _OWN_SERVERS
        has_icons = key.startswith("modeBar") and "{" in json.dumps(value)
        if is_own_server or (key in _CONFIG and not has_icons):
            kept[key] = value
        else:
            review.withhold(f"plotly config {key}", "it could make the browser load something")
    return kept


class _Cleaner:
    def __init__(self, review: Review, figure: object) -> None:
        self._review = review
        # Templates join strings, so pieces of a tag could meet. Its attributes would need quotes.
        text = json.dumps(figure)
        review.spend(len(text) // 100)
        self._has_quotes = "'" in text or '\\"' in text

    def clean(self, value: Any, path: tuple[str, ...]) -> Any:
        self._review.spend(_NODE_STEPS)
        if isinstance(value, str):
            return self._string(value, path)
        if isinstance(value, dict):
            return {key: self._member(key, item, path) for key, item in value.items()}
        if not isinstance(value, list) or _NUMBERS.issuperset(map(type, value)):
            return value
        if path[-1] in ("args", "args2") and len(value) > 1 and isinstance(value[0], str):
            # A button's arguments: an attribute's path, then its new value.
            name, *rest = self.clean([value[0], *value[2:]], (*path, "other"))
            return [name, self._member(value[0], value[1], path), *rest]
        return [self.clean(item, path) for item in value]

    def _member(self, key: str, value: Any, path: tuple[str, ...]) -> Any:
        self._review.spend(len(key) // 4)
        # Buttons and frames may spell a path as one key, such as "images[0].source".
        return self.clean(value, (*path, *re.findall(r"[A-Za-z_]\w*", key)[-4:]))

    def _string(self, text: str, path: tuple[str, ...]) -> str:
        name = path[-1]
        if len(text) > _SHORT_TEXT:
            self._review.spend_on_text(text)
        if name == "type" and _MAP_TRACE.fullmatch(text) and not _is_default_for(text, path):
            raise OutputRefused("it has a map, which fetches from the network")
        if name == "source" and path[-2:] != ("link", "source") and not urls.is_inline_image(text):
            self._review.withhold(text, LOADS)
            return ""
        if "color" in name and not (_COLOUR.fullmatch(text) and self._is_colour(text)):
            self._review.withhold(f"plotly {name}", "it is not a plain colour")
            return ""
        tex.require_harmless(text)
        if "%{" in text and "operation" in text and self._has_quotes:
            raise OutputRefused("its template could assemble a tag")
        if "<" not in text or (name == "operation" and text in ("<", "<=")):
            return text
        self._review.spend(2 * text.count("<"))
        return _HARMLESS_TAG.sub(self._tag, text) if self._has_quotes else text

    def _is_colour(self, text: str) -> bool:
        return bool(re.fullmatch(r"rgba?\([\d., ]*\)", text)) or css.loads_nothing(
            self._review, text
        )

    def _tag(self, match: re.Match[str]) -> str:
        if not match["stray"]:
            return match[0]
        if _TAG_WITH_ATTRIBUTES.match(match.string, match.start()):
            self._review.withhold("plotly text", "its style or link could load something")
        return "&lt;"  # plotly draws this as "<".


def _is_default_for(kind: str, path: tuple[str, ...]) -> bool:
    """A template has defaults for every kind of trace. Under another kind, they would change it."""
    return path == ("layout", "template", "data", kind, "type")
