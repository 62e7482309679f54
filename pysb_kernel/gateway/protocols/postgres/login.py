"""Takes a connection to its first prompt. The client gives a placeholder; the server, the proof."""

import hashlib
import socket

from scramp import ScramClient, ScramException

from pysb_kernel.gateway.connection import Connection
from pysb_kernel.gateway.masking import Mask
from pysb_kernel.gateway.protocols.postgres import messages
from pysb_kernel.gateway.protocols.postgres.messages import BadMessage, pack
from pysb_kernel.gateway.protocols.postgres.read_only import WRITE
from pysb_kernel.gateway.protocols.postgres.statements import PINNED
from pysb_kernel.policy.network import Secret
from pysb_kernel.policy.network_decisions import admitting
from pysb_kernel.policy.network_protocols import Call

MAX_LOGIN_BYTES = 64 * 1024

_ALPN = "postgresql"
_CANCEL, _TLS, _GSS = ((1234 << 16 | code).to_bytes(4) for code in (5678, 5679, 5680))
_OK, _PASSWORD, _MD5, _SASL, _SASL_CONTINUE, _SASL_FINAL = (
    code.to_bytes(4) for code in (0, 3, 5, 10, 11, 12)
)
_SCRAM = "SCRAM-SHA-256"
_MAX_SETTINGS = 256


class _Rejected(Exception):
    """The server has said no, and the client has its words."""


