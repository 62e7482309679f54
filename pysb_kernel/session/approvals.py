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
from pysb_kernel.session.withheld import GONE, KeptDisplays
from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Message

SCOPES = ("once", "session", "saved")
MAX_CASES = 2000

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


@dataclass
class DenialRecord:
    denial: Denial
    profile: Profile
    cell: CellKey | None
    scope: str | None = None  # in which it was accepted
    accepted_rule: str | None = None
    verdict: asyncio.Future[bool] | None = None  # while its call is held
    asked: bool = False
    let_through: bool = False
    has_display: bool = False  # It stands for displays that were kept, to be shown on accepting.
    was_shown: bool = False
    settled_by_another: bool = False  # Whoever accepts a list of denials may still come to it.
    lost_display: bool = False  # One of them gave way to newer ones.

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
        self._cases: dict[str, DenialRecord] = {}
        self._once: list[tuple[CellKey, str, str]] = []
        self._learning = Learning(resolver)
        self.displays = KeptDisplays()

    def case(self, denial_id: object) -> DenialRecord:
        case = self._cases.get(denial_id) if isinstance(denial_id, str) else None
        if case is None:
            raise ApprovalError("This kernel knows no such denial. Run the cell again.")
        return case

    def get(self, denial_id: object) -> Denial:
        return self.case(denial_id).denial

    def is_held(self, denial_id: object) -> bool:
        return self.case(denial_id).verdict is not None

    def pending(self) -> list[DenialRecord]:
        """The denials that a person could still accept, oldest first."""
        return [case for case in self._cases.values() if case.denial.rule and not case.scope]

    async def accept(self, denial_id: object, scope: object, folder: bool = False) -> None:
        """Accept a denial's rule. `folder` widens a file's rule to the folder that holds it."""
        case = self.case(denial_id)
        if scope not in SCOPES:
            raise ApprovalError(f"The scope must be one of {', '.join(SCOPES)}.")
        if case.scope and not case.settled_by_another:
            raise ApprovalError("That denial has been accepted already.")
        rule, name = self._rule_for(case, folder), case.profile.name
        if scope == "once" and self.displays.state(case) == "gone":
            raise ApprovalError(GONE)
        with _as_approval_error():
            self._resolver.refresh()
            widened = self._resolver.widen(case.profile, [rule])
            if scope != "once":
                self._keep(name, [rule], str(scope))
            elif case.verdict is None and not case.has_display:
                self._keep_for_next_run(case, rule)
        case.scope, case.accepted_rule, case.settled_by_another = str(scope), rule, False
        self._log.write("accepted", id=case.denial.id, profile=name, rule=rule, scope=scope)
        if case.has_display:
            self._show_displays(case, widened.outputs)
        if scope != "once":
            await self._reapply()
            self._release_covered(case.profile, rule)
        self.release(case, allowed=True)
        self._notify({"event": "changed"})

    def propose(self, rule: str) -> DenialRecord:
        """Put a rule for the default profile before a person. Nothing is granted."""
        with _as_approval_error():
            self._resolver.refresh()
            profile = self._resolver.default()
            self._resolver.widen(profile, [rule])
        for case in reversed(self.pending()):
            if (case.denial.profile, case.denial.rule) == (profile.name, rule):
                return case
        # No refusal stands behind it to say how much it opens, so it is rated at the worst.
        message = f'An agent proposes {printable(rule)} for the profile "{profile.name}"'
        case = self.open(
            Refusal("profile", "propose", rule, rule, message, "high", "os"), profile, None
        )
        self._log.write("proposed", **case.denial.to_json())
        return case

    def refuse(self, denial_id: object) -> None:
        case = self.case(denial_id)
        if case.verdict is not None:
            self._log.write("refused", id=case.denial.id, profile=case.profile.name)
        self.release(case, allowed=False)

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
        denial = Denial.of(refused, id=os.urandom(12).hex(), profile=profile.name)
        case = self._cases[denial.id] = DenialRecord(denial, profile, cell)
        if len(self._cases) > MAX_CASES:
            del self._cases[next(key for key, old in self._cases.items() if not old.verdict)]
        return case

    def announce(self, case: DenialRecord) -> None:
        self._log.write("denied", **case.denial.to_json())
        self._notify({"event": "held" if case.verdict else "denial", "id": case.denial.id})

    def learn(self, profile: Profile, refusals: Sequence[Refusal]) -> bool:
        new = self._learning.admit(profile, refusals)
        for refused in new or ():
            self._log.write(
                "learned", profile=profile.name, target=refused.target, rule=refused.rule
            )
        return new is not None

    def hold(self, case: DenialRecord, profile: Profile) -> None:
        """Make the case wait for a person, unless nobody could accept it anyway."""
        if case.denial.rule and case.denial.kind != "budget":
            try:
                self._resolver.widen(profile, [case.denial.rule])
            except RuleRefused:
                return
            case.verdict = asyncio.get_running_loop().create_future()

    async def decide(self, case: DenialRecord, ask: Ask | None, say: Callable[[str], None]) -> bool:
        """Wait for the answer, from `ask` or from any other way of accepting."""
        if (verdict := case.verdict) is None:
            return case.let_through
        if ask and not case.asked:
            case.asked = True
            asking = asyncio.ensure_future(self._ask(case, ask, say))
            verdict.add_done_callback(lambda _: asking.cancel())
        return await asyncio.shield(verdict)

    def release(self, case: DenialRecord, *, allowed: bool) -> None:
        if (verdict := case.verdict) is not None:
            case.verdict, case.let_through = None, allowed
            verdict.set_result(allowed)
            self._notify({"event": "released", "id": case.denial.id})

    @property
    def has_single_grants(self) -> bool:
        return bool(self._once)

    def take_once(self, cell: CellKey, profile: str) -> list[str]:
        """Remove and return the rules that were accepted for this one run."""
        taken = [grant for grant in self._once if grant[1] == profile and grant[0].matches(cell)]
        self._once = [grant for grant in self._once if grant not in taken]
        return [rule for _, _, rule in taken]

    async def _ask(self, case: DenialRecord, ask: Ask, say: Callable[[str], None]) -> None:
        try:
            if scope := await ask(case.denial):
                await self.accept(case.denial.id, scope)
        except ApprovalError as error:
            say(f"The rule was not accepted. {error}")
        finally:
            self.release(case, allowed=False)

    def _show_displays(self, case: DenialRecord, level: str) -> None:
        for settled in self.displays.show(case, level, whole_cell=case.scope != "once"):
            settled.scope, settled.accepted_rule = case.scope, case.accepted_rule
            settled.settled_by_another = settled is not case

    def _rule_for(self, case: DenialRecord, folder: bool) -> str:
        rule = case.denial.rule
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

    def _keep_for_next_run(self, case: DenialRecord, rule: str) -> None:
        if case.cell is None:
            raise ApprovalError("That did not happen in a cell, so there is no next run.")
        self._once = [*self._once[-MAX_CASES:], (case.cell, case.profile.name, rule)]

    def _release_covered(self, profile: Profile, rule: str) -> None:
        """Other held calls that the new rule allows need no answer of their own."""
        held = [c for c in self._cases.values() if c.verdict and c.profile.name == profile.name]
        for case in held:
            wanted = case.denial.rule
            if wanted == rule or self._covers(profile, rule, case):
                self.release(case, allowed=True)

    def _covers(self, profile: Profile, rule: str, case: DenialRecord) -> bool:
        widen = self._resolver.widen
        return case.denial.kind == "file" and within(
            widen(profile, [str(case.denial.rule)]), widen(profile, [rule])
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
