"""A learning run: refusals that are safe to let through are remembered, to become rules."""

from collections.abc import Sequence

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.resolver import ProfileResolver

MAX_LEARNED = 50_000


class Learning:
    def __init__(self, resolver: ProfileResolver) -> None:
        self.active = False
        self._resolver = resolver
        self._seen: dict[str, dict[str | None, Refusal]] = {}

    def start(self) -> None:
        self.forget()
        self.active = True

    def forget(self) -> None:
        self._seen = {}

    def admit(self, profile: Profile, refusals: Sequence[Refusal]) -> list[Refusal] | None:
        """Return None to refuse them; else those among them that had not been seen before."""
        if not self.active or not self._resolver.may_learn:
            return None
        from pysb_kernel.profiles.learning import learnable

        seen = self._seen.setdefault(profile.name, {})
        new = [refused for refused in refusals if refused.rule not in seen]
        if len(seen) >= MAX_LEARNED or not all(learnable(r) for r in refusals):
            return None
        if not self._is_acceptable(profile, [str(refused.rule) for refused in new]):
            return None
        seen.update({refused.rule: refused for refused in new})
        return new

    def proposals(self) -> dict[str, list[str]]:
        from pysb_kernel.profiles.learning import propose

        return {
            name: propose(list(seen.values()), self._resolver.folder)
            for name, seen in self._seen.items()
            if seen
        }

    def _is_acceptable(self, profile: Profile, rules: Sequence[str]) -> bool:
        try:
            self._resolver.widen(profile, rules)
        except RuleRefused:
            return False
        return True
