"""What a cell, or an undo, did to one path, in the form that people and programs are shown."""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pysb_kernel.wire.file_state import PLAIN_MODE, State

MAX_DIFF_CHARACTERS = 2**16
#: Matching lines takes quadratic time, so a longer stretch is shown as removed and added whole.
_MAX_MATCHED_LINES = 2000
_CONTEXT_LINES = 3

_MODULE, _SCRIPT, _SHELL = "a Python module", "a script", "shell settings"
_EDITOR, _TOOL = "editor settings", "settings that make a tool run commands"
_BY_ENDING = {
    **dict.fromkeys((".py", ".pyw", ".pyc", ".pth", ".so", ".ipy"), _MODULE),
    **dict.fromkeys(".sh .bash .zsh .fish .ps1 .bat .cmd .js .mjs .cjs".split(), _SCRIPT),  # noqa: SIM905
    **dict.fromkeys((".pl", ".rb", ".r", ".jl", ".lua"), _SCRIPT),
    **dict.fromkeys((".desktop", ".service", ".mk"), _TOOL),
    ".code-workspace": _EDITOR,
    ".ipynb": "a notebook",
}
_BY_NAME = {
    name: reason
    for reason, names in {
        _SHELL: """.bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc
            .zshenv .zprofile .zlogin .cshrc .tcshrc .envrc .env .xprofile .xinitrc""",
        _EDITOR: ".vimrc .exrc .emacs .dir-locals.el",
        _TOOL: """makefile gnumakefile justfile dockerfile snakefile pyproject.toml setup.cfg
            tox.ini pytest.ini package.json requirements.txt environment.yml compose.yaml
            docker-compose.yml .pre-commit-config.yaml .gitlab-ci.yml .gitconfig .gitattributes
            .gitmodules .npmrc .rprofile .pdbrc .gdbinit .mcp.json""",
    }.items()
    for name in names.split()
}
_BY_FOLDER = {
    **dict.fromkeys((".vscode", ".idea", ".zed", ".cursor", ".vim", ".emacs.d"), _EDITOR),
    **dict.fromkeys((".github", ".devcontainer", ".husky", ".claude", ".config", ".ssh"), _TOOL),
}


class Version(NamedTuple):
    """A file as it was on one side of a change."""

    state: State
    #: None for a file that is binary or large, and past the first few hundred.
    text: str | None = None
    #: Whether it is a symlink to a place outside the notebook's folder.
    leads_out: bool = False


@dataclass(frozen=True)
class Change:
    """A file that was created, modified or deleted. A rename is one change at each end."""

    path: str
    kind: Literal["created", "modified", "deleted"]
    old: Version | None = field(default=None, repr=False, compare=False)
    new: Version | None = field(default=None, repr=False, compare=False)

    @classmethod
    def between(cls, path: str, old: Version | None, new: Version | None) -> "Change":
        return cls(path, "modified" if old and new else "created" if new else "deleted", old, new)

    @property
    def is_folder(self) -> bool:
        version = self.new or self.old
        return version is not None and version.state.kind == stat.S_IFDIR

    @property
    def old_size(self) -> int | None:
        return _size(self.old)

    @property
    def new_size(self) -> int | None:
        return _size(self.new)

    @property
    def runs_later(self) -> str | None:
        """Why other programs may run or follow it, outside the sandbox. It goes by the name."""
        if not self.new:
            return None
        if self.new.leads_out:
            return "a symlink that leads out of the folder"
        *folders, name = self.path.lower().split("/")
        mode = self.new.state.mode
        if self.is_folder:
            return _BY_FOLDER.get(name)
        return (
            _BY_NAME.get(name)
            or _BY_ENDING.get(posixpath.splitext(name)[1])
            or next(filter(None, map(_BY_FOLDER.get, folders[-3:])), None)
            or ("a program" if stat.S_ISREG(mode) and mode & 0o111 else None)
        )

    def diff(self) -> str:
        """A unified diff of a text file, and one line with the sizes for any other."""
        old, new = (version.text if version else "" for version in (self.old, self.new))
        lines = []
        if old is None or new is None or old == new:
            lines.append(f"{self.path}: {_describe(self.old)} -> {_describe(self.new)}\n")
        else:
            lines.append(f"--- {self.path if self.old else '/dev/null'}\n")
            lines.append(f"+++ {self.path if self.new else '/dev/null'}\n")
            lines += _hunks(_lines(old), _lines(new))
        if (
            self.old
            and self.new
            and self.new.state.kind
            and (self.old.state.mode ^ self.new.state.mode) & PLAIN_MODE
        ):
            modes = (stat.S_IMODE(version.state.mode) for version in (self.old, self.new))
            lines.insert(0, "mode {:o} -> {:o}\n".format(*modes))
        if len(text := "".join(lines)) <= MAX_DIFF_CHARACTERS:
            return text
        return text[: MAX_DIFF_CHARACTERS - 40] + "\n[The rest of the diff is left out.]\n"

    def without_text(self) -> "Change":
        sides = (version and version._replace(text=None) for version in (self.old, self.new))
        return Change.between(self.path, *sides)

    def to_json(self) -> dict[str, str]:
        return {"path": self.path, "kind": self.kind}


