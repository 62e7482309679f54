"""One live TCP connection, served by a thread of its own so that it can stall no other."""

import asyncio
import ctypes
import socket
import ssl
import threading
from concurrent.futures import CancelledError, Future
from contextlib import suppress

from pysb_kernel.gateway.admission import Admission
from pysb_kernel.gateway.certificates import Certificates
from pysb_kernel.gateway.connection_policy import ConnectionPolicy, Route
from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.opening import ACCESS_DENIED, Opening
from pysb_kernel.gateway.relay import Lanes, relay, set_tcp_option
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.gateway.tls_hello import MAX_HELLO_BYTES, BadHello, HelloReader
from pysb_kernel.policy.network_decisions import Objection

# Python cannot connect to AF_UNSPEC, which is how Linux resets a socket without closing it.
_LIBC = ctypes.CDLL(None)
_HANDSHAKE_SECONDS = 120.0


class Connection:
    def __init__(
        self,
        route: Route,
        terms: ConnectionPolicy,
        admission: Admission,
        secret_store: Secrets,
        certificates: Certificates,
    ) -> None:
        self.route = route
        self._set_up_for = terms
        self._admission = admission
        self._certificates = certificates
        self._inspector = Inspector(route, terms, secret_store, self._report)
        self._loop = asyncio.get_running_loop()
        self._question: Future[bool] | None = None
        self._sockets: list[socket.socket] = []
        self._is_cut = False
        # Keeps `cut` off a descriptor while the thread replaces or closes it.
        self._lock = threading.Lock()
        self.ended: asyncio.Future[None] = self._loop.create_future()

    def start(self, client: socket.socket, server: socket.socket) -> None:
        self._sockets = [client, server]
        try:
            threading.Thread(target=self._run, name="pysb-gateway", daemon=True).start()
        except RuntimeError:  # The worker may have used up the user's share of threads.
            self.cut()
            self._close()

    def follow(self, terms: ConnectionPolicy | None, *, widened: bool) -> bool:
        """Take a new profile's terms. Return False if the connection cannot meet them."""
        if terms is None or terms.needs_more_than(self._set_up_for):
            return False
        return self._inspector.follow(terms) or widened

    def cut(self) -> None:
        """Reset both sides. No byte passes after this."""
        with self._lock:
            self._is_cut = True
            for each in reversed(self._sockets):
                _LIBC.connect(each.fileno(), bytes(16), 16)
            # OpenSSL would retry for ever on a socket that is merely not connected.
            for each in self._sockets:
                with suppress(OSError):
                    socket.socket.shutdown(each, socket.SHUT_RDWR)
            if self._question:
                self._question.cancel()

    def _run(self) -> None:
        try:
            with suppress(OSError, CancelledError):
                self._serve()
        finally:
            self._close()

    def _close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._end)

    def _end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def _serve(self) -> None:
        for each in self._sockets:
            each.setblocking(True)
            set_tcp_option(each, socket.TCP_NODELAY, 1)
            # The client's own probes end here, and a closed socket is silent until probed.
            set_tcp_option(each, socket.TCP_KEEPIDLE, 60)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        lanes, client = Lanes(), self._sockets[0]
        # This hop is loopback, where pacing as by BBR only costs time. Any user may choose Reno.
        set_tcp_option(client, socket.TCP_CONGESTION, b"reno")
        if self._set_up_for.intercepts:
            try:
                if client.recv(1, socket.MSG_PEEK) == b"\x16":
                    self._intercept_tls()
            except RequestRefused:
                client.recv(MAX_HELLO_BYTES)
                client.sendall(ACCESS_DENIED)
                return
            Exchange(lanes, self._inspector)
        elif self._set_up_for.names is not None:
            lanes.outbound = Opening(lanes, self._inspector)
        relay(self._sockets[0], self._sockets[1], lanes)

    def _intercept_tls(self) -> None:
        inspector, certificates = self._inspector, self._certificates
        name = self._peek_server_name()
        inspector.check_name(name, "TLS server name")
        try:
            # On loopback the client's choice among the agreeing names is the one to verify.
            self._handshake(1, certificates.facing_server, name or self.route.destination.host)
        except ssl.SSLCertVerificationError as error:
            raise inspector.refuse(
                f"The host cannot verify its certificate: {error.verify_message.rstrip('.')}. "
                "For a private authority, set SSL_CERT_FILE where the kernel starts."
            ) from None
        assert self._set_up_for.names is not None
        self._handshake(0, certificates.facing_client(self._set_up_for.names), None)
        inspector.confidential = True

    def _peek_server_name(self) -> str | None:
        """Read the hello but leave it queued, for `ssl` to read again."""
        hello, client = HelloReader(), self._sockets[0]
        while True:
            known = len(hello.received)
            client.recv(known + 1, socket.MSG_PEEK | socket.MSG_WAITALL)
            fresh = client.recv(MAX_HELLO_BYTES, socket.MSG_PEEK)[known:]
            try:
                if not fresh:
                    raise BadHello("it is cut short")
                if hello.feed(fresh):
                    return hello.server_name
            except BadHello as error:
                raise self._inspector.refuse(f"Its TLS hello is not valid: {error}.") from None

    def _handshake(self, index: int, context: ssl.SSLContext, name: str | None) -> None:
        with self._lock:
            secured = self._sockets[index] = context.wrap_socket(
                self._sockets[index],
                server_side=name is None,
                server_hostname=name and name.removesuffix("."),
                do_handshake_on_connect=False,
                suppress_ragged_eofs=False,
            )
        secured.settimeout(_HANDSHAKE_SECONDS)
        secured.do_handshake()

    def _report(self, objection: Objection) -> RequestRefused | None:
        with self._lock:
            if self._is_cut:
                raise CancelledError
            refusal = self._admission.word(objection)
            asking = self._admission.show(refusal)
            question = self._question = asyncio.run_coroutine_threadsafe(asking, self._loop)
        return None if question.result() else RequestRefused(refusal.message)
