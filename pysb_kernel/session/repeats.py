"""Has the broker count a refusal that comes again and again, and adds its counts to the denial."""

import posixpath
from dataclasses import replace

from pysb_kernel.policy.choice import is_about_a_path, is_asked_by, key_of
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.session.approvals import DenialRecord
from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.scope import ProfileScope

#: A refusal comes to the host this often before the broker is left to count it.
SEEN_ENOUGH = 20
MAX_MUTED = 10_000


class Repeats:
    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        #: By their numbers. With no record, they are beyond what the cell lists.
        self._muted: list[tuple[ProfileScope, DenialRecord | None]] = []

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
        self._muted.append((scope, record))
        number = len(self._muted) - 1
        await self._confinement.ask("mute", number=number, action=refused.action, target=target)

    async def collect(self) -> None:
        """From here on, every refusal comes to the host again."""
        if not self._muted:
            return
        muted, self._muted = dict(enumerate(self._muted)), []
        counts = await self._confinement.ask("collect_repeats")
        # A guest is not trusted to answer as it should.
        for entry in counts if isinstance(counts, list) else ():
            match entry:
                case [int(number), int(times)] if number in muted and 0 <= times < 2**53:
                    scope, record = muted[number]
                    scope.count(record, None, times)
