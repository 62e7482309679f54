"""Altair's HTML, whose script fetches Vega and hands it a chart. Only the chart goes on.

Nothing here is trusted: what comes out is checked like any other Vega-Lite chart.
"""

import json
import math
import re

from pysb_kernel.output.review import Content

# The newest type that JupyterLab and VS Code both draw. The chart's `$schema` has its version.
VEGA_LITE = "application/vnd.vegalite.v5+json"

_NEWER = ("application/vnd.vegalite.v6+json", "application/vnd.vegalite.v6.json")
_START = re.compile(r'\s*+(?:<style>[^<]{0,1000}+</style>\s*+)?<div id="altair-viz-\w++"></div>')
_CALL, _END = "\n  })(", ");\n</script>"
# The script's text may hold numbers that JSON cannot. Vega takes null as it does those.
_DECODER = json.JSONDecoder(
    parse_constant=lambda _: None,
    parse_float=lambda text: number if math.isfinite(number := float(text)) else None,
)


def as_chart(bundle: Content) -> Content:
    """The bundle, with a chart in place of Altair's HTML or of a type that few can draw."""
    for mime in _NEWER:
        if mime in bundle:
            return _replaced(bundle, mime, bundle[mime])
    markup = bundle.get("text/html")
    if not isinstance(markup, str) or not _START.match(markup) or markup.count(_CALL) != 1:
        return bundle
    call = markup.partition(_CALL)[2].rstrip()
    try:
        chart, options = _DECODER.decode(f"[{call.removesuffix(_END)}]")
    except (ValueError, RecursionError):
        return bundle
    if not isinstance(chart, dict) or not isinstance(options, dict):
        return bundle
    if options.pop("mode", None) != "vega-lite":
        return bundle
    meta = chart.get("usermeta", {})
    if options and isinstance(meta, dict) and isinstance(own := meta.get("embedOptions", {}), dict):
        chart["usermeta"] = meta | {"embedOptions": options | own}
    return _replaced(bundle, "text/html", chart)


def _replaced(bundle: Content, mime: str, chart: object) -> Content:
    return {other: value for other, value in bundle.items() if other != mime} | {VEGA_LITE: chart}
