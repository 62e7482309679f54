"""Which files `decide` cannot tell apart, so that a folder of thousands needs one decision."""

import re

from pysb_kernel.policy.files import FilePolicy
from pysb_kernel.policy.protected import is_notebook, jupyter_writes_to

#: No name that is protected in itself has a digit before its only dot. Bulk files mostly do.
_NUMBERED = re.compile(r"[A-Za-z_ =-]*[0-9][0-9A-Za-z_ =-]*(\.[0-9A-Za-z]+|)").fullmatch


class Likeness:
    def __init__(self, policy: FilePolicy) -> None:
        self.policy, self._named = policy, policy.mentioned
        #: The actions that were allowed, each with the folder and the ending of its file.
        self.allowed: set[tuple[object, ...]] = set()

    def ending(self, name: str, *folders: str) -> str | None:
        """Regular files in one of these folders get one verdict if this is the same for them.

        None: a rule may single this one out.
        """
        if self.policy.rules.ignore or not (match := _NUMBERED(name)) or is_notebook(name):
            return None
        for folder in folders:
            if folder in ("", "/proc") or "/." in folder:
                return None
            if folder in self._named and f"{folder}/{name}" in self._named:
                return None
        return match[1]

    def is_guarded(self, *ends: str) -> bool:
        """Whether what is allowed at or below one of these paths may be refused at another."""
        rules, protected = self.policy.rules, self.policy.protected
        if rules.ignore or len({rules.access(path).exposed for path in ends}) > 1:
            return True
        return any(
            path in self._named
            or jupyter_writes_to(path)
            or protected.imports_from(path.rpartition("/")[0] or "/")
            for path in ends
        )
