"""Small helpers for messages that quote text from a file or a cell."""

from collections.abc import Iterable


def printable(text: str, limit: int = 400) -> str:
    """Spell out control characters and direction marks, and shorten the middle of a long text."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return f'"{printable(text, 120)}"'


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word, or all of them if there are few."""
    from difflib import SequenceMatcher

    spelling = word[:100].lower().replace("_", "-")
    likeness = {one: SequenceMatcher(None, one.lower(), spelling).ratio() for one in sorted(valid)}
    nearest = max(likeness, key=likeness.__getitem__)
    if likeness[nearest] >= 0.6 or len(likeness) > 8:
        return f"Did you mean {quoted(nearest)}?"
    return f"Use one of: {', '.join(map(printable, likeness))}."
