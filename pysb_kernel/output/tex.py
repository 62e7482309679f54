"""TeX commands that hand CSS, attributes or an address to MathJax.

MathJax typesets any text on the page, so this check serves HTML, Markdown and widgets too. A macro,
even one from an earlier output, can give a command other arguments than those written after it.
It cannot assemble a command's name, so the names are what is refused.
"""

import re

from pysb_kernel.output.review import OutputRefused, Review

_OPENS_MATH = re.compile(r"\$|\\[(\[]|\\begin|\\(?:eq)?ref")
_RISKY = re.compile(
    r"""\\(?:style|bbox|fcolorbox|unicode|mmlToken)(?![A-Za-z])
    # JupyterLab's MathJax checks these two itself, so their ordinary forms may pass.
    | \\href(?![A-Za-z]|\{https?://[\w./?=&~:+-]{1,500}\})
    | \\require(?![A-Za-z]|\{[A-Za-z]{1,40}\})""",
    re.VERBOSE,
)


def is_harmless(text: str) -> bool:
    if "\\" not in text:
        return True
    text = text.replace("\0", "")  # As an HTML parser does.
    return not _OPENS_MATH.search(text) or not _RISKY.search(text)


def require_harmless(text: str) -> None:
    if not is_harmless(text):
        raise OutputRefused("its TeX can set a style or an address that the browser would load")


def check(review: Review, mime: str, source: str) -> tuple[str, str]:
    require_harmless("$" + source)  # Some front ends typeset it without delimiters.
    return mime, source
