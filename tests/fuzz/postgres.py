"""The fuzz targets of PostgreSQL's SQL and login, which few mutations of framed bytes reach."""

from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace

from pglast.parser import scan

from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.protocols.postgres.login import Login
from pysb_kernel.gateway.protocols.postgres.messages import BadMessage, pack
from pysb_kernel.gateway.protocols.postgres.statements import NotSql, why_not_reading
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.policy.network import parse_net_rule, parse_secret
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_routes import ConnectionPolicy
from tests.gateway.test_postgres_parts import OTHERS, READS

STATEMENTS = [
    *(sql.encode() for sql in [*READS, *READS, *OTHERS] if len(sql) < 200),
    b"WITH x AS (DELETE FROM t RETURNING n) SELECT lo_unlink(n), E'\\'', U&'\\0061' /* a */ FROM x",
]
_FIRST_WORDS = """
( select with values table explain copy lock begin start commit end rollback abort savepoint release
set reset show discard prepare execute deallocate declare fetch move close listen unlisten
"""
_PASSWORD = "the real password"
_READY = b"|Sdefault_transaction_read_only\0on\0|Sstandard_conforming_strings\0on\0|ZI|CRESET\0|ZI"
#: A server's messages, each after a bar and without its length.
LOGINS = [
    b"|v\0\0\0\0\0\0\0\0|R\0\0\0\0|K12345678" + _READY,
    b"|R\0\0\0\3|NMKEY\0\0|R\0\0\0\0" + _READY,
    b"|R\0\0\0\5salt|R\0\0\0\0" + _READY,
    b"|R\0\0\0\3|ESFATAL\0MKEY is wrong\0\0",
    b"|R\0\0\0\nSCRAM-SHA-256\0\0|R\0\0\0\vr=NONCEa,s=c2FsdA==,i=4096|R\0\0\0\fv=YQ==|R\0\0\0\0",
]


def any_sql(data: bytes) -> bool:
    """By its words alone, without the tree, what counts as reading has no sign of a write."""
    data = data.partition(b"\0")[0]
    with suppress(NotSql):
        if why_not_reading(data) is None:
            text = data.decode("latin-1")
            tokens = [each for each in scan(text) if not each.name.endswith("_COMMENT")]
            words = [";", *(text[each.start : each.end + 1].lower() for each in tokens), ";", ";"]
            for first, second, third in zip(words, words[1:], words[2:], strict=False):
                assert first != ";" or second in (";", *_FIRST_WORDS.split())
                assert (first, second, third) != ("(", "delete", "from") or "returning" not in words
                assert first != "select" or (second, third) != ("lo_unlink", "(")
        return True
    return False


class _Peer:
    """Says what it was given, whatever it hears, but for the nonce of SCRAM."""

    def __init__(self, *messages: bytes) -> None:
        self._waiting, self._current, self.heard = list(messages), BytesIO(), []

    def recv(self, size: int, peeks: int = 0) -> bytes:
        if self._current.tell() == len(self._current.getvalue()) and self._waiting:
            self._current = BytesIO(self._framed(self._waiting.pop(0)))
        return self._current.getvalue()[:size] if peeks else self._current.read(size)

    def _framed(self, message: bytes) -> bytes:
        body = message[1:].replace(b"NONCE", b"".join(self.heard).rpartition(b",r=")[2])
        return pack(message[:1].strip(b"-"), body)

    def sendall(self, data: bytes) -> None:
        self.heard.append(data)


def any_login(data: bytes) -> bool:
    """Whatever a server says, the login ends as expected, and no error shows the password."""
    host, secrets = "a.org:5432", Secrets()
    secrets.add("P", "P", "placeholder", _PASSWORD)
    rule = parse_net_rule({"host": host, "protocol": "postgres", "read-only": True})
    listed = [parse_secret("P", {"hosts": [host]})]
    policy = ConnectionPolicy([(Destination("a.org", 5432), [rule])], listed, None, True)
    inspector = Inspector(policy, True, secrets, lambda detail, *_: RequestRefused(detail))
    client = _Peer(b"-\0\3\0\0user\0me\0\0", b"pplaceholder\0")
    server = _Peer(*filter(None, data.replace(b"KEY", _PASSWORD.encode()).split(b"|")))
    login, words = Login(SimpleNamespace(inspector=inspector, client=client, server=server)), ""
    try:
        login.run()
    except (BadMessage, RequestRefused, ConnectionResetError) as error:
        words = str(error)
    # Until it has been sent the password, a server can only guess it.
    if any(_PASSWORD.encode() in each for each in server.heard):
        later = client.heard[client.heard.index(pack(b"R", b"\0\0\0\3")) :]
        assert not any(_PASSWORD.encode() in each for each in later if each[:1] in b"EN")
    assert _PASSWORD not in words
    return bool(client.heard)
