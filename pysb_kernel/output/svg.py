"""SVG under `safe`. Some front ends put it in the page, so it is either inert or made an image."""

import base64
import re
from xml.parsers import expat

from pysb_kernel.output import css, urls, vocabulary
from pysb_kernel.output.review import Review, has_markup

_TAGS = vocabulary.SVG_TAGS | {"a", "desc", "image", "mask", "metadata", "style", "title"}
# Any element may have these prefixes, so they must not stand for SVG or HTML.
_NAMESPACES = {
    "xmlns:rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xmlns:cc": "http://creativecommons.org/ns#",
    "xmlns:dc": "http://purl.org/dc/elements/1.1/",
}
_METADATA = ("rdf:", "cc:", "dc:")
_PAGE_CLASSES = ("jp-", "lm-", "pysb-")
_NOT_CSS = ("id", "class", "d", "xlink:title", "aria-label")
_MATPLOTLIB_SHEET = re.compile(
    r"\s*+(?:\*\s*+\{(?:\s*+stroke-[a-z]++:\s*+[a-z]++;?){0,9}\s*+\}\s*+)?"
)
_PROLOGUE = re.compile(r"""\s*+(?:<\?xml[\w\s="'.-]*+\?>)?\s*+(?:<!DOCTYPE svg[\w\s"'/:.-]*+>)?""")
# Only for the report: an image does none of this, whether or not it is noticed here.
_ACTIVE = re.compile(r"""<script|\son[a-z]{3,20}=|(?:href=|src=|url\()["']?(?!["'#]|data:)""")
_MAX_CHECKED = 4_000_000


class _NotInert(Exception):
    pass


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    if is_inert(review, source):
        return mime, source
    if active := _ACTIVE.search(source):
        excerpt = source[active.start() : active.start() + 80]
        review.withhold(excerpt, "an SVG may neither run script nor load anything")
    if "xmlns=" not in source:
        source = source.replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
    encoded = base64.b64encode(source.encode("utf-8", "replace")).decode()
    return "text/html", f'<img src="data:image/svg+xml;base64,{encoded}">'


def is_inert(review: Review, source: str) -> bool:
    """Whether it is safe both as a document and pasted into HTML."""
    if len(source) > _MAX_CHECKED:
        return False
    review.spend(len(source) // 4)
    prologue = _PROLOGUE.match(source)
    inspector = _Inspector(review)
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = inspector.start
    parser.EndElementHandler = inspector.end
    parser.CharacterDataHandler = inspector.text
    parser.CommentHandler = inspector.comment
    # An HTML parser reads these differently, and a DTD can define entities.
    parser.StartDoctypeDeclHandler = parser.StartCdataSectionHandler = _refuse
    parser.ProcessingInstructionHandler = parser.XmlDeclHandler = _refuse
    try:
        parser.Parse(source[prologue.end() if prologue else 0 :], True)
    except (_NotInert, expat.ExpatError, ValueError):
        return False
    return True


def _refuse(*_: object) -> None:
    raise _NotInert


class _Inspector:
    def __init__(self, review: Review) -> None:
        self._review = review
        self._sheet: list[str] | None = None
        self._harmless: set[str] = set()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if self._sheet is not None or (tag not in _TAGS and not tag.startswith(_METADATA)):
            raise _NotInert
        if tag == "style":
            self._sheet = []
        if not all(self._allows(tag, name, value) for name, value in attributes.items()):
            raise _NotInert

    def end(self, tag: str) -> None:
        if self._sheet is not None and not _MATPLOTLIB_SHEET.fullmatch("".join(self._sheet)):
            raise _NotInert
        self._sheet = None

    def text(self, text: str) -> None:
        if self._sheet is not None:
            self._sheet.append(text)

    def comment(self, text: str) -> None:
        if self._sheet is not None or has_markup(text):
            raise _NotInert

    def _allows(self, tag: str, name: str, value: str) -> bool:
        local = name.lower().rpartition(":")[2]
        if local.startswith(("on", "data-")) or local in ("base", "ping", "src", "name"):
            return False
        if name in _NAMESPACES:
            return value == _NAMESPACES[name]
        if local == "href":
            if tag == "a":
                return urls.is_link(value)
            return urls.is_inline_image(value) if tag == "image" else urls.is_fragment(value)
        if name == "class" and any(word.startswith(_PAGE_CLASSES) for word in value.split()):
            return False
        if name in _NOT_CSS or name.startswith(("xmlns", *_METADATA)):
            return not has_markup(value)
        if "(" not in value and "<" not in value:
            return "position" not in value and "\\" not in value
        if local.endswith("transform") or value in self._harmless:
            return "<" not in value
        self._harmless.add(value)
        return "position" not in value and css.loads_nothing(self._review, value)
