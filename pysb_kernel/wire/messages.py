"""What host and worker say to each other. Each message names itself in `op`.

The host sends one request at a time, and the worker ends each with `reply`:

    execute     run a cell, or call one of its functions
    introspect  completion, inspection, history or is_complete
    comm        a client's comm message
    export      encode variables
    absorb      decode variables and bind them
    copy        fork; the copy lies dormant on a new channel
    wake        to a dormant copy: take the worker's place
    tools       bind the host's functions
    exit        run exit handlers and leave

Its first message, once the worker is `ready`, is `settle` (folder and environment). At any time
it may send `profile` (language rules and environment), `warm` (after an idle fork), `locate`
(which line is running) and `answer` (to a question).

`beside` also comes at any time, for a named thread: a subshell's, or the debugger's. It holds an
`execute`, `introspect`, `comm` or `debug` request, which the worker ends with `beside_reply`; or
it stops that request, or ends the thread. The worker's messages are in `FROM_WORKER`.
"""

import json
import re
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

from pysb_kernel.wire.frames import FrameError, Message

CHANNEL_FD = 3
DOOR_FD = 4  # New channels for forked copies arrive here.
_SURROGATE = "[\ud800-\udfff]"

FROM_WORKER: dict[str, dict[str, Any]] = {
    "ready": {},
    "started": {},  # The request can now be interrupted.
    "unwound": {},  # The cell has raised, and only its traceback is still to come.
    "reply": {"id": int, "content": dict},
    "stream": {"parent": str, "name": str, "text": str, "flush": bool},
    "publish": {"parent": str, "type": str, "content": dict, "metadata": dict, "lifted": list},
    "beside_reply": {"id": int, "content": dict},
    "debug_event": {"event": str, "body": dict},
    "located": {"line": (int, NoneType)},
    # Questions, each of which the host ends with `answer`.
    "input": {"id": int, "prompt": str, "password": bool},
    "violations": {"id": int, "violations": list},
    "variable": {"id": int, "name": str, "line": int},  # A withheld one, or "*" for all.
    "address": {"id": int, "name": str, "line": int},  # A lookup has given a stand-in.
    "packages": {"id": int, "tool": str, "words": list},  # An install, or with no words its news.
    "startup": {"id": int},  # Offer the person their IPython start-up files.
    "sync": {"id": int},  # Answered once all earlier output, the pipes' too, has been published.
    "tool": {"id": int, "name": str, "arguments": object},
}


def check_from_worker(message: Message) -> str:
    """Return the message's `op` if it has that operation's fields; else raise `FrameError`."""
    op = message.get("op")
    if not isinstance(op, str) or op not in FROM_WORKER:
        raise FrameError("a message has no known operation")
    for field, kind in FROM_WORKER[op].items():
        if field not in message or not isinstance(message[field], kind):
            raise FrameError(f'a "{op}" message has no valid "{field}"')
    return op


def switches_capture(content: Message) -> bool:
    """Whether this is the `comm_msg` by which an Output widget begins or ends its capture."""
    data = content.get("data")
    state = data.get("state") if isinstance(data, dict) else None
    return isinstance(state, dict) and "msg_id" in state


def text_of(value: object, limit: int) -> str:
    """Read a field of a reply that an honest worker fills with text."""
    return value[:limit] if isinstance(value, str) else ""


def as_unicode(value: object, default: Callable[[Any], Any] | None = None) -> Any:
    """Copy JSON without the lone surrogates that Python's text can hold and UTF-8 cannot."""
    text = json.dumps(value, ensure_ascii=False, default=default)
    return json.loads(re.sub(_SURROGATE, "\ufffd", text))


def as_meant(sent_back: str, originals: Iterable[str]) -> str:
    """The one among these that a client means, having seen it only through `as_unicode`."""
    alike = [one for one in originals if re.sub(_SURROGATE, "\ufffd", one) == sent_back]
    return alike[0] if alike and sent_back not in alike else sent_back
