"""Where the cells of a private profile start, if the notebook's folder is closed to them."""

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from pysb_kernel.policy.exposure import READ
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import lies_in

MAX_LINKS = 1000


class WorkFolder(NamedTuple):
    """A private folder stands in for `base`, which is the notebook's folder or one above it."""

    base: str
    folder: str

    @classmethod
    def of(cls, profile: Profile, folder: str) -> "WorkFolder | None":
        """None if cells start in the notebook's folder.

        That includes a profile which may write near it: a file that replaced a link would be lost.
        """
        files = profile.files
        near = _near(files.exposed, folder)
        if profile.state != "private" or files.access(folder, ()).level >= READ:
            return None
        if _near(files.writable, folder) or len(near) > MAX_LINKS:
            return None
        return cls(posixpath.commonpath([folder, *near]), folder)

    def start(self, root: str) -> str:
        return self._inside(root, self.folder)

    def _inside(self, root: str, path: str) -> str:
        return posixpath.normpath(f"{root}/{path.removeprefix(self.base)}")

    def links(self, root: str, profile: Profile) -> dict[str, str]:
        """With these, a relative path reaches what it would from the notebook's folder."""
        exposed = {path for path in profile.files.exposed if lies_in(path, {self.base})}
        outermost = (path for path in exposed if not lies_in(posixpath.dirname(path), exposed))
        return {self._inside(root, path): path for path in sorted(outermost)[:MAX_LINKS]}


def _near(paths: Iterable[str], folder: str) -> list[str]:
    return [path for path in paths if posixpath.commonpath([path, folder]) != "/"]
