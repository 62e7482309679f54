"""What the host keeps of a denial, and of the run of a cell in which it came up."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pysb_kernel.policy.choice import Choice, key_of
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.withheld import DisplayStatus

#: A question with this key is about one call. No answer to it adds a rule.
ONE_CALL = "install"


class CellKey(NamedTuple):
    """Tells a cell's next run from other cells: by the front end's id, or else by its text."""

    cell_id: str | None
    digest: bytes

    def matches(self, other: "CellKey") -> bool:
        if self.cell_id and other.cell_id:
            return self.cell_id == other.cell_id
        return self.digest == other.digest


@dataclass(eq=False)
class Run:
    """One run of a cell, or another stretch of time in which denials come up."""

    #: A person is asked few questions: they have choices, are shared, and a no is remembered.
    #: Else each call is asked about by itself.
    is_attended: bool = False
    #: Whether whoever is asked sees the choices, or only the denial's own rule.
    has_choices: bool = False
    once: list[str] = field(default_factory=list)  # accepted until it ends
    refusals: Counter[str] = field(default_factory=Counter)  # by key
    finished: bool = False


@dataclass(eq=False)
class DenialRecord(DisplayStatus):
    denial: Denial
    profile: Profile
    cell: CellKey | None
    run: Run = field(default_factory=Run)
    choices: list[Choice] | None = None  # made when first needed
    question: tuple[str, ...] = ()  # the rules that are asked about
    card: str | None = None  # the denial that was already waiting when this one was held
    others: list[str] = field(default_factory=list)  # a few targets that were folded into it
    reason: str | None = None
    scope: str | None = None  # in which it was accepted
    accepted: Choice | None = None
    verdict: asyncio.Future[bool] | None = None  # while its call is held
    callers: int = 0  # the calls that wait for the verdict
    asked: bool = False
    refused: bool = False
    let_through: bool = False
    settled_by_another: bool = False  # Whoever accepts a list of denials may still come to it.

    @property
    def accepted_rule(self) -> str | None:
        return self.accepted.rules[0] if self.accepted else None

    @property
    def is_for_one_call(self) -> bool:
        return key_of(self.denial) == ONE_CALL

    def explain(self, reason: str) -> None:
        refused, to, cure = self.denial.message.partition(". To allow it, ")
        self.reason = reason
        self.denial = replace(self.denial, message=f"{refused}. {reason}{to}{cure}")

    @property
    def status(self) -> str:
        if self.scope:
            return "accepted"
        return "held" if self.verdict else "open"
