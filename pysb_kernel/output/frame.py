"""The sealed frame, the only place where an output's script runs under `scripts`.

The inner frame has no origin, so it cannot reach the page, and a content policy stops its requests.
A frame may always navigate itself unless its parent's policy forbids it: hence the outer frame.
Even so the browser looks up the name that a script asks to go to, so `safe` runs none.
"""

import html
import json
import re
from importlib import resources

from pysb_kernel.output.review import LOADS, SCRIPTS, NothingToShow, Review

_POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'unsafe-inline' 'unsafe-eval'",
        "style-src 'unsafe-inline'",
        "img-src data: blob:",
        "media-src data: blob:",
        "font-src data:",
        "worker-src 'none'",
        "form-action 'none'",
        "base-uri 'none'",
        "require-trusted-types-for 'script'",
        "trusted-types default",
    ]
)
# Part of this module's source, and like it read only at import.
_GUARD_FILE = resources.files("pysb_kernel.output").joinpath("frame_guard.js").read_text()
_GUARD = "\n".join(
    line for line in map(str.strip, _GUARD_FILE.splitlines()) if line and not line.startswith("//")
)
_NO_PREFETCH = '<meta http-equiv="x-dns-prefetch-control" content="off">'
_OUTER = (
    f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{_POLICY}">{_NO_PREFETCH}'
    '<iframe sandbox="allow-scripts" title="Output" srcdoc="{}"'
    ' style="position: fixed; inset: 0; width: 100%; height: 100%; border: 0"></iframe>'
)
_INNER = (
    f"<!doctype html>{_NO_PREFETCH}"
    "<style>:where(html) {{background: white; font: 14px system-ui, sans-serif}}</style>"
    "<body><script>({})({})</script>"
)
# The extension lets it grow to fit. In other front ends the reader can drag it.
_BOX = (
    '<div style="height: {}px; resize: vertical; overflow: hidden">'
    '<iframe sandbox="allow-scripts" title="Sealed output" referrerpolicy="no-referrer" srcdoc="{}"'
    ' style="width: 100%; height: calc(100% - 12px); border: 0"></iframe></div>'
)
_STATED_HEIGHT = re.compile(
    r"""<(?:div|canvas|svg)\b[^<>]{0,300}?\bheight[:=]["' ]?(\d{3})(?![\d%])"""
)
_CSS_ADDRESS = re.compile(r"""(?:url\(|@import )["' ]?((?:https?:)?//[^\s"')]{1,200})""")
_LIBRARY = re.compile(
    r"""["'](https?://[^\s"']{1,200}\.m?js)["']|\b(?:import|from) ?["'](https?:[^"']{1,200})"""
)
_MAX_LOADER = 100_000  # A longer script brings its library along, and may only mention addresses.
_MARKUP_HEIGHT, _SCRIPT_HEIGHT, _MARGINS = 360, 80, 40


def check(review: Review, mime: str, script: str) -> tuple[str, str]:
    """Run a JavaScript output in a frame, with the `element` that front ends give it."""
    report_libraries(review, script)
    if review.level != SCRIPTS:
        review.withhold_script()
        raise NothingToShow
    call = f"Function('element', {_literal(script)})(document.getElementById('element'))"
    page = f'<div id="element"></div><script>{call}</script>'
    return "text/html", seal(page, _SCRIPT_HEIGHT)


def seal(source: str, height: int | None = None) -> str:
    if height is None:
        stated = _STATED_HEIGHT.search(source)
        height = int(stated[1]) + _MARGINS if stated else _MARKUP_HEIGHT
    inner = _INNER.format(_GUARD, _literal(source))
    return _BOX.format(height, _attribute(_OUTER.format(_attribute(inner))))


def report_addresses(review: Review, sheet: str) -> None:
    """Tell the reader of what a framed style sheet plainly asks for. The policy stops it."""
    for address in _CSS_ADDRESS.finditer(sheet):
        review.spend(2)
        review.withhold(address[1], LOADS)


def report_libraries(review: Review, script: str) -> None:
    """A frame would not show an output that fetches its library, so the denial must offer more."""
    if len(script) <= _MAX_LOADER and (found := _LIBRARY.search(script)):
        review.withhold(found[1] or found[2], LOADS)


def _literal(text: str) -> str:
    return json.dumps(text).replace("<", "\\x3c")


def _attribute(text: str) -> str:
    return html.escape(text, quote=False).replace('"', "&quot;")
