"""The programs that a net rule or a secret is kept to, and the name that a program goes by."""

import re

from pysb_kernel.policy.network_http import parse_texts

#: Sorted names. A rule that has none is for every program.
Programs = tuple[str, ...]

#: Each name, with the files that go by it. Git leaves HTTP to helpers.
_FAMILIES = {
    "git": r"git-(remote-(http|ftp)s?|http-(fetch|push)|lfs)",
    "python": r"python[0-9.]*t?",
}


def is_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.+-]{0,254}", text, re.ASCII) is not None


def name_of(path: str) -> str:
    """What the program at this real path is called in a rule. Empty if no rule could name it."""
    file = path.rpartition("/")[2]
    name = next((name for name, files in _FAMILIES.items() if re.fullmatch(files, file)), file)
    return name if is_name(name) else ""


def parse_programs(value: object) -> Programs:
    names = parse_texts("programs", value)
    for name in names:
        if not is_name(name):
            raise ValueError(
                f"{name!r} is not a program's name; write one such as git, with no path"
            )
        if name_of(name) != name:
            raise ValueError(f"{name!r} goes by the name {name_of(name)}; write that")
    return tuple(sorted(set(names)))


def shared_programs(first: Programs, second: Programs) -> Programs | None:
    """Those that both allow; None if there is none."""
    if not (first and second):
        return first or second
    return tuple(name for name in first if name in second) or None
