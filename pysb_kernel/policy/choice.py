"""The answers that a person is offered for a denial."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pysb_kernel.policy.denial import Denial, Refusal
from pysb_kernel.policy.exposure import READ, WRITE, FileRules

_LEVELS = {"expose-ro": READ, "expose-rw": WRITE}


class Choice(NamedTuple):
    """One answer. With no rules, it refuses."""

    label: str
    rules: tuple[str, ...]
    risk: str

    def to_json(self) -> dict[str, Any]:
        return {"label": self.label, "rules": list(self.rules), "risk": self.risk}


REFUSE = Choice("Refuse", (), "low")


class Surroundings(NamedTuple):
    """Where the notebook is. The paths are real ones."""

    folder: str
    project: str
    home: str
    environ: Mapping[str, str]
    #: The rules that were accepted for this profile so far in the session.
    granted: Sequence[str] = ()


def key_of(refused: Refusal | Denial) -> str:
    return (refused.rule or "").partition("=")[0]


def is_about_a_path(refused: Refusal | Denial) -> bool:
    return key_of(refused) in _LEVELS


def is_open(files: FileRules, refused: Refusal | Denial) -> bool:
    """Whether these rules give what was refused, which must be about a path."""
    key, _, path = str(refused.rule).partition("=")
    access = files.access(path)
    if refused.action == "create" and access.dotfile == path:  # A new dotfile is the cell's own.
        access = files.access(posixpath.dirname(path))
    return access.level >= _LEVELS[key]


def is_asked_by(rules: Sequence[str], refused: Refusal | Denial) -> bool:
    """Whether a question about these rules is also one about that refusal."""
    if refused.rule in rules or not is_about_a_path(refused):
        return refused.rule in rules
    prefix = f"{key_of(refused)}="
    paths = frozenset(rule.removeprefix(prefix) for rule in rules if rule.startswith(prefix))
    return is_open(FileRules(writable=paths, dotfiles_closed=True), refused)
