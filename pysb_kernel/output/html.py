"""HTML under `safe`: sent as it is, or cleaned and contained, or with script, sealed in a frame."""

import functools
import hashlib
import re
from typing import TYPE_CHECKING

from pysb_kernel.output import css, frame, tex, vocabulary
from pysb_kernel.output.markup import Rewrite, unescape
from pysb_kernel.output.review import Review

if TYPE_CHECKING:
    import nh3

_DATAFRAME_STYLE = re.compile(r"<style scoped>([^<]*+)</style>")

# Paint containment clips even fixed elements, so an output cannot cover a denial. Sheets are
# scoped to the inner element, which has no siblings, and so cannot undo it.
_CONTAINER = '<div style="contain: paint; overflow: auto"><div class="{}">{}</div></div>'


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    rewrite = Rewrite(review, source)
    if rewrite.has_script:
        for sheet in rewrite.sheets:
            frame.report_addresses(review, sheet)
        return mime, frame.seal(source)
    markup = _finish(review, rewrite)
    if not rewrite.needs_container and markup == _without_dataframe_style(source):
        return mime, source
    markup = _cleaner().clean(_encodable(markup))
    if not rewrite.needs_container and not rewrite.sheets:
        return mime, markup
    sheet = _encodable("\n".join(rewrite.sheets))
    scope = "pysb-scope-" + hashlib.sha256(sheet.encode()).hexdigest()[:16]
    style = f"<style>{css.scope_sheet(review, sheet, scope)}</style>" if sheet else ""
    return mime, _CONTAINER.format(scope, style + markup)


def clean_label(review: Review, source: str) -> str:
    """Clean HTML for a place that takes neither a frame nor a container."""
    rewrite = Rewrite(review, source, in_flow=True)
    if rewrite.has_script or rewrite.sheets:
        review.withhold("script or style sheet", "a widget's description cannot hold one")
    return _cleaner().clean(_encodable(_finish(review, rewrite)))


def _finish(review: Review, rewrite: Rewrite) -> str:
    for name in rewrite.interactive:
        review.withhold(f"<{name}>", "this element is not allowed in the notebook's page")
    # MathJax reads across tags. A reference may be split by a tag that stays, or by one that went.
    markup = "".join(rewrite.pieces)
    tex.require_harmless(unescape(review, "".join(rewrite.text)))
    if "&" in markup or "\\" in markup:
        for between in ("", " "):
            tex.require_harmless(unescape(review, re.sub("<[^>]*+>", between, markup)))
    return markup


def _without_dataframe_style(source: str) -> str:
    """Cut out the sheet that pandas puts at the start of a table, which is harmless unscoped."""
    start = "<div>\n"
    sheet = _DATAFRAME_STYLE.match(source, len(start)) if source.startswith(start) else None
    return start + source[sheet.end() :] if sheet and css.is_dataframe_sheet(sheet[1]) else source


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


@functools.cache
def _cleaner() -> "nh3.Cleaner":
    """A full HTML parser has the last word: it balances the tree and applies the lists again."""
    import nh3

    return nh3.Cleaner(
        tags=set(vocabulary.TAGS),
        attributes={"*": set(vocabulary.ATTRIBUTES)},
        url_schemes={"http", "https", "mailto", "data"},
    )
