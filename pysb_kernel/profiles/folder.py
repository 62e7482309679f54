"""The notebook's folder, which a person may rename, move, or delete and make again."""

import glob
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.profiles.protected_paths import workspaces_among
from pysb_providers.links import real_path


@dataclass(frozen=True)
class Move:
    """The old and new path of the folder, and of each one above it that went along."""

    pairs: tuple[tuple[str, str], ...]  # the innermost first

    def path(self, path: str) -> str:
        for old, new in self.pairs:
            if f"{path}/".startswith(f"{old}/"):
                return new + path[len(old) :]
        return path

    def rule(self, rule: str) -> str:
        key, _, value = rule.partition("=")
        return f"{key}={self.path(value)}" if key.startswith(("expose-", "exec")) else rule

    def bound(self, profile: Profile) -> Profile:
        """Return the most that the profile may allow now. A rule may still name the old place."""
        files, env = profile.files, profile.env
        globs = Move(tuple((glob.escape(old), glob.escape(new)) for old, new in self.pairs))
        files = replace(
            files,
            read_only=self._both(files.read_only),
            writable=self._both(files.writable),
            ignore=frozenset(map(globs.path, files.ignore)),
        )
        values = env.values | {(name, self.path(value)) for name, value in env.values}
        allow, deny = profile.programs.allow, frozenset(map(self.path, profile.programs.deny))
        programs = replace(profile.programs, allow=self._both(allow), deny=deny)
        return replace(profile, files=files, programs=programs, env=replace(env, values=values))

    def protected(self, protected: Protected) -> Protected:
        """What the host depends on, such as a `.venv` in the folder, is kept at both places."""
        both = Protected.from_json({k: self._both(v) for k, v in protected.to_json().items()})
        # This one field opens, so it holds for the new place alone, and not inside a package.
        return replace(both, workspaces=workspaces_among(map(self.path, protected.workspaces)))

    def _both(self, paths: Iterable[str]) -> frozenset[str]:
        return frozenset(one for path in paths for one in (path, self.path(path)))


class Folder:
    """Holds the folder open, so that Linux can say where it is, as for a working folder."""

    def __init__(self, path: Path) -> None:
        self.path = real_path(path)
        self._descriptor: int | None = None
        self._ancestry: dict[tuple[int, int], str] = {}
        self._open()

    def follow(self) -> Move | None:
        """Bring `path` up to date.

        A folder that is gone keeps its path. A new one there takes over, as a move with no pairs.
        """
        if self._descriptor is None:
            return None
        with suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{self._descriptor}")
            if os.path.samestat(os.lstat(path), os.fstat(self._descriptor)):
                return None if path == self.path else self._move_to(path)
        if real_path(self.path) != self.path:
            # Each relative rule would open whatever the link leads to.
            message = "The folder is gone, and a link has taken its place. Restart the kernel."
            raise ProfileError.at(self.path, None, message)
        return Move(()) if self._open() else None

    def close(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._release()

    def _open(self) -> bool:
        with suppress(OSError, AttributeError):  # Only Linux has O_PATH.
            descriptor = os.open(self.path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            self.close()
            self._descriptor = descriptor
            self._release = weakref.finalize(self, os.close, descriptor)
            self._ancestry = _ancestry(self.path)
            return True
        return False

    def _move_to(self, path: str) -> Move:
        before, now = self._ancestry, _ancestry(path)
        self.path, self._ancestry = path, now
        return Move(tuple((old, now[key]) for key, old in before.items() if key in now))


def _ancestry(path: str) -> dict[tuple[int, int], str]:
    """The folder and those above it but the root, by device and inode."""
    found = {}
    for folder in (Path(path), *Path(path).parents)[:-1]:
        status = folder.stat()
        found[status.st_dev, status.st_ino] = str(folder)
    return found
