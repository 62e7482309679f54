"""What a person may do about a denial. Adapters call this; nothing that a worker sends does."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.denial import Denial, Refusal
from pysb_kernel.policy.errors import ProfileError, RuleRefused, UnknownProfile
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.learning import Learning
from pysb_kernel.session.withheld import GONE, DisplayStatus, KeptDisplays
from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Message

SCOPES = ("once", "session", "saved")
MAX_RECORDS = 2000

Ask = Callable[[Denial], Awaitable[str | None]]


class ApprovalError(ValueError):
    """Nothing was granted. The message says why."""


class CellKey(NamedTuple):
    """Tells a cell's next run from other cells: by the front end's id, or else by its text."""

    cell_id: str | None
    digest: bytes

    def matches(self, other: "CellKey") -> bool:
        if self.cell_id and other.cell_id:
            return self.cell_id == other.cell_id
        return self.digest == other.digest


@dataclass(eq=False)
class DenialRecord(DisplayStatus):
    denial: Denial
    profile: Profile
    cell: CellKey | None
    scope: str | None = None  # in which it was accepted
    accepted_rule: str | None = None
    verdict: asyncio.Future[bool] | None = None  # while its call is held
    asked: bool = False
    let_through: bool = False
    settled_by_another: bool = False  # Whoever accepts a list of denials may still come to it.

    @property
    def status(self) -> str:
        if self.scope:
            return "accepted"
        return "held" if self.verdict else "open"


class Approvals:
    def __init__(
        self,
        resolver: ProfileResolver,
        log: DecisionLog,
        notify: Callable[[Message], None],
        reapply: Callable[[], Awaitable[None]],
    ) -> None:
        """`reapply` brings every worker under the rules as they now stand."""
        self._resolver = resolver
        self._log = log
        self._notify = notify
        self._reapply = reapply
        self._records: dict[str, DenialRecord] = {}
        self._once: list[tuple[CellKey, str, str]] = []
        self._learning = Learning(resolver)
        self.displays = KeptDisplays()

    def record(self, denial_id: object) -> DenialRecord:
        record = self._records.get(denial_id) if isinstance(denial_id, str) else None
        if record is None:
            raise ApprovalError("This kernel knows no such denial. Run the cell again.")
        return record

    def is_held(self, denial_id: object) -> bool:
        return self.record(denial_id).verdict is not None

    def pending(self) -> list[DenialRecord]:
        """The denials that a person could still accept, oldest first."""
        return [
            record for record in self._records.values() if record.denial.rule and not record.scope
        ]

    async def accept(self, denial_id: object, scope: object, folder: bool = False) -> None:
        """Accept a denial's rule. `folder` widens a file's rule to the folder that holds it."""
        record = self.record(denial_id)
        if scope not in SCOPES:
            raise ApprovalError(f"The scope must be one of {', '.join(SCOPES)}.")
        if record.scope and not record.settled_by_another:
            raise ApprovalError("That denial has been accepted already.")
        rule, name = self._rule_for(record, folder), record.profile.name
        if scope == "once" and self.displays.state(record) == "gone":
            raise ApprovalError(GONE)
        with _as_approval_error():
            self._resolver.refresh()
            widened = self._resolver.widen(record.profile, [rule])
            if scope != "once":
                self._keep(name, [rule], str(scope))
            elif record.verdict is None and not record.has_display:
                self._keep_for_next_run(record, rule)
        record.scope, record.accepted_rule, record.settled_by_another = str(scope), rule, False
        self._log.write("accepted", id=record.denial.id, profile=name, rule=rule, scope=scope)
        if record.has_display:
            self._show_displays(record, widened.outputs)
        if scope != "once":
            await self._reapply()
            self._release_covered(record.profile, rule)
        self.release(record, allowed=True)
        self._notify({"event": "changed"})

    def propose(self, rule: str) -> DenialRecord:
        """Put a rule for the default profile before a person. Nothing is granted."""
        with _as_approval_error():
            self._resolver.refresh()
            profile = self._resolver.default()
            self._resolver.widen(profile, [rule])
        for record in reversed(self.pending()):
            if (record.denial.profile, record.denial.rule) == (profile.name, rule):
                return record
        # No refusal stands behind it to say how much it opens, so it is rated at the worst.
        message = f'An agent proposes {printable(rule)} for the profile "{profile.name}"'
        record = self.open(
            Refusal("profile", "propose", rule, rule, message, "high", "os"), profile, None
        )
        self._log.write("proposed", **record.denial.to_json())
        return record

    def refuse(self, denial_id: object) -> None:
        record = self.record(denial_id)
        if record.verdict is not None:
            self._log.write("refused", id=record.denial.id, profile=record.profile.name)
        self.release(record, allowed=False)

    async def revoke(self, profile: str, rule: str) -> None:
        with _as_approval_error():
            self._resolver.revoke(profile, rule)
        self._log.write("revoked", profile=profile, rule=rule)
        await self._changed()

    async def trust(self, digest: str | None = None) -> None:
        with _as_approval_error():
            self._resolver.trust(digest)
            self._resolver.refresh()
        self._log.write("trusted", digest=digest)
        await self._changed()

    @property
    def learning(self) -> bool:
        return self._learning.active

    def start_learning(self) -> None:
        with _as_approval_error():
            self._resolver.refresh()
        if not self._resolver.may_learn:
            raise ApprovalError(
                "Learning is forbidden here: by learn=false, or by a pin with no ceiling."
            )
        self._learning.start()
        self._log.write("learning", active=True)
        self._notify({"event": "changed"})

    def stop_learning(self) -> None:
        self._learning.active = False
        self._log.write("learning", active=False)
        self._notify({"event": "changed"})

    def proposals(self) -> dict[str, list[str]]:
        return self._learning.proposals()

    def discard_proposals(self) -> None:
        self._learning.forget()
        self._notify({"event": "changed"})

    async def accept_proposals(self, scope: object) -> None:
        if scope not in SCOPES[1:]:
            raise ApprovalError("Learned rules are accepted for the session, or saved.")
        with _as_approval_error():
            self._resolver.refresh()
            proposals = self.proposals()
            for name, rules in proposals.items():
                self._resolver.widen(self._resolver.choose(name), rules)
            for name, rules in proposals.items():
                self._keep(name, rules, str(scope))
                for rule in rules:
                    self._log.write("accepted", profile=name, rule=rule, scope=scope)
        self._learning.forget()
        await self._changed()

    # The rest is the engine's side.

    def open(self, refused: Refusal, profile: Profile, cell: CellKey | None) -> DenialRecord:
        denial = Denial.of(
            refused, id=os.urandom(12).hex(), profile=profile.name, home=os.path.expanduser("~")
        )
        record = self._records[denial.id] = DenialRecord(denial, profile, cell)
        if len(self._records) > MAX_RECORDS:
            del self._records[next(key for key, old in self._records.items() if not old.verdict)]
        return record

    def announce(self, record: DenialRecord) -> None:
        self._log.write("denied", **record.denial.to_json())
        self._notify({"event": "held" if record.verdict else "denial", "id": record.denial.id})

    def learn(self, profile: Profile, refusals: Sequence[Refusal]) -> bool:
        new = self._learning.admit(profile, refusals)
        for refused in new or ():
            self._log.write(
                "learned", profile=profile.name, target=refused.target, rule=refused.rule
            )
        return new is not None

    def hold(self, record: DenialRecord, profile: Profile) -> None:
        """Make the call wait for a person, unless nobody could accept it anyway."""
        if record.denial.rule and record.denial.kind != "budget":
            try:
                self._resolver.widen(profile, [record.denial.rule])
            except RuleRefused:
                return
            record.verdict = asyncio.get_running_loop().create_future()

    async def decide(
        self, record: DenialRecord, ask: Ask | None, say: Callable[[str], None]
    ) -> bool:
        """Wait for the answer, from `ask` or from any other way of accepting."""
        if (verdict := record.verdict) is None:
            return record.let_through
        if ask and not record.asked:
            record.asked = True
            asking = asyncio.ensure_future(self._ask(record, ask, say))
            verdict.add_done_callback(lambda _: asking.cancel())
        return await asyncio.shield(verdict)

    def release(self, record: DenialRecord, *, allowed: bool) -> None:
        if (verdict := record.verdict) is not None:
            record.verdict, record.let_through = None, allowed
            verdict.set_result(allowed)
            self._notify({"event": "released", "id": record.denial.id})

    def take_once(self, cell: CellKey, profile: str) -> list[str]:
        """Remove and return the rules that were accepted for this one run."""
        taken = [grant for grant in self._once if grant[1] == profile and grant[0].matches(cell)]
        self._once = [grant for grant in self._once if grant not in taken]
        return [rule for _, _, rule in taken]

    async def _ask(self, record: DenialRecord, ask: Ask, say: Callable[[str], None]) -> None:
        try:
            if scope := await ask(record.denial):
                await self.accept(record.denial.id, scope)
        except ApprovalError as error:
            say(f"The rule was not accepted. {error}")
        finally:
            self.release(record, allowed=False)

    def _show_displays(self, record: DenialRecord, level: str) -> None:
        shown = set(self.displays.show(record, level, whole_cell=record.scope != "once"))
        for settled in [each for each in self._records.values() if each in shown]:
            settled.scope, settled.accepted_rule = record.scope, record.accepted_rule
            settled.settled_by_another = settled is not record

    def _rule_for(self, record: DenialRecord, folder: bool) -> str:
        rule = record.denial.rule
        if rule is None:
            raise ApprovalError("No rule can allow that.")
        if folder:
            from pysb_kernel.profiles.learning import folder_rule

            if (rule := folder_rule(rule)) is None:
                raise ApprovalError("That rule cannot be widened to a folder.")
        return rule

    def _keep(self, profile: str, rules: Sequence[str], scope: str) -> None:
        if scope == "saved":
            self._resolver.save(profile, rules)
            self._resolver.refresh()
        else:
            for rule in rules:
                self._resolver.grant(profile, rule)

    def _keep_for_next_run(self, record: DenialRecord, rule: str) -> None:
        if record.cell is None:
            raise ApprovalError("That did not happen in a cell, so there is no next run.")
        self._once = [*self._once[-MAX_RECORDS:], (record.cell, record.profile.name, rule)]

    def _release_covered(self, profile: Profile, rule: str) -> None:
        """Other held calls that the new rule allows need no answer of their own."""
        held = [c for c in self._records.values() if c.verdict and c.profile.name == profile.name]
        for record in held:
            wanted = record.denial.rule
            if wanted == rule or self._covers(profile, rule, record):
                self.release(record, allowed=True)

    def _covers(self, profile: Profile, rule: str, record: DenialRecord) -> bool:
        widen = self._resolver.widen
        return record.denial.kind == "file" and within(
            widen(profile, [str(record.denial.rule)]), widen(profile, [rule])
        )

    async def _changed(self) -> None:
        await self._reapply()
        self._notify({"event": "changed"})


@contextmanager
def _as_approval_error() -> Iterator[None]:
    try:
        yield
    except (ProfileError, RuleRefused, UnknownProfile) as error:
        raise ApprovalError(str(error)) from None
    except OSError as error:
        raise ApprovalError(f"Nothing was changed: {error}") from None
