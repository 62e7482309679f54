"""What a profile file is read against, and the expansion of `${NAME}` and `${NAME:-default}`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass

from pysb_kernel.policy.wording import quoted

MAX_NESTING = 16
MAX_LENGTH = 32_768

_TOKEN = re.compile(r"(\$\$\{|\$\{|:-|\})")
_FORM = "Write ${NAME} or ${NAME:-default}."


class Deferred(Exception):
    """The value needs a variable that an untrusted file may not see."""


@dataclass(frozen=True)
class Context(ABC):
    """Relative paths start from the real path `folder`. A subclass answers for the machine."""

    folder: str
    variables: Mapping[str, str]
    trusted: bool = True
    #: Whether `$${` stands for a literal `${`, as it does in sandbox.yaml.
    escapes: bool = True
    #: What the built-in profiles open, if that is not `folder`.
    notebook_folder: str | None = None

    @abstractmethod
    def absolute(self, path: str) -> str:
        """Expand `~` and start from `folder`. Symlinks and `..` stay."""

    @abstractmethod
    def real(self, absolute: str) -> str:
        """Resolve the symlinks in a path."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def installed_providers(self) -> Set[str]: ...

    def expand(self, text: str) -> str:
        if "${" not in text:
            return text
        # One entry for each open `${`: its name, then its default once `:-` has been seen.
        stack: list[list[str]] = [[""]]
        for token in _TOKEN.split(text):
            inside = len(stack) > 1
            if token == "$${" and self.escapes:
                stack[-1][-1] += "${"
            elif token in ("${", "$${"):
                stack[-1][-1] += token[:-2]
                stack.append([""])
            elif token == ":-" and inside and len(stack[-1]) == 1:
                stack[-1].append("")
            elif token == "}" and inside:
                value = self._look_up(*stack.pop())
                stack[-1][-1] += value
            else:
                stack[-1][-1] += token
            if len(stack) > MAX_NESTING + 1:
                raise ValueError(f"Variables may nest {MAX_NESTING} deep.")
            if len(stack[-1][-1]) > MAX_LENGTH:
                raise ValueError(f"A value may expand to {MAX_LENGTH:,} characters.")
        if len(stack) > 1:
            raise ValueError(f"A ${{ in {quoted(text)} is never closed. {_FORM}")
        return stack[0][0]

    def _look_up(self, name: str, default: str | None = None) -> str:
        if not re.fullmatch(r"[^{}:\-\s]+", name):
            raise ValueError(f"{quoted(name)} is not a variable's name. {_FORM}")
        if name not in self.variables and default is None and not self.trusted:
            raise Deferred
        return self.variables.get(name, default or "")


def literal(text: str) -> str:
    """Return what expands, with escapes, to just `text`."""
    return text.replace("${", "$${")
