"""The rules that a profile file had when it was trusted, so that an edit can be shown alone.

They lie beside its trust record, and grant nothing: without them a person is shown the whole file.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.trust import MAX_RECORD_BYTES, TrustRecord

VERSION = 1


class TrustedRule(NamedTuple):
    """`profile` is empty for what holds for the whole file."""

    profile: str
    rule: str
    risk: str


def write_rules(record: TrustRecord, digest: str, rules: Iterable[TrustedRule]) -> None:
    stored = {"version": VERSION, "digest": digest, "rules": list(rules)}
    write_whole(_path(record), json.dumps(stored).encode() + b"\n", private=True)


def read_rules(record: TrustRecord) -> list[TrustedRule] | None:
    """None if they are missing or damaged, or if that trust has been taken back."""
    try:
        with open(_path(record), "rb") as file:
            stored = json.loads(file.read(MAX_RECORD_BYTES))
        digests = {approval.digest for approval in record.read()} - {None}
        if stored["version"] != VERSION or stored["digest"] not in digests:
            return None
        return [TrustedRule(*map(str, fields)) for fields in stored["rules"]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _path(record: TrustRecord) -> str:
    return record.path.removesuffix(".json") + ".rules"
