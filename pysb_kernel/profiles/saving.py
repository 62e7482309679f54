"""How a person changes what is on disk: saving or removing rules, and giving or ending trust."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.discovery import Finder, Setup, Watch
from pysb_kernel.profiles.editing import new_file, with_rules
from pysb_kernel.profiles.folder import Move
from pysb_kernel.profiles.loader import load, parse
from pysb_kernel.profiles.removing import without_rule
from pysb_kernel.profiles.resolution import Earlier, Resolution
from pysb_kernel.profiles.source import Source, read_source
from pysb_kernel.profiles.trust_changes import remember_rules
from pysb_kernel.store.atomic import locked, write_whole
from pysb_kernel.store.places import state_folder
from pysb_kernel.store.trust import Approval
from pysb_providers.links import real_path


@dataclass(frozen=True)
class _Edit:
    setup: Setup
    before: Source
    after: Source
    #: What the file will say.
    catalogue: Catalogue


def preview(finder: Finder, name: str, rules: Sequence[str]) -> str:
    edit = _plan(finder, name, rules)
    before, after = (source.text.splitlines() for source in (edit.before, edit.after))
    path = edit.after.path
    return "".join(
        f"{line}\n" for line in difflib.unified_diff(before, after, path, path, lineterm="")
    )


def save(finder: Finder, name: str, rules: Sequence[str]) -> str:
    """Return the path of the file in force. It is read again under the lock."""
    with _exclusively(finder, "saved"):
        edit = _plan(finder, name, rules)
        saved = dict(edit.setup.saved)
        saved[name] = list(dict.fromkeys([*saved.get(name, ()), *rules]))
        _write(finder, edit, saved, "Allow the rule for this session.")
    return edit.after.path


def remove(finder: Finder, name: str, rule: str) -> None:
    """Take a rule out of the file in force, which keeps the trust that it has."""
    with _exclusively(finder, "removed"):
        setup = finder.find(Watch())
        source, new = without_rule(setup.catalogue, name, rule)
        saved = dict(setup.saved)
        # A variable's rule is shown without its value.
        saved[name] = [
            one for one in saved.get(name, ()) if one != rule and not one.startswith(f"{rule}=${{")
        ]
        edit = _Edit(setup, setup.catalogue.document.main, source, new)
        _write(finder, edit, saved, "Ask its owner to remove the rule.")


def untrust_folder_file(finder: Finder) -> None:
    with _exclusively(finder, "changed"):
        setup = finder.find(Watch())
        if not setup.in_folder:
            raise RuleRefused("The profile file in force is your own, and needs no trust.")
        finder.record(setup.catalogue.document.main.path, setup.catalogue.context.folder).write([])


def trust_folder_file(finder: Finder, digest: str | None) -> None:
    with _exclusively(finder, "trusted"):
        setup = finder.find(Watch())
        shown = setup.catalogue
        if shown.document.path is None:
            raise RuleRefused(f"There is no profile file in {printable(finder.folder)}.")
        changed = RuleRefused("The file has changed since it was shown. Read it again.")
        if digest is not None and digest != shown.digest:
            raise changed
        if setup.outer is not None:
            whole = load(shown.document.path, finder.context(shown.context.folder))
            if not shown.document.sources.items() <= whole.document.sources.items():
                raise changed
            record_trust(finder, whole)


def record_trust(finder: Finder, catalogue: Catalogue) -> None:
    """Trust just what `catalogue` was read from, whatever the file holds by now."""
    source = catalogue.document.main
    record = finder.record(source.path, catalogue.context.folder)
    record.write([Approval(source.content_hash, catalogue.digest, {})])
    remember_rules(finder, catalogue)


def carry_trust(old: Setup, was: Finder, finder: Finder, move: Move) -> None:
    """Record at the folder's new place what a person agreed to, if it means no more there."""
    before = old.catalogue
    source = read_source(path := move.path(before.document.main.path))
    if source is None:
        return
    record = was.record(before.document.main.path, before.context.folder)
    place = move.path(before.context.folder)
    approvals = [one for one in record.read() if one.content == source.content_hash]
    if before.digest in {one.digest for one in approvals}:
        after = parse(source, finder.context(place))
        earlier = Earlier(Resolution(Setup(before), None), (move,))
        if earlier.has_text_of(now := Setup(after)) and not earlier.excess_of(
            Resolution(now, None)
        ):
            record_trust(finder, after)
    elif approvals and (saved := approvals[0].rules):
        rules = {name: list(map(move.rule, saved[name])) for name in saved}
        finder.record(path, place).write([approvals[0]._replace(rules=rules)])


@contextlib.contextmanager
def _exclusively(finder: Finder, verb: str) -> Iterator[None]:
    file = finder.file_in_force()
    folder = os.path.dirname(real_path(file)) if file else finder.folder
    try:
        with locked(os.path.join(state_folder(finder.environ), "save.lock"), folder):
            yield
    except OSError as error:
        cause = f"{error.strerror} ({printable(str(error.filename or folder))})"
        raise RuleRefused(f"Nothing was {verb}: {cause}. The profile file is as it was.") from None


def _plan(finder: Finder, name: str, rules: Sequence[str]) -> _Edit:
    setup = finder.find(Watch())
    old = setup.catalogue
    before = old.document.main if old.document.path else new_file(finder.folder)
    goes_along = setup.in_folder or old.document.path is None
    project = finder.project if goes_along else None
    return _Edit(setup, before, *with_rules(old, name, rules, project))


def _write(finder: Finder, edit: _Edit, saved: Mapping[str, Sequence[str]], advice: str) -> None:
    """`saved`: the rules that hold if the rest of the file is not trusted."""
    path, content = edit.after.path, edit.after.content_hash
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise RuleRefused(f"{printable(path)} is read-only. {advice}")
    if not edit.setup.in_folder and edit.setup.catalogue.document.path:
        write_whole(path, edit.after.encode())
    elif edit.setup.outer:
        _write_with_approval(finder, edit, Approval(content, None, saved))
    else:
        _write_with_approval(finder, edit, Approval(content, edit.catalogue.digest, {}))
        remember_rules(finder, edit.catalogue)


def _write_with_approval(finder: Finder, edit: _Edit, approval: Approval) -> None:
    """The record holds for the old text and the new, so no kernel sees either as untrusted."""
    record = finder.record(edit.after.path, edit.catalogue.context.folder)
    old_content = edit.before.content_hash
    earlier = [one for one in record.read() if one.content == old_content]
    record.write([approval, *earlier])
    try:
        write_whole(edit.after.path, edit.after.encode())
    except OSError:
        with contextlib.suppress(OSError):
            record.write(earlier)
        raise
