"""TeX commands that hand CSS, attributes or an address to MathJax.

MathJax typesets any text on the page, so this check serves HTML, Markdown and widgets too. A macro
can assemble a command's arguments but not its name, so a command passes only in a literal form.
"""

import re

from pysb_kernel.output.review import Refused, Review

_OPENS_MATH = re.compile(r"\$|\\[(\[]|\\begin|\\(?:eq)?ref")
_COLOUR = r"\{[\w !.,-]{1,40}\}"
_HARMLESS_ARGUMENTS = {
    "style": r"\{[\w :;%.,-]{0,200}\}",
    "bbox": r"(?:\[[\w :;%.,-]{0,200}\])?\{",
    "fcolorbox": _COLOUR * 2,
    "definecolor": _COLOUR * 3,
    "unicode": r"\{\w{1,8}\}",
    "href": r"\{https?://[\w./?=&~:+-]{1,500}\}",
    "require": r"\{[A-Za-z]{1,40}\}",
    "mmlToken": r"(?!)",
}
_RISKY = re.compile(
    "|".join(rf"\\{name}(?![A-Za-z])(?!{form})" for name, form in _HARMLESS_ARGUMENTS.items())
)


def is_harmless(text: str) -> bool:
    return "\\" not in text or not _OPENS_MATH.search(text) or not _RISKY.search(text)


def require_harmless(text: str) -> None:
    if not is_harmless(text):
        raise Refused("its TeX sets a style or an address that the browser could load")


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    require_harmless("$" + source)  # Some front ends typeset it without delimiters.
    return mime, source
