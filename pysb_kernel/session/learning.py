"""A learning run: refusals that are safe to let through are remembered, to become rules."""

from collections.abc import Mapping, Sequence
from typing import Any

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
        self._added: dict[str, list[str]] = {}
        self._counts_grants = False

    def start(self) -> None:
        self.forget()
        self.active = self._counts_grants = True

    def forget(self) -> None:
        self._seen, self._added, self._counts_grants = {}, {}, False

    def add(self, rules: Mapping[str, Sequence[str]]) -> None:
        """Propose these too, such as what was learned before a restart. Nothing is granted."""
        for name in rules.keys() & self._resolver.names():
            profile = self._resolver.choose(name)
            fit = [rule for rule in rules[name] if self._is_acceptable(profile, [rule])]
            self._added[name] = list(dict.fromkeys([*self._added.get(name, ()), *fit]))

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

    def used(self) -> dict[str, list[str]]:
        """Each rule that the cells needed. The session's grants count: no call met a refusal."""
        grants = self._resolver.grants if self._counts_grants else {}
        sources = self._seen, self._added, grants
        used = {
            name: [rule for source in sources for rule in source.get(name, ()) if rule]
            for name in (*self._seen, *self._added, *grants)
        }
        return {name: rules for name, rules in used.items() if rules}

    def proposals(self) -> dict[str, list[str]]:
        if not (used := self.used()):
            return {}
        from pysb_kernel.profiles.learning import condense

        return {name: condense(rules, self._resolver.folder) for name, rules in used.items()}

    def review(self) -> dict[str, list[dict[str, Any]]]:
        """Each proposed rule with its risk, and the narrower rules that could stand for it."""
        from pysb_kernel.profiles.learning import assess

        used, folder = self.used(), self._resolver.folder
        return {name: assess(rules, used[name], folder) for name, rules in self.proposals().items()}

    def _is_acceptable(self, profile: Profile, rules: Sequence[str]) -> bool:
        try:
            self._resolver.widen(profile, rules)
        except RuleRefused:
            return False
        return True
