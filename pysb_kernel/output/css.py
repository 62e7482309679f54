"""CSS that loads nothing, and style sheets that reach only their own output."""

import re
from typing import Any

from pysb_kernel.output import urls
from pysb_kernel.output.review import OutputRefused, Review, words

Token = Any

_MAX_NESTING = 16
_STEPS_PER_CHARACTER = 2
_STEPS_PER_MARK = 6
_SIMPLE = re.compile(r"[\w\s#%.,:;!+-]*")  # No function, string or escape: nothing to parse.
_FUNCTIONS = words(
    """rgb rgba hsl hsla hwb lab lch oklab oklch color color-mix light-dark var calc min max clamp
    linear-gradient radial-gradient conic-gradient repeating-linear-gradient
    repeating-radial-gradient repeat minmax fit-content counter counters cubic-bezier steps rect
    inset circle ellipse polygon matrix translate translatex translatey translate3d scale scalex
    scaley rotate skew skewx skewy blur brightness contrast drop-shadow grayscale hue-rotate invert
    opacity saturate sepia not is where has nth-child nth-last-child nth-of-type nth-last-of-type
    lang dir"""
)
_ATOMS = words("ident whitespace number percentage dimension hash string")
_CONDITIONS = ("media", "supports", "container")
# The page itself, and what a sheet asks of it to tell a dark theme from a light one.
_PAGE = re.compile(
    r"""(?::root|html|body)(?![\w-])((?:\.[\w-]++|\[[\w-]++(?:=(?:"[\w -]*+"|[\w-]++))?\])*+)"""
)

# These stay within their element's box, so they need no container round them.
_IN_FLOW = re.compile(
    r"(?:\s*+(?:color|background(?:-color)?|text-(?:align|decoration)|vertical-align|white-space"
    r"|font-(?:weight|style|family|size)|(?:min-|max-)?(?:width|height)|(?:border|padding)[a-z-]*+)"
    r"\s*+:[\w\s#%.,!-]*+(?:;|\Z)){0,50}\s*+"
)
_DATAFRAME_SHEET = re.compile(
    r"(?:\s*+\.dataframe(?: (?:t[a-z]{1,4})(?::[a-z-]{1,20})?){1,4} \{"
    r"\s*+(?:text|vertical)-align: [a-z]{1,10};\s*+\}){0,20}\s*+"
)


def stays_in_flow(style: str) -> bool:
    return _IN_FLOW.fullmatch(style) is not None


def is_dataframe_sheet(sheet: str) -> bool:
    """Whether it only aligns the cells of data frames, as the sheet of every pandas table does."""
    return _DATAFRAME_SHEET.fullmatch(sheet) is not None


def loads_nothing(review: Review, value: str) -> bool:
    return bool(_SIMPLE.fullmatch(value)) or _are_harmless(_tokens(review, value))


def clean_style(review: Review, style: str) -> str:
    """Clean the value of a style attribute."""
    if _SIMPLE.fullmatch(style):
        return style
    return _block(review, _tokens(review, style), None, 0)


def scope_sheet(review: Review, sheet: str, scope: str) -> str:
    """Clean a style sheet, and confine its rules to the element of class `scope`."""
    rules = _block(review, _tokens(review, sheet), f":where(.{scope})", 0)
    return rules.replace("<", r"\3c ")  # Only strings still hold one; it must not end the element.


def _tokens(review: Review, text: str) -> list[Token]:
    import tinycss2  # Plain tables never get this far.

    review.spend(len(text) * _STEPS_PER_CHARACTER + sum(map(text.count, ",(")) * _STEPS_PER_MARK)
    try:
        return list(tinycss2.parse_component_value_list(text, skip_comments=True))
    except ValueError:  # A number with more digits than Python converts.
        raise OutputRefused("its CSS cannot be parsed") from None


def _are_harmless(tokens: list[Token], depth: int = 0) -> bool:
    return depth < _MAX_NESTING and all(_is_harmless(token, depth) for token in tokens)


def _is_harmless(token: Token, depth: int) -> bool:
    if token.type == "literal":
        return token.value not in ("<", "<!--", "\\")
    if token.type in ("() block", "[] block"):
        return _are_harmless(token.content, depth + 1)
    if token.type == "url":
        return _is_local(token.value)
    if token.type != "function":
        return token.type in _ATOMS
    if token.lower_name == "url":
        return all(part.type == "string" and _is_local(part.value) for part in token.arguments)
    return token.lower_name in _FUNCTIONS and _are_harmless(token.arguments, depth + 1)


def _is_local(url: str) -> bool:
    return urls.is_fragment(url) or urls.is_inline_image(url)


def _block(review: Review, tokens: list[Token], scope: str | None, depth: int) -> str:
    """Rebuild rules and declarations. `scope` is None once inside a scoped rule."""
    import tinycss2

    if depth >= _MAX_NESTING:
        raise OutputRefused(f"its CSS is nested more than {_MAX_NESTING} deep")
    # A declaration is tried first, and may read to the end of the list before it fails.
    items = (
        tinycss2.parse_rule_list(tokens, skip_whitespace=True)
        if scope
        else tinycss2.parse_blocks_contents(_charged(review, tokens), skip_whitespace=True)
    )
    kept = []
    for item in items:
        if item.type == "declaration":
            kept.append(_declaration(review, item))
        elif item.type != "error" and (head := _rule_head(review, item, scope)):
            inner = scope if item.type == "at-rule" else None
            kept.append(f"{head} {{{_block(review, item.content, inner, depth + 1)}}}\n")
    return "".join(kept)


def _charged(review: Review, tokens: list[Token]) -> list[Token]:
    review.spend(len(tokens) * sum(token.type == "{} block" for token in tokens) // 4)
    return tokens


def _declaration(review: Review, item: Token) -> str:
    if not re.fullmatch(r"[\w-]+", item.name) or not _are_harmless(item.value):
        review.withhold(f"CSS {item.name}", "it could make the browser load something")
        return ""
    return f"{item.name}: {_text(item.value)}{' !important' if item.important else ''};"


def _rule_head(review: Review, rule: Token, scope: str | None) -> str | None:
    if rule.type == "at-rule":
        if rule.lower_at_keyword in _CONDITIONS and rule.content and _are_harmless(rule.prelude):
            return f"@{rule.lower_at_keyword} {_text(rule.prelude)}"
        review.withhold(f"CSS @{rule.at_keyword}", "it loads something or affects the whole page")
        return None
    selectors: list[list[Token]] = [[]]
    for token in rule.prelude:
        if token == ",":
            selectors.append([])
        else:
            selectors[-1].append(token)
    if _are_harmless(rule.prelude) and ";" not in rule.prelude:
        texts = [_text(selector) for selector in selectors]
        if scope:
            return ", ".join(_scoped(text, scope) for text in texts)
        # Anywhere but first, `&` lets a nested rule select outside its parent.
        if not any("&" in text[1:] for text in texts):
            return ", ".join(texts)
    review.withhold("CSS selector", "it could reach outside its output")
    return None


def _scoped(selector: str, scope: str) -> str:
    page = _PAGE.match(selector)
    if page is None:
        return f"{scope} {selector}"
    rest = selector[page.end() :]
    if page[1] and rest[:1] in ("", " "):
        return f"{page[0]} {scope}{rest}"
    return scope + page[1] + rest


def _text(tokens: list[Token]) -> str:
    import tinycss2

    # Trimmed as tokens: a space may be the end of an escape.
    solid = [index for index, token in enumerate(tokens) if token.type != "whitespace"]
    return str(tinycss2.serialize(tokens[solid[0] : solid[-1] + 1])) if solid else ""
