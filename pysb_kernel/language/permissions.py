"""What the sub-language opens: for each kind of name, a violation or None."""

from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language import vocabulary
from pysb_kernel.policy.language.rules import EVAL_LISTS, LanguageRules, NameRules, name_set
from pysb_kernel.policy.names import NameSet, Patterns

_MAX_TARGET = 200


def refusal(action: str, target: str, detail: str) -> Violation:
    """A violation that no rule can lift."""
    return Violation("language", action, target[:_MAX_TARGET], None, None, detail)


def is_nameable(name: str) -> bool:
    """Whether a rule can name it. Names made at run time can be any text."""
    parts = name.removeprefix("%").split(".")
    return len(name) <= _MAX_TARGET and all(part.isidentifier() for part in parts)


class Permissions:
    def __init__(self, rules: LanguageRules) -> None:
        self._lists: dict[str, NameSet] = {
            key: name_set(key, getattr(rules, field) or NameRules())
            for field, key in EVAL_LISTS.items()
        }
        self._attributes = rules.attributes or NameRules()
        self._all_builtins = rules.namespace == "caller"

    def syntax(self, node: str) -> Violation | None:
        if node not in vocabulary.KNOWN_NODES:
            return refusal("use", node, "the sub-language does not know this syntax")
        return self._judge("eval-syntax", "use", node)

    def call(self, name: str) -> Violation | None:
        return self._judge("eval-call", "call", name)

    def builtin(self, name: str) -> Violation | None:
        is_open = self._all_builtins and name != "get_ipython"
        return None if is_open and name not in self._lists["eval-call"].deny else self.call(name)

    def magic(self, name: str, method: str) -> Violation | None:
        """`%name` opens a magic. So does opening the call that IPython turns it into."""
        calls, entry = self._lists["eval-call"], f"%{name}"
        if entry in calls.deny:
            return self.call(entry)
        if not (self.call("get_ipython") or self.attribute(method)):
            return None
        named = Patterns(entry for entry in calls.allow.entries if entry.startswith("%"))
        rule = f"eval-call={entry}" if is_nameable(entry) else None
        return None if entry in named else Violation("language", "call", entry[:_MAX_TARGET], rule)

    def module(self, name: str) -> Violation | None:
        return None if name == "__future__" else self._judge("eval-import", "import", name)

    def identifier(self, name: str) -> Violation | None:
        return self.attribute(name) if vocabulary.is_dunder(name) else None

    def attribute(self, name: str) -> Violation | None:
        if name in vocabulary.SEALED:
            return refusal("access", name, "no rule opens frames, code or tracebacks")
        if vocabulary.is_dunder(name):
            return self._judge("eval-magic", "use", name)
        is_unnamed = name in vocabulary.TEMPLATE_METHODS and name not in self._attributes.allow
        if is_unnamed and name not in Patterns(self._attributes.deny):
            return Violation("language", "access", name, f"eval-attribute={name}")
        return self._judge("eval-attribute", "access", name)

    def _judge(self, key: str, action: str, name: str) -> Violation | None:
        names = self._lists[key]
        if name in names:
            return None
        if name in names.deny:
            return refusal(action, name, f"{key} has a DENY: entry for it")
        if not is_nameable(name):
            return refusal(action, name, f"{key} does not open it")
        return Violation("language", action, name, f"{key}={name}")
