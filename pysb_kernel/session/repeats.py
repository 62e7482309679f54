"""Has the broker count a refusal that comes again and again, and adds its counts to the denial."""

import posixpath
from dataclasses import replace
from itertools import count

from pysb_kernel.policy.choice import is_about_a_path, is_asked_by, key_of
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.session.approvals import DenialRecord
from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.scope import ProfileScope

#: A refusal comes to the host this often before the broker is left to count it.
SEEN_ENOUGH = 20
MAX_MUTED = 1000


class Repeats:
    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        #: By their numbers. With no record, they are beyond what the cell lists.
        self._muted: dict[int, tuple[ProfileScope, DenialRecord | None]] = {}
        self._numbers = count()

    async def note(self, scope: ProfileScope, refused: Refusal) -> None:
        """Call it for a refusal that stands, while the worker is in that scope."""
        record = scope.record_of(refused)
        seen = record.denial.count if record else scope.denials.unlisted
        is_settled = not (record and record.verdict) and not scope.run.finished
        if seen < SEEN_ENOUGH or not is_settled or len(self._muted) >= MAX_MUTED:
            return
        if refused.kind == "net" or refused.notice:  # Most of these do not come from the broker.
            return
        target = refused.target
        if is_about_a_path(refused):
            folder = posixpath.dirname(target).rstrip("/") + "/"
            sibling = replace(refused, rule=f"{key_of(refused)}={folder}*")
            if record is None or is_asked_by(record.question, sibling):
                target = folder
        self._muted[number := next(self._numbers)] = scope, record
        await self._confinement.ask("mute", number=number, action=refused.action, target=target)

    async def collect(self) -> None:
        """From here on, every refusal comes to the host again."""
        muted, self._muted = self._muted, {}
        for number, (scope, record) in muted.items():
            times = await self._confinement.ask("collect_repeats", number=number)
            scope.count(record, None, int(times or 0))
