"""Finds the submissions in what a teacher names, and leaves nobody out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from pysb_kernel.batch import inputs
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.grading import archives, platforms, sources
from pysb_kernel.batch.grading.archives import Member
from pysb_kernel.batch.grading.platforms import Student
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.run_batch import warn
from pysb_kernel.policy.protected import is_profile_name
from pysb_kernel.policy.wording import printable

PER = ("file", "folder", "argument")

_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_MAX_SCANNED_BYTES = 20 * 10**6


@dataclass(frozen=True, slots=True)
class Submission(inputs.Input):
    members: Sequence[Member]
    student: Student | None = None

    def head(self) -> Row:
        student = self.student and self.student._asdict()
        return {"name": self.name, "path": self.path, "student": student}


def find(arguments: Sequence[Path], per: str, skip: Collection[str]) -> list[Submission]:
    found: dict[str, Submission] = {}
    for argument in arguments:
        path = (
            argument.resolve() if argument.is_dir() else argument.parent.resolve() / argument.name
        )
        for one in _in_argument(path, per, skip):
            found.setdefault(one.path, one)
    names = {path: one.name for path, one in found.items()}
    clashing: dict[str, int] = {}
    # A longer name may be one that another submission has.
    while len(uses := Counter(names.values())) < len(names):
        clashing |= {path: name.count("/") + 1 for path, name in names.items() if uses[name] > 1}
        names |= inputs.distinct_names(clashing)
    return [replace(one, name=names[path]) for path, one in found.items()]


def _in_argument(path: Path, per: str, skip: Collection[str]) -> Iterator[Submission]:
    if path.is_dir():
        members = archives.in_folder(path, skip)
        if per == "argument":
            yield Submission(str(path), path.name, members)
        elif per == "folder" or platforms.owners(list(_by_top(members)), path.name):
            yield from _per_folder(path, members)
        else:
            yield from _per_file(path, members)
        return
    if sources.is_zip(path.name) and per != "argument" and not path.is_symlink():
        with suppress(BadInput):  # It gets a row that says why.
            if found := list(_in_zip(path, archives.in_zip(path))):
                yield from found
                return
    name = path.stem if sources.is_zip(path.name) else path.name
    yield Submission(str(path), name, [archives.of_file(path, path.name)])


def _in_zip(path: Path, members: list[Member]) -> Iterator[Submission]:
    name = path.stem
    while len(tops := _by_top(members)) == 1 and all(len(one.parts) > 1 for one in members):
        if platforms.owners(list(tops), name):
            break
        (name,) = tops
        path, members = path / name, [one.named(*one.parts[1:]) for one in members]
    is_export = platforms.owners(list(_by_top(members)), name)
    main = None if is_export else _only_main(members, may_be_class=True)
    if main and len(main.parts) == 1 and not any(map(_is_archive, _by_top(members))):
        yield Submission(str(path), name, members)
    else:
        yield from _per_folder(path, members, name)


def _by_top(members: Sequence[Member]) -> dict[str, list[Member]]:
    groups = defaultdict(list)
    for member in members:
        groups[member.parts[0]].append(member)
    return dict(sorted(groups.items()))


def _per_folder(root: Path, members: Sequence[Member], name: str = "") -> Iterator[Submission]:
    tops = _by_top(members)
    owners = platforms.owners(list(tops), name or root.name)
    students: dict[Student, list[Member]] = defaultdict(list)
    passed_over = []
    for top, inside in tops.items():
        if owned := owners.get(top):
            own = (owned.name,) if owned.name.strip(".") else ()
            students[owned.student] += [
                one.named(*own, *one.parts[1:] or (() if own else (top,))) for one in inside
            ]
        elif any(len(one.parts) > 1 for one in inside):
            yield Submission(
                f"{root}/{top}", top, [one.named(*one.parts[1:] or one.parts) for one in inside]
            )
        elif _may_be_work(top):
            yield Submission(f"{root}/{top}", top[:-4] if sources.is_zip(top) else top, inside)
        else:
            passed_over.append(top)
    for student, own_files in students.items():
        yield Submission(f"{root}/{student.label}", student.label, own_files, student)
    _warn_of(root, passed_over)


def _per_file(root: Path, members: Sequence[Member]) -> Iterator[Submission]:
    tops = _by_top(members)
    folders = {top: inside for top, inside in tops.items() if len(inside[0].parts) > 1}
    names = Counter(name for inside in folders.values() for name in {m.parts[-1] for m in inside})
    passed_over = []
    for top, inside in sorted(tops.items(), key=lambda pair: pair[0] in folders):
        code = [one for one in inside if sources.code_name(one.parts[-1])]
        # One file of code takes its data along, but not what may be someone else's work.
        is_whole = len(code) > 1 or not any(_is_archive(one.parts[-1]) for one in inside)
        may_be_class = len(folders) == 1
        main = _only_main(inside, may_be_class) if top in folders and is_whole else None
        # If no other folder has such a file, these may be students, one of whom imports the rest.
        if main and (may_be_class or names[main.parts[-1]] > 1):
            name = "/".join(main.parts)
            yield Submission(f"{root}/{name}", name, [one.named(*one.parts[1:]) for one in inside])
            continue
        for one in inside:
            # Each folder at the top may be a student's.
            if _may_be_work(one.parts[-1]) or (top in folders and not code):
                name = "/".join(one.parts).removesuffix(f"/{archives.EMPTY}")
                yield Submission(f"{root}/{name}", name, [one.named(one.parts[-1])])
            else:
                passed_over.append("/".join(one.parts))
    _warn_of(root, passed_over)


def _only_main(members: Sequence[Member], may_be_class: bool) -> Member | None:
    """The file that imports all the others, if there is one."""
    code = {"/".join(one.parts): one for one in members if sources.code_name(one.parts[-1])}
    code = {path: one for path, one in code.items() if not sources.is_scaffolding(path)}
    if sum(one.size for one in code.values()) > _MAX_SCANNED_BYTES:
        return None
    try:
        texts = {path: one.read() for path, one in code.items()}
    except BadInput:
        return None
    if may_be_class and sources.do_the_same(texts.values()):
        return None
    mains = sources.not_imported(texts)
    return code[mains[0]] if len(mains) == 1 else None


def _is_archive(name: str) -> bool:
    return any(suffix.lower() in _ARCHIVES for suffix in PurePosixPath(name).suffixes)


def _may_be_work(name: str) -> bool:
    suffixes = {suffix.lower() for suffix in PurePosixPath(name).suffixes}
    return bool(suffixes & {".py", ".ipynb"}) or _is_archive(name)


def _warn_of(root: Path, names: Sequence[str]) -> None:
    if names := [name for name in names if not _is_no_work(PurePosixPath(name).name)]:
        listed = printable(f"{root}: {', '.join(sorted(names))}", 2000)
        warn([f"These are not code, and get no row, in {listed}"])


def _is_no_work(name: str) -> bool:
    return name == archives.EMPTY or is_profile_name(name)
