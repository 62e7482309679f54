"""The decision on one file access. The broker asks for it on every call that the floor refuses."""

import os
from collections.abc import Container, Iterator

from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.policy.exposure import READ, WRITE, Openness
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import (
    Protected,
    is_notebook,
    jupyter_original,
    jupyter_writes_to,
    lies_in,
    parents_of,
)

__all__ = ["ACTIONS", "FileJudge", "Protected"]

ACTIONS = ("read", "list", "write", "create", "symlink", "delete", "rename", "metadata")
MAX_MOVED_ENTRIES = 200_000


class FileJudge:
    """`created` holds the real paths that the sandbox itself made; it may grow at any time."""

    def __init__(self, profile: Profile, protected: Protected, created: Container[str]) -> None:
        self._name = profile.name
        self._rules = profile.files
        self._protected = protected
        self._created = created
        self._source_parents = parents_of(profile.files.sources)
        self._named = parents_of(profile.files.named)

    def judge(self, action: str, real_path: str) -> Refusal | None:
        """Judge one of ACTIONS. `create` is for a new name, `metadata` for a change of it."""
        writing = action not in ("read", "list")
        reason = self._protected.why_unreadable(real_path)
        if writing and not reason:
            reason = self._why_unwritable(action, real_path)
        if reason:
            return self._refuse(action, real_path, None, f"No rule can allow it: {reason}")
        access = self._rules.access(real_path, self._created)
        if action in ("create", "symlink") and access.dotfile == real_path:
            access = self._access_to_new_dotfile(real_path, access)
        if access.level >= (WRITE if writing else READ):
            return None
        if access.ignored_by:
            detail = f'No rule can allow it while the profile ignores "{access.ignored_by}"'
            return self._refuse(action, real_path, None, detail)
        rule = f"{'expose-rw' if writing else 'expose-ro'}={real_path}"
        return self._refuse(action, real_path, rule, "")

    def reads_all_in(self, folder: str) -> bool:
        """Whether each name there without a leading dot may be read. Unsure means no."""
        return not (
            self._rules.ignore
            or any(os.path.dirname(path) == folder for path in self._protected.unreadable)
            or self.judge("list", folder)
        )

    def judge_move(
        self, source: str, destination: str, *, exempt: bool = False, to_private: bool = False
    ) -> Refusal | None:
        """Judge what a rename or hard link carries along, after its two ends have been allowed.

        A folder must not take closed files out of the rules' reach, nor bring a `.git` or a
        symlink into place. `exempt`: the source is in the private HOME or tmp. `to_private`: the
        destination is.
        """
        if os.path.islink(source) and not to_private:
            refused = self.judge("symlink", destination)
            return refused if refused and refused.rule is None else None
        for count, (path, is_link) in enumerate(_descendants(source)):
            if count >= MAX_MOVED_ENTRIES:
                detail = f"It holds more than {MAX_MOVED_ENTRIES:,} entries: move it in parts"
                return self._refuse("rename", source, None, detail)
            if not exempt and (refused := self.judge("rename", path)):
                return refused
            arrival = destination + path[len(source) :]
            refused = self.judge("symlink" if is_link else "create", arrival)
            if refused and refused.rule is None and not to_private:
                return refused
        return None

    def _is_pivotal(self, path: str) -> bool:
        is_named = path in self._named or path in self._source_parents
        return is_named or self._protected.refuses_link(path)

    def _holds_protected(self, path: str) -> bool:
        return path in self._protected.parents or path in self._source_parents

    def _why_unwritable(self, action: str, path: str) -> str | None:
        if reason := self._protected.why_unwritable(path):
            return reason
        if lies_in(path, self._rules.sources):
            return "it is a profile file"
        if self._is_users_notebook(path):
            return "it is a notebook that the sandbox did not create"
        if (original := jupyter_original(path)) and self._is_kept_from_change(original):
            return "Jupyter keeps a copy there of a file that is not writable"
        if action == "symlink" and jupyter_writes_to(path):
            return "Jupyter would write through a link there"
        if action in ("rename", "delete") and self._holds_protected(path):
            return "it holds files that the host depends on"
        if action == "symlink" and self._is_pivotal(path):
            return "a link there would redirect a rule or the host"
        return None

    def _is_users_notebook(self, path: str) -> bool:
        return is_notebook(path) and path not in self._created and os.path.lexists(path)

    def _is_kept_from_change(self, path: str) -> bool:
        return os.path.isfile(path) and self.judge("write", path) is not None

    def _access_to_new_dotfile(self, path: str, closed: Openness) -> Openness:
        if os.path.lexists(path):
            return closed
        return self._rules.access(os.path.dirname(path), self._created)

    def _refuse(self, action: str, path: str, rule: str | None, detail: str) -> Refusal:
        shown = "create" if action == "symlink" else action
        return refusal(self._name, "file", shown, path, rule, layer="os", detail=detail)


def _descendants(folder: str) -> Iterator[tuple[str, bool]]:
    """Yield each path below `folder`, and whether it is a symlink. An unlistable one raises."""
    pending = [folder] if os.path.isdir(folder) and not os.path.islink(folder) else []
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry.path, entry.is_symlink()
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
