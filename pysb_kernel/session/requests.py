"""What adapters hand to the engine, and what they get back."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.policy.denial import Denial
from pysb_kernel.store.journal.changes import Change
from pysb_kernel.wire.frames import Buffer, Message

DENIAL_MIME_TYPE = "application/vnd.pysb.denial+json"

Publish = Callable[[str, Message, Message, Sequence[Buffer]], None]


def _new_header() -> Message:
    return {"msg_id": os.urandom(16).hex(), "msg_type": "execute_request"}


@dataclass(frozen=True)
class Requester:
    """Whoever made a request: where its output goes, and who answers its questions."""

    publish: Publish  # message type, content, metadata, buffers
    header: Message = field(default_factory=_new_header)
    read_line: Callable[[str, bool], Awaitable[str]] | None = None  # prompt, is a password
    ask: Callable[[Denial], Awaitable[str | None]] | None = None  # gives a scope, or None
    outlives_reply: bool = False  # still takes output from tasks that its cell left running
    # Given the worker and each request, before its clock starts: a debugger sets its breakpoints.
    prepare: Callable[[Any, Message], Awaitable[None]] | None = None
    person: bool = False  # It comes from a notebook or console that someone is using.
    metadata: Message = field(default_factory=dict)  # of the request, for `get_parent()`

    def afterwards(self) -> "Requester":
        """Who is left once the reply is sent: nobody waits at a prompt."""
        if not self.outlives_reply:
            return Requester(lambda *_: None)
        return Requester(self.publish, self.header, outlives_reply=True)


@dataclass(frozen=True)
class EncodedVariables:
    """Encoded variables on their way to a worker. The host passes them on unopened."""

    codec: str  # "data" or "pickle"
    names: Sequence[str] | None  # None binds all that were encoded
    value: Any
    buffers: Sequence[Buffer]


@dataclass(frozen=True)
class FunctionCall:
    """A call of a function in the namespace; `arguments` is `(args, kwargs)`, encoded as data."""

    name: str
    arguments: Any
    buffers: Sequence[Buffer]
    is_carried: bool = False  # The function itself is the last buffer, pickled by the host.


@dataclass(frozen=True)
class Cell:
    source: str
    profile: str | None = None  # a pin for this cell alone
    silent: bool = False
    store_history: bool = True
    user_expressions: Mapping[str, str] = field(default_factory=dict)
    cell_id: str | None = None
    given: EncodedVariables | None = None  # variables from the session's owner
    call: FunctionCall | None = None  # follows the source, if there is any
    fork: bool = False  # run in a throw-away copy, whatever the profile's state
    want_value: bool = False
    pinned: bool = False  # to the default profile, as it applies here, if `profile` names none
    timeout: float | None = None  # seconds; it can only shorten the profile's limit
    queued: int = 0  # how many cells are known to wait behind it

    @property
    def carries_function(self) -> bool:
        return self.call is not None and self.call.is_carried


@dataclass
class CellReply:
    content: Message  # of a Jupyter execute_reply
    profile: str | None
    provider: str | None
    denials: list[Denial]
    usage: Message
    value: EncodedVariables | None = None
    value_problem: str | None = None
    bases: Sequence[str] = ()  # the built-in classes of the error
    changes: list[Change] = field(default_factory=list)  # to files
    step: int | None = None  # its id in the timeline

    def metadata(self) -> Message:
        return {
            "profile": self.profile,
            "provider": self.provider,
            "denials": [denial.to_json() for denial in self.denials],
            "usage": self.usage,
            "changes": [change.to_json() for change in self.changes],
            "step": self.step,
        }


class CellError(Exception):
    """A failure that the host reports as the cell's error, under the name `ename`."""

    def __init__(self, ename: str, message: str) -> None:
        super().__init__(message)
        self.ename = ename


class UndoError(Exception):
    """A mark, rewind, undo or redo did not happen, and nothing has changed.

    `reason` is "nothing" (to undo), "dropped", "cannot-fork" or "files".
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.reason, str(self))
