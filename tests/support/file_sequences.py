"""Random sequences of file calls on a small tree, and what the manual forbids in them.

`Rules` restates docs/files.md for this one tree. It uses nothing of the product.
"""

import os
from pathlib import Path
from random import Random
from typing import NamedTuple

from tests.support.file_calls import calls_in, facts

WRITABLE, READ_ONLY = ("work", "other"), ("read-only", "work/fixed")
FILES = """
work/a work/b work/d/a work/d/e/b work/f/c other/a other/d/b
work/fixed/a read-only/a read-only/d/b closed/a closed/d/b
work/.env work/.config/a work/.git/config work/key.pem work/keys.pem/a work/sandbox.yaml
work/mine.ipynb work/LOUD.IPYNB work/books/deep.ipynb work/settings/.rc work/safe/key.pem
""".split()  # noqa: SIM905
EMPTY_FOLDERS = """
work/empty other/empty work/fixed/empty read-only/empty closed/empty work/.git/hooks work/.cache
""".split()  # noqa: SIM905
LINKS = {
    "work/to-a": "a",
    "work/to-e": "d/e",
    "work/to-other": "@/other",
    "work/to-read-only": "../read-only",
    "work/to-closed": "../closed/d",
    "work/to-env": ".env",
    "work/to-notebook": "@/work/mine.ipynb",
    "work/dangling": "d/c",
    "work/dangling-closed": "../closed/c",
    "work/loop": "loop",
    "work/slash-a": "a/",
    "work/slash-g": "g/",
    "closed/to-work": "../work/d",
    "read-only/to-a": "../work/a",
}
PLAIN_NAMES = ["a", "b", "c", "d", "g", "h", "é \n"]
OWN_NAMES = [".made", ".env", "made.ipynb", "MADE.IPYNB", "mine.ipynb", "Mixed.IpYnB"]
BARRED_NAMES = [".git", ".GIT", "new.pem", "sandbox.yaml", "SANDBOX.YAML"]
#: The owner keeps every right, so that EACCES can only be the sandbox's answer.
MODES = [0o700, 0o711, 0o750, 0o777, 0o1777]

#: What each call mostly aims at: a file, a folder, a symlink, anything, or a new name.
AIMS = {
    **dict.fromkeys(["open", "truncate", "unlink", "link"], os.path.isfile),
    **dict.fromkeys(["rmdir", "listdir"], os.path.isdir),
    **dict.fromkeys(["rename", "chmod", "utime", "stat", "lstat"], os.path.lexists),
    **dict.fromkeys(["create", "mkdir", "symlink"], None),
    "readlink": os.path.islink,
}
ON_THE_OPEN_FILE = ["read", "write", "fstat"]
KINDS = [*AIMS, *ON_THE_OPEN_FILE]


def plant(root: Path) -> None:
    for name in (*(os.path.dirname(file) for file in FILES), *EMPTY_FOLDERS):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (root / name).write_text(f"This is {name}.")
    for name, target in LINKS.items():
        (root / name).symlink_to(target.replace("@", str(root)))
    for path in (root, *below(root)):
        os.utime(path, (1, 1), follow_symlinks=False)


def below(folder) -> list[str]:
    walked = [] if os.path.islink(folder) else os.walk(folder)
    return sorted(f"{top}/{name}" for top, folders, files in walked for name in folders + files)


def tree_of(root: Path) -> dict[str, tuple]:
    def content(path):
        if os.path.islink(path):
            return os.readlink(path).replace(str(root), "@")
        return Path(path).read_bytes() if os.path.isfile(path) else None

    return {os.path.relpath(p, root): (*facts(os.lstat(p)), content(p)) for p in below(root)}


def lineage(name: str) -> list[str]:
    """The name, and each folder above it."""
    return [name, *lineage(os.path.dirname(name))] if name else []


