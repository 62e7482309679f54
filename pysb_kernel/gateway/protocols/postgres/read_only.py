"""Holds a session to `read-only`: checks each statement, and keeps its transactions read-only.

A refused statement is replaced by a syntax error that carries the words of the denial, and the
server's complaint is reworded on its way back. So the server itself fails the transaction, skips
the rest of a batch and keeps the replies in order, as for any other error.
"""

import re
import socket
from collections.abc import Callable
from urllib.parse import quote, unquote

from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.protocols.postgres import messages, statements
from pysb_kernel.gateway.protocols.postgres.messages import BadMessage, Run, Splitter, pack
from pysb_kernel.gateway.relay import Lanes, Stage
from pysb_kernel.policy.network_protocols import Call

WRITE = Call("postgres", writes=True)

_DEFAULT = "default_transaction_read_only"
_MARK = "pysb-kernel refused"
_MARKED = re.compile(rf"'{_MARK} (\w{{5}}) ([^']*)'".encode())
_RUN_AGAIN = (
    "Writing is allowed now, but this transaction began as read-only. "
    "Roll it back, and run the statement again."
)
_SHOWN_CHARACTERS = 200
_REPLY_SECONDS = 30.0
_MAX_KEPT_BYTES = 16 * 2**20

# What a client may send
_WITH_CODE = b"QPF"  # Query, Parse, FunctionCall
_ANSWERED = b"QFS"  # by ReadyForQuery; S is Sync
_IN_BATCH = b"PBEDC"  # Parse, Bind, Execute, Describe, Close
_OTHERS = b"HXdcf"  # Flush, Terminate, and the data of a COPY
# What is read of the server's: errors, settings, ReadyForQuery, the start of a COPY FROM, and the
# answer to a SET. Notices and notifications may come in between.
_UNREAD = bytes(set(range(256)) - set(b"ESZGC"))


class _Refusal(Exception):
    def __init__(self, words: str, code: str = messages.READ_ONLY) -> None:
        super().__init__(f"'{_MARK} {code} {quote(words, ' :,', errors='replace')}'")


class _Lane(Stage):
    unseen = 0

    def __init__(self, lanes: Lanes, inspector: Inspector, feed: Callable[[bytes], bytes]) -> None:
        self._lanes, self._inspector, self._feed = lanes, inspector, feed

    def feed(self, data: bytes) -> bytes:
        try:
            return b"" if self._lanes.farewell else self._feed(data)
        except BadMessage as fault:
            self._lanes.farewell = messages.farewell(self._inspector.refuse(fault.detail))
            return b""


