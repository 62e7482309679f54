"""The part of Vega's expression language that only computes, from a row and from parameters.

The rest can reach the page: through `event`, through the scene's items, and through objects whose
`toString` is a function of the sender's choice.
"""

import re
from typing import NamedTuple

from pysb_kernel.output.review import OutputRefused, words

_TEXT_FUNCTIONS = words(
    """dayAbbrevFormat dayFormat format join lower monthAbbrevFormat monthFormat pad replace reverse
    slice split substring timeFormat toString trim truncate upper utcFormat"""
)
_FUNCTIONS = _TEXT_FUNCTIONS | words(
    """abs acos asin atan atan2 ceil clamp cos cumulativeNormal date datetime day dayofyear
    densityNormal exp extent floor hcl hours hsl hypot if indexof inrange isArray isBoolean isDate
    isDefined isFinite isNaN isNumber isString isValid lab lastindexof length lerp log luminance max
    milliseconds min minutes month now parseFloat parseInt peek pow quantileNormal
    quantileUniform quarter random regexp rgb round sampleNormal sampleUniform seconds sequence sin
    span sqrt tan test time timeOffset timeParse toBoolean toDate toNumber utc utcdate utcday
    utchours utcminutes utcmonth utcOffset utcParse utcquarter utcseconds utcyear week year"""
)
_CONSTANTS = words(
    """datum true false null width height NaN E LN2 LN10 LOG2E LOG10E PI SQRT1_2 SQRT2 MIN_VALUE
    MAX_VALUE"""
)
_STRING = r"""'(?:[^'\\\n]|\\['"n])*+'|"(?:[^"\\\n]|\\['"n])*+\""""
_NAME = r"[^\W\d]\w*+"
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<number>(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?\d++)?+)
        | (?P<string>{_STRING})
        | (?P<call>{_NAME})\s*+\(
        | datum\s*+\[\s*+(?P<column>{_NAME})\s*+\]
        | (?P<name>{_NAME})
        | (?P<mark>[-+*%<>=!&|?:,()\[\]]|/(?![/*]))
    )""",
    re.VERBOSE,
)
_MEMBER = re.compile(rf"\s*+(?:\.\s*+({_NAME})|\[\s*+(?:({_STRING})|\d++)\s*+\])")


class Expression(NamedTuple):
    parameters: set[str]
    texts: list[str]  # Its strings, and the members that it names.
    builds_text: bool
    picks_column: bool  # by a parameter's value


def read(source: str) -> Expression:
    parameters: set[str] = set()
    texts: list[str] = []
    builds_text = picks_column = after_value = False
    is_empty = not source
    position, depth, source = 0, 0, source.rstrip()
    while position < len(source):
        if after_value and (member := _MEMBER.match(source, position)):
            texts.append(member[1] or (member[2] or "")[1:-1])
            position = member.end()
            continue
        token = _TOKEN.match(source, position)
        if token is None or not _may_follow(token["mark"], after_value):
            raise OutputRefused("its expression does more than compute with the data")
        position, mark, call = token.end(), token["mark"], token["call"]
        if call and call not in _FUNCTIONS:
            raise OutputRefused("its expression calls a function that is not listed")
        depth += bool(call or mark in ("(", "[")) - (mark in (")", "]"))
        if depth < 0:
            raise OutputRefused("its expression closes a bracket that it did not open")
        if token["string"]:
            texts.append(token["string"][1:-1])
        parameters.update(filter(None, (token["name"], token["column"])))
        builds_text |= mark == "+" or call in _TEXT_FUNCTIONS
        picks_column |= token["column"] is not None
        after_value = not call and mark in (None, ")", "]")
    if depth or not (after_value or is_empty):  # It would change the meaning of what follows it.
        raise OutputRefused("its expression is not complete")
    return Expression(parameters - _CONSTANTS, texts, builds_text, picks_column)


def _may_follow(mark: str | None, after_value: bool) -> bool:
    if after_value:
        return mark not in (None, "(", "[")  # No computed member, and no call of a value.
    return mark != "/"  # It would begin a regular expression, in which quotes mean nothing.
