"""When a running kernel keeps to the rules that it had: only a person's word may widen them.

A file that vanishes, an edit that nobody has trusted and a move of the folder are no such word.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.errors import Location, ProfileError
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.discovery import Setup
from pysb_kernel.profiles.resolution import Earlier, Resolution


def successor(last: Earlier, setup: Setup, pin: str | None) -> Resolution:
    """Return the profiles of `setup`, cut to earlier ones for as long as there is a reason."""
    _check_ceilings(last, setup)
    plain = Resolution(setup, pin)
    for earlier in _with_those_held(last):
        if reason := _reason_to_hold(earlier, plain):
            return Resolution(replace(setup, warnings=[*setup.warnings, reason]), pin, earlier)
    return plain


def loosening(last: Earlier, now: Resolution) -> str | None:
    """A file that was never trusted may be loosened as far as the default, but not in silence."""
    if now.setup.outer and (beyond := breach(now.default_profile, last.bound())):
        return f"The profile files have changed, and now let a cell {printable(beyond)}."
    return None


def _with_those_held(last: Earlier) -> Iterator[Earlier]:
    yield last
    if held := last.resolution.held:
        yield from _with_those_held(Earlier(held.resolution, (*held.moves, *last.moves)))


def _check_ceilings(last: Earlier, setup: Setup) -> None:
    # The system's comes first, and is the only one that may be absent.
    for old, new in zip_longest(last.resolution.setup.ceilings[::-1], setup.ceilings[::-1]):
        if old and (gone := _gone(last, old, new)):
            message = "This file of the ceiling is gone. Put it back, or restart the kernel."
            raise ProfileError.at(gone, None, message)


def _reason_to_hold(earlier: Earlier, now: Resolution) -> str | None:
    old, new = earlier.resolution.setup, now.setup
    if _has_changed_project(earlier, new):
        return (
            "The notebook's folder has moved into or out of a project. "
            "This kernel allows no more than before, until you restart it."
        )
    if _is_trusted_in_folder(new) and not _was_passed_over(earlier, new.catalogue):
        return None
    pairs: Sequence[tuple[Catalogue | None, Catalogue | None]] = [
        (old.catalogue if old.in_folder else None, new.catalogue if new.in_folder else None),
        (None if _is_trusted_in_folder(old) else earlier.resolution.trusted, now.trusted),
    ]
    for before, after in pairs:
        if before and (gone := _gone(earlier, before, after)):
            return (
                f"{Location(gone)} is gone. Its restrictions still hold in this kernel. "
                "Put it back, or restart the kernel to do without them."
            )
    if _is_trusted_in_folder(old) and new.outer:
        return (
            f"The restrictions that {Location(new.catalogue.document.main.path)} had when it was "
            "last trusted still hold in this kernel, until you trust it again."
        )
    if earlier.moves and earlier.has_text_of(new) and (excess := earlier.excess_of(now)):
        return (
            f"The notebook's folder has moved, and the same rules would now let {excess}. "
            "This kernel allows no more than before. Correct the paths in the profile file."
        )
    return None


def _is_trusted_in_folder(setup: Setup) -> bool:
    return setup.in_folder and setup.outer is None


def _has_changed_project(earlier: Earlier, new: Setup) -> bool:
    old = earlier.resolution.setup
    was = [earlier.path(one) for one in _project_files(old)]
    return any(move.pairs for move in earlier.moves) and was != _project_files(new)


def _project_files(setup: Setup) -> list[str]:
    """Those in force that lie above the notebook's folder, and so may not move with it."""
    return [
        one.document.main.path
        for one in (setup.catalogue, *setup.between, setup.outer)
        if one and one.context.folder != one.context.notebook_folder
    ]


def _was_passed_over(earlier: Earlier, catalogue: Catalogue) -> bool:
    return catalogue.document.main.path in map(earlier.path, earlier.resolution.setup.passed_over)


def _gone(earlier: Earlier, old: Catalogue, new: Catalogue | None) -> str | None:
    """Name the file of `old`, or an include that is still asked for, if it is there no longer."""
    if old.document.path is None:
        return None
    main = earlier.path(old.document.path)
    if new is None or new.document.path is None:
        return main
    was = earlier.path(old.context.folder), os.path.basename(main)
    now = new.context.folder, os.path.basename(new.document.path)
    if was != now and not os.path.exists(main):
        return main
    read = [path for path, source in old.document.sources.items() if source]
    had = {one for path in (*read, *old.document.links) for one in (path, earlier.path(path))}
    absent = (path for path, source in new.document.sources.items() if source is None)
    return next((path for path in absent if path in had), None)
