"""The one decision on a file operation, for the broker and the VM's file service alike."""

import posixpath
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.policy.exposure import READ, WRITE, FileRules
from pysb_kernel.policy.operations import MAX_MOVED_ENTRIES, READING, File, Operation
from pysb_kernel.policy.protected import (
    Protected,
    is_notebook,
    jupyter_original,
    jupyter_writes_to,
    lies_in,
    parents_of,
)

_CLOSED_AREAS = {
    "fixed": "the sandbox's own folders depend on it",
    "foreign": "it belongs to the host or to another worker",
}


@dataclass(frozen=True)
class FilePolicy:
    """All that `decide` needs of a profile."""

    name: str
    rules: FileRules
    protected: Protected

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "FilePolicy":
        rules = FileRules.from_json(data["rules"])
        return cls(data["name"], rules, Protected.from_json(data["protected"]))

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """Each path that a rule or a protection names, and every folder above one."""
        protected = (getattr(self.protected, field.name) for field in fields(self.protected))
        named = [*self.rules.exposed, *self.rules.sources, *self.rules.named]
        return parents_of(named + [path for paths in protected for path in paths])

    @cached_property
    def source_parents(self) -> frozenset[str]:
        return parents_of(self.rules.sources)

    @cached_property
    def named_parents(self) -> frozenset[str]:
        return parents_of(self.rules.named) | self.source_parents


def decide(policy: FilePolicy, operation: Operation) -> Refusal | None:
    """Return the first refusal, or None if the operation is allowed."""
    for action, file in _rights_needed(operation):
        refused = _judge(policy, operation, action, file)
        if refused and not (refused.rule and (refused.action, file.path) in operation.waived):
            return refused
    for source, destination in operation.moves:
        if refused := _judge_contents(policy, operation, source, destination):
            return refused
    return None


def originals_named(operation: Operation) -> Iterator[str]:
    """The files of which the operation's paths, by their names, are Jupyter's copies."""
    if operation.action in READING:
        return
    names = ["", *(entry.name for file in operation.files for entry in file.contents)]
    for file in operation.files:
        for name in names:
            path: str | None = file.path + name
            while path and (path := jupyter_original(path)):
                yield path


def reads_all_in(policy: FilePolicy, folder: str) -> bool:
    """Whether `decide` lets each name there without a leading dot be read. Unsure means no."""
    return not (
        policy.rules.ignore
        or any(posixpath.dirname(path) == folder for path in policy.protected.unreadable)
        or decide(policy, Operation("list", files=(File(folder),)))
    )


def _rights_needed(operation: Operation) -> Iterator[tuple[str, File]]:
    if not operation.moves:
        yield operation.action, operation.files[0]
    for source, destination in operation.moves:
        # A new name gives every right to the file, so a hard link needs what a rename needs.
        yield "rename", source
        if destination.kind:
            yield "delete", destination
        yield _making(source.kind), destination


def _making(kind: int) -> str:
    return "symlink" if kind == stat.S_IFLNK else "create"


def _judge_contents(
    policy: FilePolicy, operation: Operation, source: File, destination: File
) -> Refusal | None:
    """A moved folder must not take closed files out of the rules' reach, nor bring a `.git` or
    a symlink into place."""
    if len(source.contents) > MAX_MOVED_ENTRIES:
        detail = f"It holds more than {MAX_MOVED_ENTRIES:,} entries: move it in parts"
        return _refuse(policy, "rename", source.path, None, detail)
    for name, kind, _ in source.contents:
        leaving = File(source.path + name, kind, source.area)
        if refused := _judge(policy, operation, "rename", leaving):
            return refused
        arriving = File(destination.path + name, 0, destination.area)
        refused = _judge(policy, operation, _making(kind), arriving)
        # Below a new dotfile all is closed as yet, which must not stop the move.
        is_named = arriving.path in policy.rules.read_only or arriving.path in policy.rules.named
        if refused and (refused.rule is None or is_named):
            return refused
    return None


def _judge(policy: FilePolicy, operation: Operation, action: str, file: File) -> Refusal | None:
    """Judge one action on one file: by its area, then by what no rule opens, then by the rules."""
    if file.area in ("floor", "private"):
        return None
    path, writing = file.path, action not in READING
    reason = _CLOSED_AREAS.get(file.area) or policy.protected.why_unreadable(path)
    if writing and not reason:
        reason = _why_unwritable(policy, operation, action, file)
    if reason:
        return _refuse(policy, action, path, None, f"No rule can allow it: {reason}")
    is_new = action in ("create", "symlink") and not file.kind
    # A rule may keep a missing dotfile read-only, and a cut to a profile that closes it drops that.
    is_named = is_new and path in policy.rules.named
    access = policy.rules.access(path, () if is_named else operation.created)
    if is_new and not is_named and access.dotfile == path:
        access = policy.rules.access(posixpath.dirname(path), operation.created)
    if access.level >= (WRITE if writing else READ):
        return None
    if access.ignored_by:
        detail = f'No rule can allow it while the profile ignores "{access.ignored_by}"'
        return _refuse(policy, action, path, None, detail)
    return _refuse(policy, action, path, f"{'expose-rw' if writing else 'expose-ro'}={path}", "")


def _why_unwritable(
    policy: FilePolicy, operation: Operation, action: str, file: File
) -> str | None:
    path, protected = file.path, policy.protected
    if reason := protected.why_unwritable(path):
        return reason
    if lies_in(path, policy.rules.sources):
        return "it is a profile file"
    if file.kind and is_notebook(path) and path not in operation.created:
        return "it is a notebook that the sandbox did not create"
    original = File(jupyter_original(path) or "", stat.S_IFREG)
    if original.path in operation.originals and _judge(policy, operation, "write", original):
        return "Jupyter keeps a copy there of a file that is not writable"
    if action == "symlink" and jupyter_writes_to(path):
        return "Jupyter would write through a link there"
    if action in ("rename", "delete") and (
        path in protected.parents or path in policy.source_parents
    ):
        return "it holds files that the host depends on"
    if action == "symlink" and (path in policy.named_parents or protected.refuses_link(path)):
        return "a link there would redirect a rule or the host"
    return None


def _refuse(policy: FilePolicy, action: str, path: str, rule: str | None, detail: str) -> Refusal:
    shown = "create" if action == "symlink" else action
    return refusal(policy.name, "file", shown, path, rule, layer="os", detail=detail)
