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
    import difflib

    words = sorted(valid)
    spelling = word[:100].lower().replace("_", "-")
    cutoff = 0.6 if len(words) <= 8 else 0.0
    if nearest := difflib.get_close_matches(spelling, words, n=1, cutoff=cutoff):
        return f"Did you mean {quoted(nearest[0])}?"
    return f"Use one of: {', '.join(map(printable, words))}."
