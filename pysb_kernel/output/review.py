"""What the parts of the filter share: the record of one message's review, and its limits."""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

TEXT, SAFE, SCRIPTS, TRUSTED = LEVELS = ("text", "safe", "scripts", "trusted")

MAX_DEPTH = 100
MAX_STEPS = 4_000_000  # For each message. Parsers charge about one step a microsecond.
MAX_REPORTS = 20
LOADS = "the browser would load it"

_MAX_TARGET = 200
_PUNCTUATION = '<>=&"\\[(;'
_MARKUP = re.compile(r"<[A-Za-z/!?]")

T = TypeVar("T")
Content = dict[str, Any]


class MalformedOutput(ValueError):
    """The message breaks the Jupyter protocol in a way that no ordinary code can cause."""


class OutputRefused(Exception):
    """A whole representation must be withheld. `target` may name the part that is to blame."""

    def __init__(self, reason: str, target: str | None = None) -> None:
        super().__init__(reason)
        self.target = target


class NothingToShow(Exception):
    """A representation is left out, for a reason that has been reported already."""


class Withheld(NamedTuple):
    """`target` may quote the worker's text, cut short. `detail` never does."""

    target: str
    rule: str | None
    detail: str


SCRIPT = Withheld(
    "an output's script", "outputs=scripts", "script can send data away in a host name"
)


class Review:
    def __init__(self, level: str, granted: Container[str] = ()) -> None:
        if level not in LEVELS:
            raise ValueError(f"outputs must be one of {', '.join(LEVELS)}, not {level!r}")
        self.level = level
        self.granted = granted  # The comms of custom widgets that a person has let open.
        self.withheld: list[Withheld] = []
        self.losses = 0  # Counts repeats too.
        self._steps = 0

    def withhold(self, target: str, detail: str, needs: str | None = TRUSTED) -> None:
        self.losses += 1
        if len(self.withheld) > MAX_REPORTS:
            return
        if len(target) > _MAX_TARGET:
            target = target[: _MAX_TARGET - 3] + "..."
        report = Withheld(target, needs and f"outputs={needs}", detail)
        if report in self.withheld:
            return
        if len(self.withheld) == MAX_REPORTS:
            report = report._replace(target="further parts", detail="there are too many to list")
        self.withheld.append(report)

    def withhold_script(self) -> None:
        self.withhold(SCRIPT.target, SCRIPT.detail, SCRIPTS)

    @contextmanager
    def unreported(self) -> Iterator[None]:
        """For losses that a denial already stands for."""
        reported = len(self.withheld)
        try:
            yield
        finally:
            del self.withheld[reported:]

    def spend(self, steps: int) -> None:
        """Charge for work before doing it."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise OutputRefused("it is too large or complex to check")

    def spend_on_text(self, text: str) -> None:
        """Charge for scanning: little for a long run, such as base64, and more for punctuation."""
        self.spend(len(text) // 25)
        self.spend(sum(text.count(mark) for mark in _PUNCTUATION if mark in text))


def as_one(parts: Sequence[Withheld]) -> list[Withheld]:
    """One report for all that a rule would allow, with the least level that allows all of it."""
    allowable = [part for part in parts if part.rule]
    if len(allowable) < 2:
        return list(parts)
    first = max(allowable, key=lambda part: LEVELS.index(str(part.rule).removeprefix("outputs=")))
    if first != SCRIPT and SCRIPT in allowable:
        first = first._replace(detail=f"{first.detail}, and the output has script of its own")
    elif first != SCRIPT:
        first = first._replace(detail=f"{first.detail}, and other parts are withheld too")
    return [first, *(part for part in parts if not part.rule)]


def field(content: Content, key: str, kind: type[T], default: T | None = None) -> T:
    value = content.get(key)
    if value is None and default is not None:
        return default
    if not isinstance(value, kind):
        raise MalformedOutput(f"a message's {key} is not of type {kind.__name__}")
    return value


def is_shallow(value: object) -> bool:
    """Whether recursive code, here or in a client, can walk this JSON."""
    layer = [value]
    for _ in range(MAX_DEPTH + 1):
        layer = [
            child
            for parent in layer
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) is dict or type(child) is list
        ]
        if not layer:
            return True
    return False


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def is_strings(value: object) -> bool:
    return isinstance(value, list) and {str}.issuperset(map(type, value))


def has_markup(text: str) -> bool:
    return _MARKUP.search(text) is not None
