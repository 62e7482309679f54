"""Hypothesis strategies for JSON, and for damaging it."""

import copy
from typing import Any

from hypothesis import strategies as st

_SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
)
JSON = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=6,
)


def places(value: Any) -> list[tuple[Any, Any]]:
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@st.composite
def damaged(draw: st.DrawFn, original: Any, extras: st.SearchStrategy[Any] = JSON) -> Any:
    """A copy with one or two parts removed, replaced, or swapped for another of its parts."""
    value = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 2))):
        if found := places(value):
            picks = st.integers(0, len(found) - 1).map(found.__getitem__)
            parent, key = draw(picks)
            if draw(st.integers(0, 4)):
                parent[key] = draw(extras | picks.map(lambda p: copy.deepcopy(p[0][p[1]])))
            else:
                del parent[key]
    return value
