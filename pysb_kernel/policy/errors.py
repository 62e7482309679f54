"""What goes wrong with profiles. Each message names the cause and the fix."""

from collections.abc import Iterable
from typing import NamedTuple

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.wording import printable


class Location(NamedTuple):
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return printable(self.file) + (f":{self.line}" if self.line else "")


class Problem(NamedTuple):
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{Location(self.file, self.line)}: {printable(self.message, 1000)}"


class ProfileError(Exception):
    """A profile file, the pin or the ceiling is invalid."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @classmethod
    def at(cls, file: str, line: int | None, message: str) -> "ProfileError":
        return cls([Problem(file, line, message)])

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class UnknownProfile(Exception):
    """No profile has the name that was asked for."""


class SelectionRefused(Exception):
    """Cell text named a profile that it may not select."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal

    def __str__(self) -> str:
        return self.refusal.message


class RuleRefused(Exception):
    """A rule cannot be granted or saved, or a file cannot be trusted. Nothing was changed."""
