"""The attributes that a `str.format` template reads."""

import _string  # type: ignore[import-not-found]
from collections.abc import Iterator


def attributes_in_field(field: str) -> Iterator[str]:
    _, steps = _string.formatter_field_name_split(field)
    return (name for is_attribute, name in steps if is_attribute)


def attributes_in(template: str) -> list[str]:
    """Stop at a malformed part, as formatting will."""
    found: list[str] = []
    try:
        for _, field, spec, _ in _string.formatter_parser(template):
            found += attributes_in_field(field or "")
            # Formatting allows one level of fields inside a spec.
            for _, inner, _, _ in _string.formatter_parser(spec or ""):
                found += attributes_in_field(inner or "")
    except ValueError:
        pass
    return found
