"""HTML is sent as it is, or cleaned and contained, or under `scripts` sealed in a frame."""

import functools
import hashlib
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from pysb_kernel.output import animation, css, frame, sklearn, tex, vocabulary
from pysb_kernel.output.markup import Rewrite, unescape
from pysb_kernel.output.review import SCRIPTS, NothingToShow, OutputRefused, Review

if TYPE_CHECKING:
    import nh3

_DATAFRAME_STYLE = re.compile(r"<style scoped>([^<]*+)</style>")
_DRAWS = re.compile(r"<(?:img|audio|video)\b[^>]* src=|<(?:source|path|rect|circle|line|poly)")
_SPLICED = re.compile(r"\$|\\|@@")
_ATTRIBUTES = re.compile(r'<\w++((?: [\w:-]++="[^"]*+")++)')  # As the cleaner writes them.

# Paint containment clips even fixed elements, so an output cannot cover a denial. Sheets are
# scoped to the inner element, which has no siblings, and so cannot undo it. The tag is one that no
# output may use: markup can parse differently the second time, and leave an end tag to spare.
_CONTAINER = (
    '<pysb-box style="display: block; contain: paint; overflow: auto">'
    '<pysb-box style="display: block" class="{}">{}</pysb-box></pysb-box>'
)


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    source = animation.self_contained(sklearn.without_script(source))
    rewrite = Rewrite(review, source)
    if not rewrite.has_script:
        return mime, _clean(review, rewrite, source)
    for sheet in rewrite.sheets:
        frame.report_addresses(review, sheet)
    for script in rewrite.scripts:
        frame.report_libraries(review, script)
    if review.level == SCRIPTS:
        return mime, frame.seal(source)
    review.withhold_script()
    # An empty box for the script to draw in would only hide the display's plain text.
    if any(map(str.strip, rewrite.text)) or any(map(_DRAWS.match, rewrite.pieces)):
        with review.unreported(), suppress(OutputRefused):
            return mime, _clean(review, rewrite, source)
    raise NothingToShow


def _clean(review: Review, rewrite: Rewrite, source: str) -> str:
    markup = _finish(review, rewrite)
    if not rewrite.needs_container and markup == _without_dataframe_style(source):
        return source
    markup = _cleaner().clean(_encodable(markup))
    if not rewrite.needs_container and not rewrite.sheets:
        return markup
    sheet = _encodable("\n".join(rewrite.sheets))
    scope = "pysb-scope-" + hashlib.sha256(sheet.encode()).hexdigest()[:16]
    style = f"<style>{css.scope_sheet(review, sheet, scope)}</style>" if sheet else ""
    if sheet.strip() and not markup.strip():
        review.withhold("a style sheet", "it has nothing of its own to style, only other outputs")
    return _CONTAINER.format(scope, style + markup)


def clean_label(review: Review, source: str) -> str:
    """Clean HTML for a place that takes neither a frame nor a container."""
    rewrite = Rewrite(review, source, in_flow=True)
    if rewrite.has_script or rewrite.sheets:
        review.withhold("script or style sheet", "a widget's description cannot hold one")
    markup = _cleaner().clean(_encodable(_finish(review, rewrite)))
    # The front end cuts TeX out of a label, cleans the rest and pastes the TeX back. TeX that
    # starts or ends in an attribute, or is pasted into one, would end it and begin a handler.
    if any(map(_SPLICED.search, _ATTRIBUTES.findall(markup))):
        review.withhold("attributes", "in a widget's description they cannot hold TeX")
        return _cleaner(frozenset()).clean(markup)
    return markup


def _finish(review: Review, rewrite: Rewrite) -> str:
    for name in rewrite.interactive:
        review.withhold(f"<{name}>", "this element is not allowed in the notebook's page")
    # MathJax reads across tags. A reference may be split by a tag that stays, or by one that went.
    markup = "".join(rewrite.pieces)
    tex.require_harmless(unescape(review, "".join(rewrite.text)))
    if "&" in markup or "\\" in markup:
        _check_tex(review, markup)
    return markup


def _check_tex(review: Review, markup: str) -> None:
    texts = [_text_of(review, markup, between) for between in ("", " ")]
    if "<table" in markup and "\\" in texts[0]:
        # A parser moves a table's stray text in front of it, where the pieces join.
        texts.append(_text_of(review, _cleaner().clean(_encodable(markup)), ""))
    for text in texts:
        tex.require_harmless(text)


def _text_of(review: Review, markup: str, between: str) -> str:
    return unescape(review, re.sub("<[^>]*+>", between, markup))


def _without_dataframe_style(source: str) -> str:
    """Cut out the sheet that pandas puts at the start of a table, which is harmless unscoped."""
    start = "<div>\n"
    sheet = _DATAFRAME_STYLE.match(source, len(start)) if source.startswith(start) else None
    return start + source[sheet.end() :] if sheet and css.is_dataframe_sheet(sheet[1]) else source


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


@functools.cache
def _cleaner(attributes: frozenset[str] = vocabulary.ATTRIBUTES) -> "nh3.Cleaner":
    """A full HTML parser has the last word: it balances the tree and applies the lists again."""
    import nh3

    return nh3.Cleaner(
        tags=set(vocabulary.TAGS),
        attributes={"*": set(attributes)},
        link_rel="noopener noreferrer" if attributes else None,
        url_schemes={"http", "https", "mailto", "data"},
    )