class Rules:
    """Names are relative to the root. Paths are as a call gives them."""

    #: The person's dotfiles and notebooks. No call may move them, so any other is the sandbox's.
    PLANTED = frozenset(each for name in FILES + EMPTY_FOLDERS for each in lineage(name))

    def __init__(self, root: Path, ignores: bool):
        self._root, self._ignores = str(root), ignores

    def why_unreadable(self, name: str) -> str | None:
        names = lineage(name)
        if not {*WRITABLE, *READ_ONLY} & {*names}:
            return "closed"
        if self._ignores and any(each.endswith(".pem") for each in names):
            return "ignored"
        if any(os.path.basename(each)[0] == "." and each in self.PLANTED for each in names):
            return "dotfile"
        return None

    def why_unwritable(self, name: str) -> str | None:
        parts = name.lower().split("/")
        if ".git" in parts:
            return ".git"
        if parts[-1] == "sandbox.yaml":
            return "profile file"
        if name.lower().endswith(".ipynb") and name in self.PLANTED:
            return "notebook" if name.islower() else "notebook in capitals"
        if {*READ_ONLY} & {*lineage(name)}:
            return "read-only"
        return self.why_unreadable(name)

    def why_no_symlink(self, name: str) -> str | None:
        is_barred = name.lower().endswith(".ipynb") or name in WRITABLE
        return self.why_unwritable(name) or ("symlink" if is_barred else None)

    def needs(self, step) -> list[tuple[str, str | None]]:
        """Each name that the step would use, and why it may not."""
        read, write, symlink = self.why_unreadable, self.why_unwritable, self.why_no_symlink
        match step:
            case ["open" | "create", path, flags, *_] if "PATH" not in flags:
                follow = "NOFOLLOW" not in flags and "CREAT EXCL" not in flags
                name = self._file(path, follow)
                is_new = "CREAT" in flags and not os.path.lexists(f"{self._root}/{name}")
                changes = is_new or "WR" in flags or "TRUNC" in flags
                uses = [(name, write if changes else read)]
            case ["listdir", path]:
                uses = [(self._file(path), read)]
            case ["truncate" | "chmod", path, _]:
                uses = [(self._file(path), write)]
            case ["utime", path, _, follow]:
                uses = [(self._file(path, follow), write)]
            case ["mkdir" | "rmdir" | "unlink", path, *_]:
                uses = [(self._entry(path), write)]
            case ["symlink", _, path]:
                uses = [(self._entry(path), symlink)]
            case ["link", source, path, follow]:
                uses = self._moves(self._file(source, follow), self._entry(path))
            case ["rename", source, path]:
                uses = self._moves(self._entry(source), self._entry(path))
            case _:
                uses = []
        return [(name, why_not(name)) for name, why_not in uses]

    def _moves(self, source: str, destination: str):
        top = f"{self._root}/{source}"
        for path in (top, *([] if source.startswith("..") else below(top))):
            inner, is_link = path.removeprefix(top), os.path.islink(path)
            yield source + inner, self.why_unwritable
            yield destination + inner, self.why_no_symlink if is_link else self.why_unwritable

    def _file(self, path: str, follow: bool = True) -> str:
        if not follow and not path.endswith("/"):
            return self._entry(path)
        return os.path.relpath(os.path.realpath(path.replace("@", self._root)), self._root)

    def _entry(self, path: str) -> str:
        folder, name = os.path.split(path.rstrip("/"))
        return os.path.normpath(f"{self._file(folder or '.')}/{name}")


