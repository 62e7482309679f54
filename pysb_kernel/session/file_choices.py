"""Which folder a person most likely means, when a cell is refused a file.

A folder takes in temporary files, renames and subfolders, so one answer lasts. No folder is
offered for a credential, and none that is a home, lies above one or belongs to the system.
"""

import os
import re
from collections.abc import Sequence

from pysb_kernel.policy.choice import Choice, Surroundings, is_about_a_path, key_of
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.operations import ACTIONS
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.risk import is_broad_path, is_sensitive_path, is_system_path
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.project import PERSONAL_FOLDERS

#: A notebook that writes to one of a project's folders of these names will write to the others.
_RESULTS = ("checkpoints", "figures", "models", "output", "outputs", "plots", "reports", "results")
#: Homes on Fedora Silverblue, and the drives and homes of Windows as WSL shows them.
_ALSO_BROAD = re.compile(r"/var/tmp|/mnt/[a-z]|(/var/home|/mnt/[a-z]/Users)(/[^/]+)?")
_TEMPORARY = re.compile(r"^\.|^te?mp|[._-](te?mp|part|partial|lock|journal|wal|incomplete)\b|~$")
_MAX_LEVELS_UP = 2


def offers(denial: Denial, where: Surroundings) -> list[Choice]:
    if not is_about_a_path(denial) or denial.action not in ACTIONS or is_guarded(denial, where):
        return []
    wanted = _Wanted(denial, where)
    if _is_in(wanted.path, where.folder, where):
        return wanted.in_notebook_folder()
    found = wanted.in_project() if _is_in(wanted.path, where.project, where) else wanted.elsewhere()
    # A harmless name inside a folder such as `passwords` does not make that the first choice.
    risky = [one for one in found if _is_sensitive(one.rules[0].partition("=")[2], where)]
    if not risky:
        return found
    safe = [one for one in found if one not in risky]
    return [wanted.own, *(one._replace(risk="high") for one in risky), *safe]


def program_offers(denial: Denial, where: Surroundings, own: Choice) -> list[Choice]:
    folder = os.path.dirname(str(denial.rule).partition("=")[2])
    if _is_too_wide(folder, where):
        return [own]
    label = f"Run the programs in {_shown(folder, where)}"
    return [own, Choice(label, (f"exec={folder}",), "high" if own.risk == "high" else "medium")]


def is_guarded(denial: Denial, where: Surroundings) -> bool:
    """Whether the denial is for a home, a folder that all share, a dotfile or a credential."""
    if not is_about_a_path(denial):
        return False
    path = str(denial.rule).partition("=")[2]
    # What does not exist yet gives nothing away. But programs obey a new dotfile in a home.
    folder, name = os.path.split(path)
    is_settings = name.startswith(".") and _is_too_wide(folder, where)
    named = folder if denial.action == "create" and not is_settings else path
    return _is_too_wide(path, where) or _is_sensitive(named, where)


def own_label(path: str, *, writing: bool) -> str:
    verb = "Write" if writing else "Read"
    if os.path.isdir(path):
        return f"{verb} {'in ' * writing}the folder {printable(path, 120)}"
    return f"{verb} only {printable(os.path.basename(path), 120)}"


