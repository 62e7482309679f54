"""The rules in force in this process, and the one way in which every guard refuses."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import replace

from pysb_kernel.language import origins
from pysb_kernel.language.permissions import Permissions
from pysb_kernel.language.thread_flag import ThreadFlag
from pysb_kernel.language.variables import Variables
from pysb_kernel.language.violation import Report, Violation
from pysb_kernel.policy.language.rules import LanguageRules


class Enforcer:
    """Guards outlive their cell in saved functions and references, so they all ask this."""

    def __init__(self) -> None:
        self.connect({}, lambda violations: False, ThreadFlag())
        self.set_rules(LanguageRules())
        self.cell_thread: int | None = None
        self.cell_file: str | None = None
        self._excused: set[str | None] = set()
        # Refuses without a denial: completion tries much that nobody asked for.
        self.silence = ThreadFlag()

    def connect(self, namespace: dict[str, object], report: Report, exemption: ThreadFlag) -> None:
        self.variables = Variables(namespace)
        self.exemption = exemption  # Active during the kernel's own work, which no guard judges.
        self._report = report

    def set_rules(self, rules: LanguageRules) -> None:
        self.rules = rules
        self._permissions = Permissions(rules) if rules.sublanguage else None
        if rules.namespace != "closed":
            self.variables.reveal()

    @property
    def permissions(self) -> Permissions | None:
        """The sub-language that binds this thread now, if any."""
        return None if self.exemption.active else self._permissions

    def begin(self) -> None:
        self.cell_thread = threading.get_ident()

    def end(self) -> None:
        self.cell_thread = self.cell_file = None
        self._excused = set()

    def excuse(self, violations: Sequence[Violation]) -> None:
        """What a person allowed in the source is not asked again when the source runs."""
        self._excused |= {violation.rule for violation in violations} - {None}

    def ask(self, *violations: Violation) -> bool:
        """Report to the host, and say whether to carry on."""
        line = self._running_line()
        asked = [replace(v, line=v.line or line) for v in violations if v.rule not in self._excused]
        if not asked:
            return True
        if self.silence.active:
            return False
        with self.exemption:
            allowed = self._report(asked)
        return allowed and all(violation.rule for violation in asked)

    def demand(self, violation: Violation | None, error: type[Exception] = PermissionError) -> None:
        if violation is not None and not self.ask(violation):
            raise error(describe(violation))

    def _running_line(self) -> int | None:
        for frame in origins.outward(sys._getframe(1)):
            if frame.f_code.co_filename == self.cell_file:
                return frame.f_lineno
        return None


def describe(violation: Violation) -> str:
    text = f"this cell may not {violation.action} {violation.target}"
    if violation.detail:
        text += f": {violation.detail}"
    if violation.rule:
        verb = "set" if violation.kind == "budget" or violation.action == "read" else "add"
        text += f". To allow it, {verb} {violation.rule.replace('=', ': ', 1)}"
    return text


ENFORCER = Enforcer()