def combine(changes: Iterable[Change]) -> list[Change]:
    """The net effect of changes that followed one another."""
    found: dict[str, Change] = {}
    for change in changes:
        if first := found.pop(change.path, None):
            if first.old == change.new:
                continue
            change = Change.between(change.path, first.old, change.new)
        found[change.path] = change
    return [found[path] for path in sorted(found)]


def _size(version: Version | None) -> int | None:
    return version.state.size if version and version.state.kind == stat.S_IFREG else None


def _describe(version: Version | None) -> str:
    if not version:
        return "nothing"
    state = version.state
    if state.kind == stat.S_IFREG:
        return f"{state.size:,} bytes" if state.size != 1 else "1 byte"
    if state.kind == stat.S_IFLNK:
        return f"a link to {state.target}"
    if not state.kind:
        return "a file that cannot be looked at"
    return "a folder" if state.kind == stat.S_IFDIR else "a special file"


def _lines(text: str) -> list[str]:
    *whole, last = text.split("\n")
    lines = [f"{line}\n" for line in whole]
    return [*lines, f"{last}\n\\ No newline at end of file\n"] if last else lines


def _hunks(old: list[str], new: list[str]) -> Iterable[str]:
    from difflib import SequenceMatcher

    head, tail = _common(old, new), _common(old[::-1], new[::-1])
    tail = min(tail, len(old) - head, len(new) - head)
    skipped, dropped = max(head - _CONTEXT_LINES, 0), max(tail - _CONTEXT_LINES, 0)
    old, new = old[skipped : len(old) - dropped], new[skipped : len(new) - dropped]
    groups: Iterable[list[tuple[str, int, int, int, int]]]
    if max(len(old), len(new)) <= _MAX_MATCHED_LINES:
        matcher = SequenceMatcher(None, old, new)
        groups = ([*group] for group in matcher.get_grouped_opcodes(_CONTEXT_LINES))
    elif len(old) == len(new):  # A table whose rows have changed in place.
        kinds = (
            "equal" if one == other else "replace" for one, other in zip(old, new, strict=True)
        )
        groups = _around_changes([(kind, i, i + 1, i, i + 1) for i, kind in enumerate(kinds)])
    else:
        groups = [[("replace", 0, len(old), 0, len(new))]]
    for group in groups:
        (_, first, _, new_first, _), (_, _, end, _, new_end) = group[0], group[-1]
        ranges = (
            _range(skipped + first, end - first),
            _range(skipped + new_first, new_end - new_first),
        )
        yield "@@ -{} +{} @@\n".format(*ranges)
        for kind, start, stop, new_start, new_stop in group:
            yield from (f"{' ' if kind == 'equal' else '-'}{line}" for line in old[start:stop])
            if kind != "equal":
                yield from (f"+{line}" for line in new[new_start:new_stop])


def _around_changes(
    rows: list[tuple[str, int, int, int, int]],
) -> Iterable[list[tuple[str, int, int, int, int]]]:
    from itertools import groupby

    for is_equal, group in groupby(rows, lambda row: row[0] == "equal"):
        if not is_equal:
            yield list(group)


def _common(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _range(start: int, length: int) -> str:
    return str(start + 1) if length == 1 else f"{start + bool(length)},{length}"
