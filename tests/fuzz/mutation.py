"""Crosses an input with another. Random bytes alone seldom get past a parser's syntax."""

import json
import re
from random import Random

from tests.support.json_values import places

_TOKEN = re.compile(rb"\w+|.", re.DOTALL)
_ODD_BYTES = [
    *(bytes([byte]) for byte in b"\0\1\t\n\r \"#$%&'*,-./:<=>?[\\]{|}~\x7f\xff"),
    *(text.encode() for text in ("é", "ß", "\u2028", "\U0001f600", "9" * 30, "..", "${", "[]")),
]
_ODD_JSON = [None, True, 0, -1, 1, 2, 2**31, 2**63, 10**30, 0.5, "", "\ud800", "\0", [], [[]], {}]


def mutated(data: bytes, other: bytes, random: Random) -> bytes:
    """Replace a few words or a JSON value by some of `other`, or by something odd."""
    try:
        value, donor = [json.loads(data)], [json.loads(other), *_ODD_JSON]
    except (ValueError, RecursionError):
        return _spliced(data, other, random)
    parent, key = random.choice(places(value))
    source, place = random.choice(places(donor))
    if parent is not value and random.random() < 0.1:
        del parent[key]
    elif isinstance(parent[key], str) and random.random() < 0.5:
        text = _spliced(parent[key].encode(errors="replace"), other, random)
        parent[key] = text.decode(errors="replace")
    else:
        parent[key] = source[place]
    return json.dumps(value[0]).encode()


def _spliced(data: bytes, other: bytes, random: Random) -> bytes:
    tokens, donor = _TOKEN.findall(data), _TOKEN.findall(other)
    at, start = random.randint(0, len(tokens)), random.randint(0, len(donor))
    run = donor[start : start + random.choice((0, 1, 1, 2, 5, 20))]
    new = random.choice((run, run, [random.choice(_ODD_BYTES)]))
    tokens[at : at + random.choice((0, 1, 1, 2, 5))] = new
    return b"".join(tokens)