class Login:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._inspector = connection, connection.inspector
        self._server_has_tls: bool | None = None
        self._used: Secret | None = None
        #: None until the session is started.
        self.read_only: bool | None = None
        #: What the server has reported.
        self.settings: dict[str, str] = {}

    def is_given(self) -> bool:
        """Whether the policy still has the secret that logged in."""
        return self._used is None or self._used.identity in [s.identity for s in self._secrets()]

    def run(self) -> bool:
        """Return whether the server awaits a query. The client has not been told so yet."""
        first = self._greet_client()
        self._inspector.insist([Call("postgres")])
        # Clients do not verify a local server, whose certificate is mostly its own work.
        is_local = self._inspector.confidential
        if self._server_has_tls or (not is_local and self._offer_tls()):
            self._connection.secure_server(_ALPN, verify=not is_local)
        if first.startswith(_CANCEL):
            self._tell_server(b"", first)
            self._connection.server.recv(1)  # The client takes the end as the receipt.
            return False
        parameters = self._start(first)
        try:
            self._authenticate(parameters.get(b"user", b""))
            while self._hear(b"Z")[0] != b"Z":
                pass
            if self.read_only and PINNED.items() <= self.settings.items():
                self._reset_pinned()
        except _Rejected:
            return False
        return True

    def _reset_pinned(self) -> None:
        """A client may reset them. Behind a pooler that merely sets them, that turns them off."""
        self._tell_server(b"Q", "".join(f"RESET {name};" for name in PINNED).encode() + b"\0")
        while self._hear(b"CZ")[0] != b"Z":
            pass

    def _greet_client(self) -> bytes:
        """Give it TLS if it asks and the server has it. Return its first real message."""
        connection, offers = self._connection, {_TLS, _GSS}
        if connection.client.recv(1, socket.MSG_PEEK) == b"\x16":
            if not self._offer_tls():
                raise BadMessage("the client starts with TLS, which the server lacks")
            connection.secure_client(_ALPN)
            offers.clear()
        while True:
            _, body = messages.receive(connection.client, MAX_LOGIN_BYTES, has_kind=False)
            if body not in offers:
                return body
            offers.remove(body)
            agreed = body == _TLS and self._offer_tls()
            connection.client.sendall(b"S" if agreed else b"N")
            if agreed:
                connection.secure_client(_ALPN)

    def _offer_tls(self) -> bool:
        if self._server_has_tls is None:
            self._tell_server(b"", _TLS)
            answer = messages.exactly(self._connection.server, 1)
            if answer not in (b"S", b"N"):
                raise BadMessage("the server does not say whether it has TLS")
            self._server_has_tls = answer == b"S"
        return self._server_has_tls

    def _start(self, first: bytes) -> dict[bytes, bytes]:
        version = first[:4]
        if not version.startswith(b"\0\3"):
            raise BadMessage("the client does not speak version 3")
        parameters = messages.start_parameters(first[4:])
        self.read_only = False  # First, so that a policy which narrows meanwhile is not missed.
        if parameters.get(b"replication", b"0").lower() not in (b"0", b"false", b"off", b"no"):
            self._inspector.insist([WRITE], "It asks for a replication connection.")
        elif not self._inspector.allows(WRITE):
            self.read_only = True
            # The server takes the last of each name, and takes these after `options`.
            for name, value in PINNED.items():
                parameters.pop(name.encode(), None)
                parameters[name.encode()] = value.encode()
        pairs = b"".join(b"%s\0%s\0" % pair for pair in parameters.items())
        self._tell_server(b"", version + pairs + b"\0")
        return parameters

    def _authenticate(self, user: bytes) -> None:
        method, data = self._challenge()
        if method == _SASL and _SCRAM.encode() in data.split(b"\0"):
            self._prove(self._password())
        elif method == _MD5:
            stored = hashlib.md5(self._password() + user).hexdigest().encode()
            self._tell_server(b"p", b"md5%s\0" % hashlib.md5(stored + data).hexdigest().encode())
        elif method == _PASSWORD:
            self._tell_server(b"p", self._password() + b"\0")
        elif method != _OK:
            raise self._inspector.refuse(
                "The server asks for a kind of login that the gateway lacks, such as Kerberos. "
                "Use a password, or a rule with no protocol."
            )
        if method != _OK:
            self._expect(_OK)
        self._connection.client.sendall(pack(b"R", _OK))

    def _prove(self, password: bytes) -> None:
        try:
            scram = ScramClient([_SCRAM], "user", password.decode())  # The server ignores the name.
            first = scram.get_client_first().encode()
            self._tell_server(b"p", _SCRAM.encode() + b"\0" + len(first).to_bytes(4) + first)
            scram.set_server_first(self._expect(_SASL_CONTINUE).decode())
            self._tell_server(b"p", scram.get_client_final().encode())
            scram.set_server_final(self._expect(_SASL_FINAL).decode())
        except (ScramException, ValueError, KeyError):  # Its words may quote the password.
            raise self._inspector.refuse(
                "The login by SCRAM failed: the server did not prove that it knows the password, "
                "or the password has a character that SCRAM forbids."
            ) from None

    def _password(self) -> bytes:
        """The secret that the client's password stands for, or else that password itself."""
        self._connection.client.sendall(pack(b"R", _PASSWORD))
        kind, body = messages.receive(self._connection.client, MAX_LOGIN_BYTES)
        if kind != b"p":
            raise ConnectionResetError  # It has none, and says goodbye.
        given = messages.texts(body, 1)[0]
        for secret in self._secrets():
            if (pair := self._inspector.secrets.pair(secret)) and pair[0] == given:
                if not self._inspector.confidential:
                    raise self._inspector.refuse(
                        f"The server has no TLS, and the secret {secret.name} leaves this "
                        "machine only over TLS. Turn on ssl in the server, or use a tunnel."
                    )
                self._used = secret
                if self.is_given():  # The policy may have changed meanwhile.
                    return pair[1]
        return given

    def _secrets(self) -> list[Secret]:
        """One that is kept to some HTTP requests, or that signs, is no password."""
        policy = self._inspector.policy
        return [
            secret
            for secret in policy.secrets
            if not secret.sign
            and any(not rule.is_judged for rule in admitting(secret.hosts, policy.destination))
        ]

    def _expect(self, wanted: bytes) -> bytes:
        method, data = self._challenge()
        if method != wanted:
            raise BadMessage("the server skips a step of the login")
        return data

    def _challenge(self) -> tuple[bytes, bytes]:
        while True:
            kind, body = self._hear(b"R")
            if kind == b"R":
                return body[:4], body[4:]

    def _hear(self, awaited: bytes) -> tuple[bytes, bytes]:
        """Read one message of the server's, and pass it on unless it is of an awaited kind."""
        kind, body = messages.receive(self._connection.server, MAX_LOGIN_BYTES)
        if kind in awaited:
            return kind, body
        if kind not in b"ENSKv" or len(self.settings) > _MAX_SETTINGS:
            raise BadMessage("the server sends what is no part of a login")
        if kind == b"S":
            self.settings |= messages.setting(body)
        elif kind in b"EN" and self._used:
            body = Mask(self._inspector.secrets.spellings([self._used])).whole(body)
        self._connection.client.sendall(pack(kind, body))
        if kind == b"E":
            raise _Rejected
        return kind, body

    def _tell_server(self, kind: bytes, body: bytes) -> None:
        self._connection.server.sendall(pack(kind, body))
