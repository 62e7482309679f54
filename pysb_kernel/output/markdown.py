"""Markdown under `safe`.

Markdown parsers disagree, and front ends splice TeX back into the HTML that theirs made. So text
stays Markdown only if no parser could find markup or an image in it. Anything else is rendered
here, and goes on as HTML.
"""

import functools
import re
from html import escape
from typing import TYPE_CHECKING, Any

from pysb_kernel.output import html, tex, urls
from pysb_kernel.output.markup import unescape
from pysb_kernel.output.review import LOADS, Review, has_markup

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_STEPS_PER_CHARACTER = 3
_STEPS_PER_TOKEN = 8

_ADDRESS = r"(?:https?://[\w./?=&#%~:+,@-]++|[\w./#%~+-]++)"
_ODD_LINK = re.compile(rf"\]\((?!{_ADDRESS}[) ])")
_ODD_TARGET = rf"\]:(?! ?{_ADDRESS}(?:\s|\Z))"
# Python is full of "]:", so look for a label that starts its line, after any list or quote marks.
_ODD_DEFINITION = re.compile(rf"(?:\A|[\r\n])[^\r\nA-WYZa-wyz]*\[[^\[\]]*+{_ODD_TARGET}")
_OPENS_MATH = re.compile(r"\$|\\\\[(\[]|\\begin", re.IGNORECASE)
_IMAGE = re.compile(r"!\[([^\[\]]*+)\](?:\([^()\[]*+\)|\[[^\[\]]*+\])?")
_MATH = re.compile(
    r"(?<!\\)(?:\$\$[^$`]++\$\$|\$(?:[^$`\n]|\n(?!\n))++\$)"
    r"|\\begin\{([a-z]{1,20}\*?)\}[^`$]{0,5000}?\\end\{\1\}"
)
_MARK = "\ue000"  # A private-use character that brackets the number of a formula.
_BASE64 = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{200,}+")
_BASE64_NUMBER = re.compile(r"(?<=;base64,)pysb(\d{1,9})x")


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    runs: list[str] = []  # A picture's bytes would take the parser longer than all of the text.

    def set_aside(run: re.Match[str]) -> str:
        runs.append(run[0])
        return f"pysb{len(runs) - 1}x"

    def put_back(number: re.Match[str]) -> str:
        run = runs[int(number[1])] if int(number[1]) < len(runs) else number[0]
        review.spend(len(run) // 25)
        return run

    short = source if _BASE64_NUMBER.search(source) else _BASE64.sub(set_aside, source)
    review.spend(len(short) // 5)
    if _is_plain(review, short):
        return mime, source
    sent, text = _render(review, mime, short)
    text = _BASE64_NUMBER.sub(put_back, text)
    return (sent, text) if sent == mime else html.check(review, sent, text)


def _render(review: Review, mime: str, source: str) -> tuple[str, str]:
    """Plain Markdown, or HTML that is still to be checked."""
    review.spend(len(source) * _STEPS_PER_CHARACTER + 100 * source.count("\\begin"))
    source = re.sub(r"\r\n?", "\n", source)
    formulas: list[str] = []

    def set_aside(formula: re.Match[str]) -> str:
        if re.search(r"</[a-z]|\]\(", formula[0]):
            return formula[0]  # Two prices with markup between them.
        formulas.append(formula[0])
        return f"{_MARK}{len(formulas) - 1}{_MARK}"

    def put_back(number: re.Match[str]) -> str:
        formula = formulas[int(number[1])] if int(number[1]) < len(formulas) else ""
        review.spend(len(formula))
        return escape(formula)

    if (trimmed := _without_images(review, source)) is not None:
        return mime, trimmed
    tokens, environment = _parse(review, _MATH.sub(set_aside, source.replace(_MARK, "")))
    markup = _parser().renderer.render(tokens, _parser().options, environment)
    return "text/html", re.sub(rf"{_MARK}(\d{{1,9}}){_MARK}", put_back, markup)


def _is_plain(review: Review, source: str) -> bool:
    if has_markup(source) or "![" in source or "@@" in source or _ODD_LINK.search(source):
        return False
    if "mermaid" in source or re.search(r"<[^\s<>]*+>", source):  # Diagrams load images; autolinks.
        return False
    hides_brackets = "\\" in source or "$" in source
    if re.search(_ODD_TARGET, source) and (hides_brackets or _ODD_DEFINITION.search(source)):
        return False
    if '"' in source and _OPENS_MATH.search(source):
        return False  # TeX that is spliced into an attribute could end it.
    fences = (line for line in source.split("\n") if "```" in line or "~~~" in line)
    if any(map(_OPENS_MATH.search, fences)):
        return False  # Spliced into the block's class, it could name one of the page's.
    # What MathJax may be left with once the parser has taken escapes and references away.
    unescaped = re.sub(r"\\([!-/:-@\[-`{-~])", r"\1", source) if "\\" in source else source
    return all(tex.is_harmless(unescape(review, text)) for text in {source, unescaped})


def _without_images(review: Review, source: str) -> str | None:
    """The text less its remote images and their definitions, if that leaves it plain."""
    if "![" not in source or has_markup(source):
        return None
    tokens, environment = _parse(review, source)
    children = [child for token in tokens for child in token.children or ()]
    images = [str(child.attrs["src"]) for child in children if child.type == "image"]
    remote = {address: None for address in images if not urls.is_inline_image(address)}
    lines = source.split("\n")
    for definition in environment.get("references", {}).values():
        if definition["href"] in remote:
            start, end = definition["map"]
            lines[start:end] = [""] * (end - start)
    trimmed, count = _IMAGE.subn(r"\1", "\n".join(lines))
    if count != len(images) or remote.keys() != set(images) or not _is_plain(review, trimmed):
        return None
    for address in remote:
        review.withhold(address, LOADS)
    return trimmed


def _parse(review: Review, source: str) -> tuple[list[Any], dict[str, Any]]:
    review.spend(source.count("\n") * len(source) // 5_000)  # A definition grows line by line.
    # Each of these that is never closed makes the parser search the rest of the paragraph.
    review.spend((source.count("<!") + source.count("<?")) * len(source) // 200)
    environment: dict[str, Any] = {"review": review, "charged": 0}
    tokens = _parser().parse(source, environment)
    for token in tokens:
        for child in token.children or ():
            # One long definition can be used many times.
            review.spend(sum(len(str(value)) for value in child.attrs.values()) // 10)
        if token.type == "fence" and token.info.strip().startswith("mermaid"):
            review.withhold("mermaid", "a diagram can load images, so its text is shown")
    return tokens, environment


def _charge_block(state: Any, *_: object) -> bool:
    """A table pads its short rows, so a little text can make a great many tokens."""
    made, state.env["charged"] = len(state.tokens) - state.env["charged"], len(state.tokens)
    state.env["review"].spend((made + 1) * _STEPS_PER_TOKEN)
    return False


def _charge_inline(state: Any, *_: object) -> bool:
    # Several of the parser's rules copy the rest of the paragraph.
    state.env["review"].spend(_STEPS_PER_TOKEN + len(state.src) // 10_000)
    return False


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # Judged, and reported, as HTML.
    parser.block.ruler.before("table", "charge", _charge_block)
    parser.inline.ruler.before("text", "charge", _charge_inline)
    return parser
