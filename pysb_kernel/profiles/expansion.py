"""`${NAME}`, `${NAME:-default}` and `~`, and what a file may learn of the host through them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pysb_kernel.policy.wording import quoted
from pysb_kernel.store.places import home

MAX_NESTING = 16
MAX_LENGTH = 32_768

_TOKEN = re.compile(r"(\$\$\{|\$\{|:-|\})")
_FORM = "Write ${NAME} or ${NAME:-default}."


class Deferred(Exception):
    """The value needs a variable that an untrusted file may not see."""


@dataclass(frozen=True)
class Context:
    """What a file is read against. `folder` is the real path of the notebook's folder."""

    folder: str
    variables: Mapping[str, str]
    trusted: bool = True
    #: Whether `$${` stands for a literal `${`, as it does in sandbox.yaml.
    escapes: bool = True
    _real_folders: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, folder: str, environ: Mapping[str, str], *, trusted: bool = True) -> "Context":
        harmless = {"HOME": home(environ), "PWD": folder}
        return cls(folder, {**environ, **harmless} if trusted else harmless, trusted)

    def absolute(self, path: str) -> str:
        """Expand `~` and start from the notebook's folder. Symlinks and `..` stay."""
        if path == "~" or path.startswith("~/"):
            path = self.variables["HOME"] + path[1:]
        elif path.startswith("~"):
            path = os.path.expanduser(path)
        return os.path.join(self.folder, path)

    def real(self, absolute: str) -> str:
        """As `os.path.realpath`, but thousands of files in one folder resolve it once."""
        folder, name = os.path.split(absolute)
        if name in ("", ".", "..") or os.path.islink(absolute):
            return os.path.realpath(absolute)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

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