class ReadOnlySession:
    def __init__(
        self, lanes: Lanes, inspector: Inspector, server: socket.socket, settings: dict[str, str]
    ) -> None:
        if settings.get(_DEFAULT) != "on":
            raise inspector.refuse(
                f"The server does not confirm {_DEFAULT}, which read-only rests on. That needs "
                "PostgreSQL 14 or later, and no pooler in between: use the server's own port."
            )
        self._inspector, self._server, self._settings = inspector, server, settings
        self._requests, self._replies = Splitter(), Splitter(_UNREAD)
        self._to_server, self._to_client = bytearray(), bytearray()
        lanes.outbound = _Lane(lanes, inspector, self._from_client)
        lanes.inbound = _Lane(lanes, inspector, self._from_server)
        # Where the talk stands
        self._status = b"I"  # Idle, in a Transaction, or in one that had an Error
        self._awaited = 0
        self._latest_kind = b""
        self._in_batch = self._is_judging = self._drops_oversized = self._is_asking = False
        # What has been allowed
        self._opened_session = self._opened_transaction = False
        self._is_granted = self._may_write_on = False
        self._latest_statement = self._may_retry = b""

    def can_narrow(self, could_write: bool) -> bool:
        """Whether nothing more can be written, now that the policy is read-only."""
        self._is_granted, self._may_retry = False, b""
        if self._may_write_on or (could_write and self._is_judging):
            return False
        is_open = self._opened_session or self._opened_transaction
        return not is_open or (self._is_quiet() and self._status == b"I")

    def _from_client(self, data: bytes) -> bytes:
        self._is_judging = True
        self._close()  # Before the client can send anything that would keep the line busy.
        for piece in self._requests.feed(data):
            if not isinstance(piece, Run):
                self._request(*piece)
            elif not self._drops_oversized:
                self._to_server += piece.data
        self._is_judging = False
        return _taken(self._to_server)

    def _request(self, kind: bytes, body: bytes | None) -> None:
        if kind not in _WITH_CODE + _ANSWERED + _IN_BATCH + _OTHERS:
            raise BadMessage(f"the client sends a message of the unknown kind {kind.hex()}")
        self._drops_oversized = False
        try:
            if kind in _ANSWERED + _IN_BATCH:
                self._judge(kind, body)
        except _Refusal as refusal:
            self._drops_oversized = True
            # A query is answered like a function call, and a failed Parse like a failed Bind.
            sql = str(refusal).encode() + b"\0"
            kind, body = (b"Q", sql) if kind in _ANSWERED else (b"P", b"refused\0%s\0\0" % sql)
        if body is not None:
            self._to_server += pack(kind, body)
        if kind in _ANSWERED:
            self._awaited += 1
            self._in_batch, self._latest_kind = False, kind
        self._in_batch |= kind in _IN_BATCH or (body is None and kind in _OTHERS)
        self._is_granted &= kind not in b"QFE"

    def _judge(self, kind: bytes, body: bytes | None) -> None:
        allowed = self._inspector.allows(WRITE)
        statement = _statement_in(kind, body)
        self._latest_statement = statement or self._latest_statement
        if allowed and self._status == b"I":
            self._open()
        why = self._objection(kind, body, statement, allowed) if kind in _WITH_CODE else None
        if statement and statement == self._may_retry:
            self._may_retry = b""
        elif not why:
            return
        else:
            try:
                self._inspector.insist([WRITE], why)
            except RequestRefused as refused:
                raise _Refusal(str(refused)) from None
        if not self._open():
            self._may_retry = statement
            raise _Refusal(_RUN_AGAIN)
        self._is_granted = not allowed
        self._may_write_on |= _may_prepare(kind, body)

    def _objection(self, kind: bytes, body: bytes | None, sql: bytes, allowed: bool) -> str | None:
        if kind == b"F":
            return "It calls a function by its number, as clients do for large objects."
        if body is None:
            return f"A statement over {messages.MAX_MESSAGE_BYTES // 2**20} MiB cannot be checked."
        try:
            why = statements.why_not_checkable(self._settings) or statements.why_not_reading(sql)
        except statements.NotSql as error:
            if allowed:  # An older server may take it.
                # Only in a session that was opened does `_close` end all that it leaves.
                self._may_write_on |= _may_prepare(kind, body) or not self._is_open()
                return None
            raise _Refusal(str(error)[:1000], messages.SYNTAX_ERROR) from None
        shown = " ".join(sql[: 8 * _SHOWN_CHARACTERS].decode(errors="replace").split())
        if len(shown) > _SHOWN_CHARACTERS or len(sql) > 8 * _SHOWN_CHARACTERS:
            shown = shown[:_SHOWN_CHARACTERS] + "…"
        return why and f"The statement {why}: {shown}"

    def _is_quiet(self) -> bool:
        return not (self._awaited or self._in_batch or self._to_server)

    def _is_open(self) -> bool:
        return self._opened_transaction or (
            self._opened_session and self._settings[_DEFAULT] == "off"
        )

    def _open(self) -> bool:
        """Let the server write. It refuses that in a transaction which has already read."""
        if not self._is_open() and self._is_quiet():
            if self._status == b"I":
                self._opened_session = True
                self._ask(f"SET {_DEFAULT} = off")
            elif self._status == b"T":
                self._ask("SET TRANSACTION READ WRITE")
                self._opened_transaction = self._status == b"T"
                # `_close` must follow this too: its query drops the unnamed prepared statement.
                self._opened_session |= self._opened_transaction
        return self._is_open()

    def _close(self) -> None:
        is_over = self._opened_session and not (self._is_granted or self._inspector.allows(WRITE))
        if is_over and self._is_quiet() and self._status == b"I":
            self._opened_session = False
            self._ask(f"SET {_DEFAULT} = on")

    def _ask(self, sql: str) -> None:
        """Run a statement of our own, whose answer the client does not get."""
        self._awaited, self._is_asking = 1, True
        self._server.settimeout(_REPLY_SECONDS)
        # After a large result, the relay has it wake only for a large batch.
        self._server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        self._server.sendall(pack(b"Q", sql.encode() + b"\0"))
        while self._awaited:
            if not (data := self._server.recv(2**16)):
                raise ConnectionResetError
            self._read_replies(data)
            if len(self._to_client) > _MAX_KEPT_BYTES:
                size = f"{_MAX_KEPT_BYTES >> 20} MiB"
                raise BadMessage(f"the server sends over {size} of notices before it answers")
        self._server.setblocking(False)

    def _from_server(self, data: bytes) -> bytes:
        self._read_replies(data)
        return _taken(self._to_client)

    def _read_replies(self, data: bytes) -> None:
        for piece in self._replies.feed(data):
            if isinstance(piece, Run):
                self._to_client += piece.data
            elif piece.body is not None:
                is_ours = self._is_asking and piece.kind != b"S"
                reply = self._reply(piece.kind, piece.body)
                self._to_client += b"" if is_ours else reply

    def _reply(self, kind: bytes, body: bytes) -> bytes:
        if kind == b"S":
            reported = messages.setting(body)
            self._settings |= reported if reported.keys() <= self._settings.keys() else {}
        elif kind == b"G" and (self._awaited, self._latest_kind) != (1, b"Q"):
            # The server ignores a Sync until the data ends, so the count is a guess from here on.
            self._awaited, self._may_write_on = int(self._latest_kind == b"Q"), True
        elif kind == b"E" and not self._is_asking:
            return self._reworded(body) or pack(kind, body)
        elif kind == b"Z":
            self._status, self._is_asking = body, False
            self._awaited = max(self._awaited - 1, 0)
            self._opened_transaction &= body != b"I"
            if self._settings[_DEFAULT] != "on" and not self._opened_session:
                raise _SwitchedOff
        return pack(kind, body)

    def _reworded(self, error: bytes) -> bytes | None:
        fields = messages.error_fields(error)
        code, words = fields.get(b"C", b"").decode("latin-1"), fields.get(b"M", b"")
        if code == messages.SYNTAX_ERROR and (marked := _MARKED.search(words)):
            return messages.error("ERROR", marked[1].decode(), unquote(marked[2]))
        if code != messages.READ_ONLY or self._is_open():
            return None
        said = words[:_SHOWN_CHARACTERS].decode(errors="replace")
        try:
            self._inspector.insist([WRITE], f"The server says: {said}.")
        except RequestRefused as refused:
            return messages.error("ERROR", code, str(refused))
        self._may_retry = self._latest_statement
        return messages.error("ERROR", code, _RUN_AGAIN)


class _SwitchedOff(BadMessage):
    @property
    def detail(self) -> str:
        return f"A function in the database has turned off {_DEFAULT}, so the connection is closed."


def _may_prepare(kind: bytes, body: bytes | None) -> bool:
    """Whether it could be run again by name, and do what a read-only transaction permits."""
    is_named = kind == b"P" and not (body or b"").startswith(b"\0")
    return body is None or is_named or b"prepare" in _statement_in(kind, body).lower()


def _statement_in(kind: bytes, body: bytes | None) -> bytes:
    """Its SQL, or for a Bind the name of that."""
    if body is None or kind not in b"QPB":
        return b""
    if kind != b"Q":
        return messages.texts(body, 2)[1]
    sql, rest = messages.texts(body, 1)
    if rest:
        raise BadMessage("bytes follow the end of a query")
    return sql


def _taken(buffer: bytearray) -> bytes:
    data = bytes(buffer)
    buffer.clear()
    return data
