"""Trust records: what a person has agreed to in the profile file of one folder."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.places import state_folder

VERSION = 1
MAX_RECORD_BYTES = 8_000_000


class Approval(NamedTuple):
    """Consent to the file while it has this `content`.

    With a `digest`, to all of it. Without, only to the `rules` that a person saved into it.
    """

    content: str
    digest: str | None
    rules: Mapping[str, Sequence[str]]


def digest_of(
    folder: str, contents: Mapping[str, str | None], targets: Iterable[tuple[str, str]]
) -> str:
    """Bind the content hash of a file and of each include, and where its exposed paths lead."""
    return _hash([folder, list(contents.items()), sorted(targets)])


def _hash(value: object) -> str:
    return sha256(json.dumps(value).encode())


def sha256(data: bytes) -> str:
    import hashlib  # It loads OpenSSL, which a start with no profile file does without.

    return hashlib.sha256(data).hexdigest()


class TrustRecord:
    """`file` and `folder` are real paths."""

    def __init__(self, file: str, folder: str, environ: Mapping[str, str]) -> None:
        self._subject = {"file": file, "folder": folder}
        self.path = os.path.join(state_folder(environ), "trust", f"{_hash([file, folder])}.json")

    def read(self) -> list[Approval]:
        """A record that is missing, damaged or from a later release approves nothing."""
        try:
            with open(self.path, "rb") as file:
                record = json.loads(file.read(MAX_RECORD_BYTES))
            if record["version"] != VERSION:
                return []
            return [_approval(**fields) for fields in record["approvals"]]
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def write(self, approvals: Sequence[Approval]) -> None:
        listed = [approval._asdict() for approval in approvals]
        record = {"version": VERSION, **self._subject, "approvals": listed}
        os.makedirs(os.path.dirname(os.path.dirname(self.path)), mode=0o700, exist_ok=True)
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        write_whole(self.path, json.dumps(record, indent=1).encode() + b"\n", private=True)


def _approval(content: str, digest: str | None, rules: Mapping[str, Sequence[str]]) -> Approval:
    return Approval(content, digest, {name: list(map(str, rules[name])) for name in rules})