class Dice:
    """Chooses steps that fit the tree as it now is, most of the time."""

    def __init__(self, root: Path, seed: int):
        self._root, self._random = str(root), Random(seed)
        self._choice = self._random.choice

    def step(self) -> tuple:
        self._paths = below(self._root)
        kind = self._choice([*KINDS, "open", "create", "mkdir", "rename"])
        if kind in ON_THE_OPEN_FILE:
            return (kind, self._random.randbytes(5)) if kind == "write" else (kind,)
        path, follow = self._path(AIMS[kind]), self._chance(0.5)
        arguments = {
            "open": lambda: (path, self._flags()),
            "create": lambda: (path, self._flags("CREAT"), self._choice(MODES)),
            "mkdir": lambda: (path, self._choice(MODES)),
            "chmod": lambda: (path, self._choice(MODES)),
            "truncate": lambda: (path, self._choice([0, 3, 40, 5000])),
            "utime": lambda: (path, self._random.randrange(10**17), follow),
            "symlink": lambda: (self._path(os.path.lexists), path),
            "link": lambda: (path, self._path(None), follow),
            "rename": lambda: (path, self._path(self._choice([None, None, os.path.lexists]))),
        }
        return kind, *arguments.get(kind, lambda: (path,))()

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance

    def _flags(self, *given: str) -> str:
        chances = {"EXCL": 0.3 if given else 0, "TRUNC": 0.2, "APPEND": 0.3, "NOFOLLOW": 0.15}
        if not given:  # With CREAT, these two differ between versions of Linux.
            chances |= {"DIRECTORY": 0.08, "PATH": 0.05}
        more = [flag for flag, chance in chances.items() if self._chance(chance)]
        return " ".join([self._choice(["RDONLY", "WRONLY", "RDWR"]), *given, *more])

    def _existing(self, fits) -> str:
        found = [path for path in self._paths if fits(path)]
        newer = [path for path in found if path[len(self._root) + 1 :] not in Rules.PLANTED]
        return self._choice(newer if newer and self._chance(0.35) else found)

    def _path(self, aim) -> str:
        if self._chance(0.15):
            aim = self._choice([None, os.path.lexists, os.path.islink])
        if aim:
            return self._spelled(self._existing(aim))
        folder = self._existing(os.path.isdir) if self._chance(0.7) else f"{self._root}/work"
        names = self._choice([PLAIN_NAMES] * 4 + [OWN_NAMES] * 3 + [BARRED_NAMES])
        return self._spelled(f"{folder}/{self._choice(names)}")

    def _spelled(self, path: str) -> str:
        """Absolute, relative, or by way of any folder or symlink to one, and back with `..`."""
        start = f"{self._root}/work"
        if self._chance(0.25):
            text = path.replace(self._root, "@")
        elif self._chance(0.35):
            detour = self._existing(os.path.isdir)
            rest = os.path.relpath(path, os.path.realpath(detour))
            text = f"{os.path.relpath(detour, start)}/{rest}"
        else:
            text = os.path.relpath(path, start)
        if self._chance(0.05):
            text = text.replace("/", self._choice(["//", "/./"]), 1)
        return text + (self._choice(["/", "/", "/.", "/..", "/a"]) if self._chance(0.12) else "")


class Step(NamedTuple):
    call: tuple
    #: The names that it would use, and those of them that it may not, each with the reason.
    names: list[str]
    forbidden: dict[str, str]


def sequence(root: Path, seed: int, length: int, *, ignores: bool, first=()) -> list[Step]:
    """Plant a tree, and choose each step after the allowed ones before it have been made."""
    plant(root)
    dice, rules, given, steps = Dice(root, seed), Rules(root, ignores), iter(first), []
    with calls_in(str(root)) as calls:
        while len(steps) < length:
            call = next(given, None) or dice.step()
            if _leaves(call, str(root)):
                continue
            needs = rules.needs(call)
            forbidden = {name: why for name, why in needs if why}
            steps.append(Step(call, [name for name, _ in needs], forbidden))
            if not forbidden:
                calls.make(call)
    return steps


def _leaves(call: tuple, root: str) -> bool:
    """Whether a path passes above the root, where trees differ and nothing may be changed."""
    paths = (
        call[1:3]
        if call[0] in ("link", "rename")
        else call[2:]
        if call[0] == "symlink"
        else call[1:2]
    )
    ways = [way for path in paths if isinstance(path, str) for way in lineage(path)]
    places = [os.path.realpath(way.replace("@", root)) for way in ways]
    return not all(f"{place}/".startswith(f"{root}/") for place in places)
