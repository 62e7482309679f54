"""One linear pass that rewrites any HTML as a strict subset, and notes what that took.

The pass need not read hostile markup as a browser would: only what it writes is sent, and it
writes nothing but escaped text and listed tags with quoted, listed attributes. It also bounds the
nesting, which a full HTML parser handles in quadratic time.
"""

import html
import re

from pysb_kernel.output import css, urls, vocabulary
from pysb_kernel.output.review import LOADS, MAX_DEPTH, OutputRefused, Review

_TOKEN = re.compile(
    r"""<(?:
        (?P<end>/?)(?P<name>[A-Za-z][^\s/>]*+)
            (?P<attributes>(?:[^>=]++|=\s*+(?:"[^"]*+"|'[^']*+')?+)*+)>?
        | !--.*?(?:-->|\Z)
        | [!?/][^>]*+>?
    )""",
    re.VERBOSE | re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""([^\s/=]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|(\S*+)))?""")
_RAW_TEXT_END = {
    name: re.compile(rf"</{name}[^>]*+>?|\Z", re.IGNORECASE)
    for name in ("script", "style", "title")
}
_TAGS = {name.lower(): name for name in vocabulary.TAGS}
_PLAIN_ATTRIBUTES = {name.lower(): name for name in vocabulary.PLAIN_ATTRIBUTES}
_CHOICES = ("checkbox", "radio")
_TAG_STEPS = 3
_ATTRIBUTE_STEPS = 4
_ENTITY_STEPS = 4
_COPIED_CHARACTERS_PER_STEP = 10
_OWN_PREFIX = "pysb-output-"


class Rewrite:
    """With `in_flow`, whatever would need a container round it is dropped instead."""

    def __init__(self, review: Review, source: str, *, in_flow: bool = False) -> None:
        self.pieces: list[str] = []
        self.text: list[str] = []
        self.sheets: list[str] = []
        self.scripts: list[str] = []
        self.has_script = False
        self.needs_container = False
        self.interactive: dict[str, None] = {}  # Tags that work only in a frame.
        self._review = review
        self._in_flow = in_flow
        self._open: list[str] = []
        self._copy_steps = [0]  # At each depth, what copying the open formatting elements costs.
        self._source = source
        self._read()

    def _read(self) -> None:
        source, position = self._source, 0
        while token := _TOKEN.search(source, position):
            self._review.spend(_TAG_STEPS + self._copy_steps[-1])
            self._add_text(source[position : token.start()])
            position = token.end()
            name = (token["name"] or "").lower()
            if token["end"]:
                self._close(name)
            elif name in _RAW_TEXT_END:
                end = _RAW_TEXT_END[name].search(source, position)
                assert end is not None
                self._add_raw(name, token["attributes"], source[position : end.start()])
                position = end.end()
            elif name:
                self._start(name, token["attributes"])
        self._add_text(source[position:])
        while self._open:
            self._pop()

    def _add_text(self, text: str) -> None:
        if text:
            self.text.append(text)
            self.pieces.append(text.replace("<", "&lt;"))

    def _add_raw(self, name: str, attributes: str, body: str) -> None:
        if name == "script":
            self.has_script = True
            self.scripts.append(body)
            found = self._parse(attributes)
            if address := found.get("src") or found.get("href"):
                self._review.withhold(address, LOADS)
        elif name == "style":
            self.sheets.append(body)

    def _start(self, name: str, attributes: str) -> None:
        found = self._parse(attributes) if attributes else {}
        if name not in _TAGS or (name == "input" and found.get("type") not in _CHOICES):
            self._drop(name, found)
            return
        while self._open and self._open[-1] in vocabulary.SIBLINGS.get(name, ()):
            self._pop()
        kept = "".join([self._attribute(name, key, value) for key, value in found.items()])
        self.pieces.append(f"<{_TAGS[name]}{kept}>")
        if name in vocabulary.VOID_TAGS:
            return
        self._open.append(name)
        is_copied = name in vocabulary.FORMATTING_TAGS
        steps = _TAG_STEPS + len(kept) // _COPIED_CHARACTERS_PER_STEP if is_copied else 0
        self._copy_steps.append(self._copy_steps[-1] + steps)
        if len(self._open) > MAX_DEPTH:
            raise OutputRefused(f"its elements are nested more than {MAX_DEPTH} deep")
        if name not in vocabulary.HTML_TAGS and attributes.endswith("/"):
            self._pop()

    def _drop(self, name: str, found: dict[str, str]) -> None:
        self.has_script |= any(key.startswith("on") for key in found)
        addresses = [found[key] for key in found if key in vocabulary.LOADING_ATTRIBUTES]
        if addresses or name in vocabulary.LOADING_TAGS:
            self._review.withhold(next(filter(None, addresses), f"<{name}>"), LOADS)
        elif found.get("http-equiv", "").lower() == "refresh":
            self._review.withhold("<meta>", "it would leave the page")
        elif name in vocabulary.INTERACTIVE_TAGS or name == "input":
            self.interactive[name] = None

    def _close(self, name: str) -> None:
        if name in self._open:
            while self._pop() != name:
                pass

    def _pop(self) -> str:
        name = self._open.pop()
        self._copy_steps.pop()
        self.pieces.append(f"</{_TAGS[name]}>")
        return name

    def _parse(self, attributes: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for match in _ATTRIBUTE.finditer(attributes):
            self._review.spend(_ATTRIBUTE_STEPS)
            value = unescape(self._review, match[2] or match[3] or match[4] or "")
            found.setdefault(match[1].lower().removeprefix("xlink:"), value)
        return found

    def _attribute(self, tag: str, name: str, value: str) -> str:
        kept = self._value(tag, name, value)
        if kept is None:
            return ""
        return f' {_PLAIN_ATTRIBUTES.get(name, name)}="{html.escape(kept)}"'

    def _value(self, tag: str, name: str, value: str) -> str | None:
        if (tag, name) in (("input", "id"), ("input", "name"), ("label", "for")):
            # A label must not be able to press one of the page's own controls.
            return _OWN_PREFIX + value.removeprefix(_OWN_PREFIX)
        if (tag, name) == ("a", "id"):
            return None  # It would become a global variable that reads as the link's address.
        if name in ("id", "transform") or (name == "class" and value != "dataframe"):
            self.needs_container = True  # Each can lay the element over the notebook.
            return None if self._in_flow else value
        if name in _PLAIN_ATTRIBUTES or (name, value) == ("target", "_blank"):
            return value
        if name == "style":
            return self._style(value)
        if name in vocabulary.PAINT_ATTRIBUTES:
            if css.loads_nothing(self._review, value):
                return value
            self._review.withhold(value, LOADS)
        elif name in vocabulary.LOADING_ATTRIBUTES:
            return self._address(tag, name, value.strip(" \t\n"))
        elif name.startswith("on"):
            self.has_script = True
        return None

    def _style(self, style: str) -> str | None:
        if css.stays_in_flow(style):
            return style
        if self._in_flow:
            self._review.withhold("style", "only colours, fonts and sizes may be set here")
            return None
        self.needs_container = True
        return css.clean_style(self._review, style)

    def _address(self, tag: str, name: str, url: str) -> str | None:
        match tag, name:
            case "a", "href":
                if urls.is_link(url):
                    return url
                self._review.withhold(url, "following this link could run script")
                return None
            case ("img", "src") | ("video", "poster") if urls.is_inline_image(url):
                return url
            case "audio" | "video" | "source", "src" if urls.is_inline_recording(url):
                return url
            case "use" | "lineargradient" | "radialgradient", "href" if urls.is_fragment(url):
                return url
        if url:
            self._review.withhold(url, LOADS)
        return None


def unescape(review: Review, text: str) -> str:
    if "&" not in text:
        return text
    review.spend(text.count("&") * _ENTITY_STEPS)
    try:
        return html.unescape(text)
    except ValueError:  # A number with more digits than Python converts.
        raise OutputRefused("it holds a character reference that cannot be read") from None