class _Wanted:
    def __init__(self, denial: Denial, where: Surroundings) -> None:
        self.path = str(denial.rule).partition("=")[2]
        self._where, self._key = where, key_of(denial)
        self._writing = self._key == "expose-rw"
        name = os.path.basename(self.path)
        self._is_temporary = self._writing and _TEMPORARY.search(name) is not None
        # A denial does not say whether a folder or a file was to be made.
        will_be_folder = denial.action == "create" and "." not in name and not self._is_temporary
        self._is_folder = will_be_folder or os.path.isdir(self.path)
        self._parent = self.path if self._is_folder else os.path.dirname(self.path)
        self.own = Choice(
            own_label(self.path, writing=self._writing), (str(denial.rule),), denial.risk
        )

    def in_notebook_folder(self) -> list[Choice]:
        folder = self._where.folder
        whole = self._choice("this notebook's folder", [folder])
        return [whole] if self._parent == folder else [whole, self._folder(self._parent)]

    def in_project(self) -> list[Choice]:
        project = self._where.project
        whole = self._choice("the whole project", [project])
        if self._parent == project:
            return [whole] if self._is_folder or self._is_one_of_many() else [self.own, whole]
        top, *below = os.path.relpath(self._parent, project).split("/")
        if self._writing and top not in _RESULTS:
            # Writing data/processed must not open data/raw.
            return [self._in_project(["/".join([top, *below[:1]])])]
        # Code in src is imported first, and is then given the data.
        likely = _RESULTS if self._writing else ("data",) if top == "src" else ()
        others = [name for name in likely if name != top and self._is_real_folder(name)]
        found = [self._in_project([top, *others]), self._in_project([top])]
        return found if self._writing else [*found, whole]

    def elsewhere(self) -> list[Choice]:
        parent, where = self._parent, self._where
        if _is_too_wide(parent, where) or is_system_path(f"{parent}/") or is_sensitive_path(parent):
            return []
        if not self._holds_one_subject(parent):
            is_needed = self._is_temporary and not lies_in(where.folder, {parent})
            return [self._folder(parent)] if is_needed else [self.own, self._folder(parent)]
        return [*map(self._folder, self._shared_with_a_grant()), self._folder(parent)]

    def _shared_with_a_grant(self) -> list[str]:
        """After train/cats comes train/dogs, and then a thousand more."""
        folder = self._parent
        for _ in range(_MAX_LEVELS_UP):
            folder = os.path.dirname(folder)
            if not self._holds_one_subject(folder):
                break
            if any(lies_in(path, {folder}) for path in self._granted()):
                return [folder]
        return []

    def _is_one_of_many(self) -> bool:
        return self._is_temporary or self._parent in map(os.path.dirname, self._granted_files())

    def _granted(self) -> list[str]:
        rules = (rule.partition("=") for rule in self._where.granted)
        return [path for key, _, path in rules if key == self._key]

    def _granted_files(self) -> list[str]:
        return [path for path in self._granted() if not os.path.isdir(path)]

    def _holds_one_subject(self, folder: str) -> bool:
        where = self._where
        is_personal = folder in (os.path.join(where.home, name) for name in PERSONAL_FOLDERS)
        return not (is_personal or _is_too_wide(folder, where) or lies_in(where.folder, {folder}))

    def _is_real_folder(self, name: str) -> bool:
        """A link may lead anywhere."""
        path = os.path.join(self._where.project, name)
        return os.path.isdir(path) and not os.path.islink(path)

    def _in_project(self, names: Sequence[str]) -> Choice:
        *first, last = (printable(name, 120) for name in names)
        listed = f"{', '.join(first)} and {last} folders" if first else f"{last} folder"
        paths = [os.path.join(self._where.project, name) for name in names]
        return self._choice(f"the project's {listed}", paths)

    def _folder(self, path: str) -> Choice:
        return self._choice(f"the folder {_shown(path, self._where)}", [path])

    def _choice(self, place: str, paths: Sequence[str]) -> Choice:
        label = f"Write in {place}" if self._writing else f"Read {place}"
        is_near = all(lies_in(path, {self._where.project}) for path in paths)
        risk = "low" if is_near and not self._writing else "medium"
        return Choice(label, tuple(f"{self._key}={path}" for path in paths), risk)


def _is_in(path: str, folder: str, where: Surroundings) -> bool:
    return lies_in(path, {folder}) and not _is_too_wide(folder, where)


def _is_too_wide(path: str, where: Surroundings) -> bool:
    is_broad = is_broad_path(path, where.home) or _ALSO_BROAD.fullmatch(path) is not None
    return is_broad or lies_in(where.home, {path})


def _is_sensitive(path: str, where: Surroundings) -> bool:
    """The project itself may lie in a folder whose name starts with a dot."""
    inside = _is_in(path, where.project, where)
    return is_sensitive_path(f"/project{path.removeprefix(where.project)}" if inside else path)


def _shown(path: str, where: Surroundings) -> str:
    if _is_in(os.path.dirname(path), where.folder, where):
        path = os.path.relpath(path, where.folder)
    elif lies_in(path, {where.home}) and where.home != "/":
        path = f"~{path.removeprefix(where.home)}"
    return printable(path, 120)
