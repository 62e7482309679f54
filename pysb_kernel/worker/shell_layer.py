"""Installs the guards that the rules need, and takes them away again."""

from collections.abc import Collection
from typing import Any, NoReturn

from pysb_kernel.language import api, dynamic, imports
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Patches
from pysb_kernel.language.meter import METER
from pysb_kernel.language.thread_flag import ThreadFlag
from pysb_kernel.language.violation import Report
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.worker import shell_hooks


class Layer:
    def __init__(self, shell: Any, report: Report, exemption: ThreadFlag) -> None:
        self._shell = shell
        self._patches = Patches()
        self._shape: object = None
        self._in_cell = False
        ENFORCER.connect(shell.user_global_ns, report, exemption)

    def set_rules(self, rules: LanguageRules) -> None:
        ENFORCER.set_rules(rules)
        if self._in_cell:
            METER.limit(rules)
        self._install(rules)

    def begin(self, inputs: Collection[str]) -> None:
        rules = ENFORCER.rules
        ENFORCER.begin()
        ENFORCER.variables.begin(inputs, closed=rules.namespace == "closed")
        METER.start(rules, ENFORCER.ask)
        self._in_cell = True

    def end(self) -> tuple[int | None, BaseException | None]:
        used = METER.steps if ENFORCER.rules.governs_source else None, METER.spent
        self._in_cell = False
        METER.stop()
        ENFORCER.variables.end()
        ENFORCER.end()
        return used

    def expire(self) -> NoReturn:
        try:
            METER.expire()
        finally:
            if not self._in_cell:
                METER.stop()

    def _install(self, rules: LanguageRules) -> None:
        shape = _shape(rules)
        if shape == self._shape:
            return
        patches, namespace = self._patches, self._shell.user_global_ns
        with ENFORCER.exemption:
            patches.undo(namespace)
            if rules.governs_source or rules.api is not None:
                dynamic.install(patches)
            if rules.sublanguage or rules.imports is not None:
                imports.install(patches)
            api.install(patches)
            if any(shape):
                shell_hooks.install(self._shell, patches)
                patches.gate_variables(namespace)
        self._shape = shape


def _shape(rules: LanguageRules) -> tuple[object, ...]:
    """All that decides which guards are in place."""
    return rules.governs_source, rules.sublanguage, rules.imports is not None, rules.api
